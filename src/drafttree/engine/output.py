"""What a request hands back: its text in chunks, its logprobs, and why it ended."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Literal

from drafttree.backends.ops import Ops, Row
from drafttree.events import Reasoning, Text
from drafttree.params import Chunk, Result, Stats
from drafttree.sampling.sampler import Sampler
from drafttree.text.output_parser import OutputParser
from drafttree.text.stream import TextStream

FinishReason = Literal["stop", "length"]


class Logprobs:
    """The model's own log-probabilities of a run of tokens. The lists are None unless they were asked for."""

    def __init__(self, ops: Ops, alternatives: int | None) -> None:
        self._ops = ops
        self._alternatives = alternatives or 0
        self.logprobs: list[float] | None = None if alternatives is None else []
        self.top_logprobs: list[dict[int, float]] | None = None if alternatives is None else []

    def __len__(self) -> int:
        return len(self.logprobs or ())

    def add(self, logits: Row, token: int) -> None:
        if self.logprobs is not None and self.top_logprobs is not None:
            tokens, logprobs = self._ops.logprobs(logits, token, self._alternatives)
            self.logprobs.append(logprobs[0])
            self.top_logprobs.append(dict(zip(tokens[1:], logprobs[1:], strict=True)))


@dataclasses.dataclass(eq=False)
class OutputStream:
    """Turns one request's tokens into chunks. The sampler owns the tokens themselves."""

    sampler: Sampler
    text: TextStream
    parser: OutputParser
    max_length: int  # The most tokens, prompt included.
    ends_by_force: bool  # Whether an end token at that length is the checkpoint's rule, and so means "length".
    relaxed: bool
    started: float

    def __post_init__(self) -> None:
        ops, params = self.sampler.ops, self.sampler.params
        self.prompt_logprobs = Logprobs(ops, params.prompt_logprobs)
        self.finish_reason: FinishReason | None = None
        self._logprobs = Logprobs(ops, params.logprobs)
        self._first_token_at = self.started
        self._sent = self.sampler.prompt_length  # The tokens from here on are in no chunk yet.

    @property
    def scores_prompt(self) -> bool:
        """Whether logprobs of the prompt are still to be computed."""
        wanted = self.prompt_logprobs.logprobs is not None
        return wanted and len(self.prompt_logprobs) < self.sampler.prompt_length - 1

    def add_prompt_logits(self, start: int, logits: Sequence[Row]) -> None:
        """Takes the logits after the prompt's tokens from `start` on. It skips those that it has had."""
        for position, row in enumerate(logits, start):
            if position == len(self.prompt_logprobs):
                self.prompt_logprobs.add(row, self.sampler.tokens[position + 1])

    def add(self, token: int, logits: Row) -> None:
        """Takes the token that has just joined the text, with the logits that it was chosen from."""
        sampler = self.sampler
        self._logprobs.add(logits, token)
        if sampler.generated == 1:
            self._first_token_at = time.perf_counter()

        is_end = token in sampler.end_tokens
        is_full = len(sampler.tokens) >= self.max_length
        if not is_end:
            self.text.add(token, may_stop=sampler.generated >= sampler.params.min_tokens)
        if self.text.stopped or (is_end and not (is_full and self.ends_by_force)):
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"

    def take_chunk(self, stats: Stats, late_prefill_seconds: float) -> Chunk | None:
        """What has been added since the last chunk, if anything. `late_prefill_seconds` came after the first token."""
        tokens = self.sampler.tokens[self._sent :]
        if not tokens:
            return None
        self._sent += len(tokens)
        is_last = self.finish_reason is not None
        text = self.text.release(final=is_last)
        events = self.parser.add(text, final=is_last)
        logprobs, top_logprobs = self._logprobs.logprobs, self._logprobs.top_logprobs
        return Chunk(
            text=text,
            token_ids=tokens,
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            content="".join(event.text for event in events if isinstance(event, Text)) + self.parser.cut_call,
            events=events,
            logprobs=logprobs and logprobs[-len(tokens) :],
            top_logprobs=top_logprobs and top_logprobs[-len(tokens) :],
            result=self._result(self.finish_reason, stats, late_prefill_seconds) if self.finish_reason else None,
        )

    def _result(self, finish_reason: FinishReason, stats: Stats, late_prefill_seconds: float) -> Result:
        sampler = self.sampler
        prefill_seconds = self._first_token_at - self.started + late_prefill_seconds
        return Result(
            text=self.text.text,
            token_ids=sampler.tokens[sampler.prompt_length :],
            finish_reason=finish_reason,
            seed=sampler.seed,
            logprobs=self._logprobs.logprobs,
            top_logprobs=self._logprobs.top_logprobs,
            reasoning=self.parser.reasoning,
            content=self.parser.content,
            tool_calls=self.parser.calls,
            prompt_logprobs=self.prompt_logprobs.logprobs,
            prompt_top_logprobs=self.prompt_logprobs.top_logprobs,
            relaxed=self.relaxed,
            stop_string=self.text.stop_string,
            stats=dataclasses.replace(
                stats,
                decode_tokens=sampler.generated - 1,
                prefill_seconds=prefill_seconds,
                decode_seconds=time.perf_counter() - self.started - prefill_seconds,
            ),
        )
