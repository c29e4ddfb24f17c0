"""What OpenAI's Chat Completions and Completions share: a list of choices, in one object or in a stream of them."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from drafttree.params import Result
from drafttree.server.bodies import Generation, Limit
from drafttree.server.encoding import encode, encode_in_parts
from drafttree.server.service import Accepted, Delta
from drafttree.server.settings import CHOICES_AT_ONCE, MAX_ALTERNATIVES
from drafttree.server.writer import Json, Writer, data_event

LEAST_LOGPROB = -9999.0  # JSON has no infinity.

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


def token_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class ChoicesBody(Generation):
    n: Annotated[int, Field(ge=1, le=CHOICES_AT_ONCE)] | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Limit | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


def _joined(deltas: Sequence[Delta], result: Result) -> Delta:
    """A whole choice as one delta. Its parts are in the result."""
    first = deltas[0]
    scored = None if first.scored is None else [token for delta in deltas for token in delta.scored or ()]
    origins = (
        None if first.token_origins is None else [token for delta in deltas for token in delta.token_origins or ()]
    )
    return Delta(first.choice, (), result.text, scored, first.scored_prompt, result, token_origins=origins)


class ChoicesWriter(Writer):
    prefix = whole_kind = chunk_kind = ""

    def __init__(self, body: ChoicesBody, model: str, accepted: Accepted) -> None:
        super().__init__(body.spec, bool(body.stream), model, accepted)
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._header = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._encode = encode_in_parts if self.spec.has_logprobs else encode
        self._begun: set[int] = set()
        self._held: dict[int, list[Delta]] = defaultdict(list)  # For an answer that is not streamed.

    def _choices(self, delta: Delta, is_first: bool) -> list[Json]:
        """The choice as each chunk for this delta has it. If the answer is not streamed, there is one."""
        raise NotImplementedError

    def _indexed_choices(self, delta: Delta) -> list[Json]:
        choices = [
            {"index": delta.choice, **choice} for choice in self._choices(delta, delta.choice not in self._begun)
        ]
        self._begun.add(delta.choice)
        if delta.token_origins is not None:
            choices[0]["token_origins"] = [token._asdict() for token in delta.token_origins]
        if delta.result:
            choices[-1]["seed"] = delta.result.seed
            if delta.result.relaxed:
                choices[-1]["relaxed"] = True
        return choices

    def write(self, delta: Delta) -> bytes:
        if not self.streams:
            self._held[delta.choice].append(delta)
            return b""
        header = {**self._header, "object": self.chunk_kind, **({"usage": None} if self._streams_usage else {})}
        warnings = {} if self._begun else self.warnings
        chunks = [{**header, "choices": [choice]} for choice in self._indexed_choices(delta)]
        chunks[0] |= warnings
        if len(self.results) == self.spec.choices:
            if self._streams_usage:
                chunks.append({**header, "choices": [], "usage": self._usage()})
            chunks[-1]["timings"] = self.timings
        return b"".join(data_event(self._encode(chunk)) for chunk in chunks)

    def end(self) -> bytes:
        if self.streams:
            return data_event(b"[DONE]")
        wholes = (_joined(self._held.pop(choice), result) for choice, result in sorted(self.results.items()))
        choices = [self._indexed_choices(whole)[0] for whole in wholes]
        answer = {**self._header, "object": self.whole_kind, "choices": choices, "usage": self._usage()}
        return self._encode(answer | self.warnings | {"timings": self.timings})

    def _usage(self) -> Json:
        stats = [result.stats for result in self.results.values()]
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self.reasoning_tokens,
                "accepted_prediction_tokens": sum(one.accepted_prediction_tokens for one in stats),
                "rejected_prediction_tokens": sum(one.rejected_prediction_tokens for one in stats),
            },
        }
