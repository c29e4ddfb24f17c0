"""One request: its text, its stop conditions and its clock."""

import dataclasses
import time
from collections import deque
from typing import Literal

from drafttree.backends.ops import Row
from drafttree.drafters.model import Follower
from drafttree.engine.methods import Method
from drafttree.errors import DrafttreeError
from drafttree.models.base import State
from drafttree.params import Chunk, Result, Stats
from drafttree.sampling.sampler import Sampler
from drafttree.text.stream import TextStream
from drafttree.trace import Step


class Request:
    def __init__(self, sampler: Sampler, method: Method, text: TextStream, max_context: int, started: float) -> None:
        self.sampler = sampler
        self.method = method
        self.tokens = sampler.tokens
        self.max_length = min(max_context, sampler.prompt_length + (sampler.params.max_tokens or max_context))
        self.stats = Stats(prompt_tokens=sampler.prompt_length)
        self.outbox: deque[Chunk | DrafttreeError] = deque()
        self.trace: list[Step] | None = None  # Every step, if someone wants to see them.
        self.closed = False  # Finished, failed or cancelled.

        # Both are None while the request waits for its turn.
        self.state: State | None = None
        self.follower: Follower | None = None
        self.draft_prefill_seconds = 0.0

        self._text = text
        self._started = self._first_token_at = started
        self._published = sampler.prompt_length
        self._finish_reason: Literal["stop", "length"] | None = None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    def emit(self, token: int, row: Row) -> bool:
        """Adds a token that was chosen from the logits `row`. Returns whether the text goes on."""
        sampler, params = self.sampler, self.sampler.params
        sampler.append(token)
        if params.logprobs is not None:
            tokens, logprobs = sampler.ops.logprobs(row, token, params.logprobs)
            self._logprobs.append(logprobs[0])
            self._top_logprobs.append(dict(zip(tokens[1:], logprobs[1:], strict=True)))
        if sampler.generated == 1:
            self._first_token_at = time.perf_counter()

        if token not in sampler.end_tokens:
            self._text.add(token, may_stop=sampler.generated >= params.min_tokens)
        if token in sampler.end_tokens or self._text.stopped:
            self._finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self._finish_reason = "length"
        return self._finish_reason is None

    def publish(self) -> None:
        """Hands what this step emitted to whoever waits for it."""
        if self._published == len(self.tokens):
            return
        text = self._text.release(final=self._finish_reason is not None)
        tokens, self._published = self.tokens[self._published :], len(self.tokens)
        result = self._result(self._finish_reason) if self._finish_reason else None
        self.outbox.append(Chunk(text=text, token_ids=tokens, result=result))
        self.closed |= result is not None

    def fail(self, error: DrafttreeError) -> None:
        self.outbox.append(error)
        self.closed = True

    def _result(self, finish_reason: Literal["stop", "length"]) -> Result:
        prefill_seconds = self._first_token_at - self._started + self.draft_prefill_seconds
        wants_logprobs = self.sampler.params.logprobs is not None
        return Result(
            text=self._text.text,
            token_ids=self.tokens[self.sampler.prompt_length :],
            finish_reason=finish_reason,
            seed=self.sampler.seed,
            logprobs=self._logprobs if wants_logprobs else None,
            top_logprobs=self._top_logprobs if wants_logprobs else None,
            stats=dataclasses.replace(
                self.stats,
                decode_tokens=self.sampler.generated - 1,
                prefill_seconds=prefill_seconds,
                decode_seconds=time.perf_counter() - self._started - prefill_seconds,
            ),
        )
