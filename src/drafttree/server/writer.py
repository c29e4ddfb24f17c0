"""What the writers of all APIs share."""

from collections.abc import Sequence
from typing import Any

from drafttree.events import CallEnd, CallStart
from drafttree.params import Result
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Delta, Spec

Json = dict[str, Any]


def data_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(payload: Json) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), data_event(encode(payload)))


def _rates(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    is_timed = timed_tokens and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if is_timed else 0.0,
        f"{name}_per_second": timed_tokens / seconds if is_timed else 0.0,
    }


class Writer:
    """Writes one answer in an API's form.

    The methods return server-sent events. If the answer is not streamed, only `end` returns anything: all of it.
    """

    def __init__(self, spec: Spec, streams: bool, model: str, accepted: Accepted) -> None:
        self.spec = spec
        self.streams = streams
        self.model = model
        self.accepted = accepted
        self.results: dict[int, Result] = {}  # By choice.
        self.reasoning_tokens = 0
        self.open_calls: set[int] = set()  # The choices that are inside a call. In a finished one, it was cut short.

    def begin(self) -> bytes:
        return b""

    def add(self, deltas: Sequence[Delta]) -> bytes:
        written = []
        for delta in deltas:
            for event in delta.events:
                if isinstance(event, CallStart):
                    self.open_calls.add(delta.choice)
                elif isinstance(event, CallEnd):
                    self.open_calls.discard(delta.choice)
            if delta.result:
                self.results[delta.choice] = delta.result
                self.reasoning_tokens += delta.reasoning_tokens
            written.append(self.write(delta))
        return b"".join(written)

    def write(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def end(self) -> bytes:
        raise NotImplementedError

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def fail(self, failure: Failure) -> bytes:
        """The end of a stream that has begun."""
        return data_event(encode(failure.for_openai))

    @property
    def warnings(self) -> Json:
        """The answer's field for what was asked for and is not applied, if there is any."""
        return {"warnings": list(self.accepted.warnings)} if self.accepted.warnings else {}

    @property
    def prompt_tokens(self) -> int:
        return sum(self.accepted.prompt_tokens)

    @property
    def cached_tokens(self) -> int:
        """Of each prompt's first choice."""
        return sum(result.stats.cached_tokens for choice, result in self.results.items() if choice % self.spec.n == 0)

    @property
    def generated_tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results.values())

    @property
    def timings(self) -> Json:
        """As llama.cpp reports them. Choices run together, so their counts add up and their times do not."""
        stats = [result.stats for result in self.results.values()]
        read = self.prompt_tokens - self.cached_tokens
        decoded = sum(one.decode_tokens for one in stats)
        return {
            "cache_n": self.cached_tokens,
            **_rates("prompt", read, read, max(one.prefill_seconds for one in stats)),
            **_rates("predicted", self.generated_tokens, decoded, max(one.decode_seconds for one in stats)),
            "draft_n": sum(one.drafted_tokens for one in stats),
            "draft_n_accepted": sum(one.accepted_tokens for one in stats),
        }
