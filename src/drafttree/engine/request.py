"""One request inside the engine. Each of its parts has one owner:

- `sampler` has the tokens, the penalties and the grammar. Only `Request.emit` adds to it.
- `output` has the text, the logprobs and the reason to end.
- `drafting` has the strategy and the drafter's state, and is the speculator's.
- `state` has the target's keys and values, and is the engine's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from drafttree.drafters.hidden import HiddenNeed, HiddenStateSink
from drafttree.engine.output import OutputStream
from drafttree.errors import DrafttreeError
from drafttree.models.base import State
from drafttree.params import Chunk, Stats
from drafttree.sampling.sampler import Sampler
from drafttree.speculation.proposers.prediction import Prediction
from drafttree.speculation.strategy import Drafting, Verdict

Item = Chunk | DrafttreeError  # An error, or a chunk that has a result, is a request's last.
Deliver = Callable[["Request", Item], None]


@dataclass(eq=False)
class Request:
    sampler: Sampler
    output: OutputStream
    drafting: Drafting
    stats: Stats
    sink: HiddenStateSink | None = None
    prediction: Prediction | None = None  # It is among the strategy's proposers, and is here for its counts.

    state: State | None = field(default=None, init=False)  # None while the request waits for its turn.
    _deliver: Deliver | None = field(default=None, init=False)
    _closed: bool = field(default=False, init=False)

    @property
    def tokens(self) -> list[int]:
        return self.sampler.tokens

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.sampler.prompt_length]

    @property
    def closed(self) -> bool:
        """Whether it has finished, failed or been cancelled. The scheduler then drops it."""
        return self._closed

    @property
    def max_length(self) -> int:
        return self.output.max_length

    @property
    def max_draft_nodes(self) -> int:
        return self.drafting.strategy.budget

    @property
    def needs_hidden(self) -> HiddenNeed:
        return HiddenNeed.ALL if self.sink else self.drafting.needs_hidden

    @property
    def reusable(self) -> int:
        """How many of the first tokens may come from the prefix cache: those whose logits are not needed."""
        if not self.drafting.uses_prefix_cache:
            return 0
        return len(self.output.prompt_logprobs) if self.output.scores_prompt else len(self.tokens) - 1

    def deliver_to(self, deliver: Deliver) -> None:
        self._deliver = deliver

    def emit(self, verdict: Verdict) -> Verdict:
        """Adds the tokens to the text, one by one. Returns the part of them that came before any stop."""
        for count, (node, token) in enumerate(zip(verdict.path, verdict.tokens, strict=True), 1):
            self.sampler.append(token)
            self.output.add(token, verdict.scored.rows[node])
            if self.output.finish_reason:
                return verdict.cut(count)
        return verdict

    def publish(self) -> None:
        """Delivers what this step emitted."""
        if self.prediction and self.output.finish_reason:
            counts = self.prediction.counts(self.tokens)
            self.stats.accepted_prediction_tokens, self.stats.rejected_prediction_tokens = counts
        if not self._closed and (chunk := self.output.take_chunk(self.stats, self.drafting.prefill_seconds)):
            if chunk.result:
                self.drafting.finish(chunk.result.message)
            self._send(chunk, is_last=chunk.result is not None)

    def fail(self, error: DrafttreeError) -> None:
        self._send(error, is_last=True)

    def wind_up(self) -> None:
        """Has it finish with its next token, as at its limit. Any thread may call this."""
        self.output.max_length = 0

    def cancel(self) -> None:
        """Any thread may call this."""
        self._closed = True
        self._deliver = self.sink = None  # Both refer to this request, and a cycle would keep the model alive.

    def _send(self, item: Item, is_last: bool) -> None:
        if deliver := self._deliver:
            deliver(self, item)
        if is_last:
            self.cancel()
