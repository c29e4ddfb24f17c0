"""One request: its text, its stop conditions and its clock."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

from drafttree.backends.ops import Ops, Row
from drafttree.errors import DrafttreeError
from drafttree.models.base import State
from drafttree.params import Chunk, Result, Stats
from drafttree.sampling.sampler import Sampler
from drafttree.speculation.draft import Reader
from drafttree.speculation.methods import Strategy
from drafttree.text.output_parser import OutputParser
from drafttree.text.stream import TextStream
from drafttree.trace import Step


class Logprobs:
    """The model's own log-probabilities of a run of tokens, if anyone asked for them."""

    def __init__(self, ops: Ops, alternatives: int | None) -> None:
        self._ops, self._alternatives = ops, alternatives or 0
        self.logprobs: list[float] | None = None if alternatives is None else []
        self.top_logprobs: list[dict[int, float]] | None = None if alternatives is None else []

    def add(self, row: Row, token: int) -> None:
        if self.logprobs is not None and self.top_logprobs is not None:
            tokens, logprobs = self._ops.logprobs(row, token, self._alternatives)
            self.logprobs.append(logprobs[0])
            self.top_logprobs.append(dict(zip(tokens[1:], logprobs[1:], strict=True)))


class Request:
    def __init__(
        self,
        sampler: Sampler,
        method: Strategy,
        text: TextStream,
        parser: OutputParser,
        max_length: int,
        started: float,
    ) -> None:
        self.sampler = sampler
        self.method = method
        self.tokens = sampler.tokens
        self.max_length = max_length
        self.ends_by_force = False  # Whether an end token at that length is no choice of the model's.
        self.stats = Stats(prompt_tokens=sampler.prompt_length)
        self.outbox: deque[Chunk | DrafttreeError] = deque()
        self.trace: list[Step] | None = None  # Every step, if someone wants to see them.
        self.closed = False  # Finished, failed or cancelled.
        self.reuses = True  # Whether it may start from a cached prefix.
        self.reader: Reader | None = None  # Gets the target's hidden states.

        # Both are None while the request waits for its turn.
        self.state: State | None = None
        self.draft_state: Any = None  # The drafter's own state.
        self.draft_prefill_seconds = 0.0

        self._text, self._parser = text, parser
        self._started = self._first_token_at = started
        self._published = sampler.prompt_length
        self._finish_reason: Literal["stop", "length"] | None = None
        self._scores = Logprobs(sampler.ops, sampler.params.logprobs)
        self.prompt_scores = Logprobs(sampler.ops, sampler.params.prompt_logprobs)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.sampler.prompt_length]

    @property
    def scores_prompt(self) -> bool:
        scored = self.prompt_scores.logprobs
        return scored is not None and len(scored) < self.sampler.prompt_length - 1

    @property
    def reusable(self) -> list[int]:
        """The start of the text whose logits are not needed, so that it may come from the cache."""
        if not self.reuses:
            return []
        return self.tokens[: len(self.prompt_scores.logprobs or ()) if self.scores_prompt else -1]

    def score_prompt(self, start: int, rows: Sequence[Row]) -> None:
        """`rows` are the logits of the prompt from `start` on."""
        for position, row in enumerate(rows, start):
            if position == len(self.prompt_scores.logprobs or ()):
                self.prompt_scores.add(row, self.tokens[position + 1])

    def emit(self, token: int, row: Row) -> bool:
        """Adds a token that was chosen from the logits `row`. Returns whether the text goes on."""
        sampler, params = self.sampler, self.sampler.params
        sampler.append(token)
        self._scores.add(row, token)
        if sampler.generated == 1:
            self._first_token_at = time.perf_counter()

        if token not in sampler.end_tokens:
            self._text.add(token, may_stop=sampler.generated >= params.min_tokens)
        full = len(self.tokens) >= self.max_length
        if self._text.stopped or (token in sampler.end_tokens and not (full and self.ends_by_force)):
            self._finish_reason = "stop"
        elif full:
            self._finish_reason = "length"
        return self._finish_reason is None

    def publish(self) -> None:
        """Hands what this step emitted to whoever waits for it."""
        if self._published == len(self.tokens):
            return
        text = self._text.release(final=self._finish_reason is not None)
        reasoning, content = self._parser.add(text, final=self._finish_reason is not None)
        tokens, self._published = self.tokens[self._published :], len(self.tokens)
        result = self._result(self._finish_reason) if self._finish_reason else None
        logprobs, top_logprobs = self._scores.logprobs, self._scores.top_logprobs
        self.outbox.append(
            Chunk(
                text=text,
                token_ids=tokens,
                reasoning=reasoning,
                content=content,
                logprobs=logprobs and logprobs[-len(tokens) :],
                top_logprobs=top_logprobs and top_logprobs[-len(tokens) :],
                result=result,
            )
        )
        self.closed |= result is not None

    def fail(self, error: DrafttreeError) -> None:
        self.outbox.append(error)
        self.closed = True

    def _result(self, finish_reason: Literal["stop", "length"]) -> Result:
        prefill_seconds = self._first_token_at - self._started + self.draft_prefill_seconds
        return Result(
            text=self._text.text,
            token_ids=self.tokens[self.sampler.prompt_length :],
            finish_reason=finish_reason,
            seed=self.sampler.seed,
            logprobs=self._scores.logprobs,
            top_logprobs=self._scores.top_logprobs,
            reasoning=self._parser.reasoning,
            content=self._parser.content,
            tool_calls=self._parser.calls,
            prompt_logprobs=self.prompt_scores.logprobs,
            prompt_top_logprobs=self.prompt_scores.top_logprobs,
            relaxed=self.method.relaxed is not None,
            stats=dataclasses.replace(
                self.stats,
                decode_tokens=self.sampler.generated - 1,
                prefill_seconds=prefill_seconds,
                decode_seconds=time.perf_counter() - self._started - prefill_seconds,
            ),
        )
