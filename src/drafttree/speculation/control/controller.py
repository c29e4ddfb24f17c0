"""Sizes trees to emit the most tokens per second.

If a second yields `rate` tokens in the long run, a piece of work is worth doing when it is expected to add more tokens
than its seconds would yield otherwise. That one price decides both the drafter's passes and the nodes to verify.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from drafttree.speculation.control.costs import PassCost
from drafttree.speculation.draft import Draft

MEMORY = 0.97  # Per step, of the speed-up that sets the price.
# Easy text tends to stay easy, so what an easy step leaves out is won as cheaply in the next. The price of its nodes
# moves this far from the long-run rate towards its own. From 0.5 to 1 did equally well, at Zen 3's costs.
PERSISTENCE = 0.75

# Even guesses that are not verified take time. Where that makes a loss, guessing rests for long enough between a few
# tries that the loss comes down to this share.
TOLERATED_LOSS = 0.01
TRIES, LONGEST_REST = 6, 400


@dataclass
class Goodput:
    """Recent tokens and time, both relative to plain steps."""

    tokens: float = 1.0
    time: float = 1.0
    tries: int = 0  # Steps since the last rest.
    backoff_steps: int = 0  # Steps to come without any guessing.

    def add(self, tokens: float, time: float) -> None:
        time = min(time, tokens + 1)  # One stall of the machine must not put guessing to rest.
        self.tokens, self.time = MEMORY * self.tokens + tokens, MEMORY * self.time + time
        self.tries += 1
        loss = self.time / self.tokens - 1
        if self.tries >= TRIES and loss > TOLERATED_LOSS:
            self.backoff_steps, self.tries = min(LONGEST_REST, int(TRIES * loss / TOLERATED_LOSS)), 0
            self.tokens, self.time = self.tokens / 2, self.time / 2

    def rests(self) -> bool:
        """Call it once in each step."""
        resting, self.backoff_steps = self.backoff_steps > 0, max(0, self.backoff_steps - 1)
        return resting


class StepCosts:
    """The market of one step. While trees grow, each request assumes that the others want as much as it does."""

    def __init__(
        self,
        controller: "Controller",
        goodput: Goodput,
        requests: int,
        context: float,
        draft_context: float,
        prefill_rows: int,
    ) -> None:
        """`prefill_rows` rows of the pass go to prompts. They take the rows that would have been free."""
        self._target, self._drafter = controller.target, controller.drafter
        self.goodput, self.requests, self.context, self._draft_context = goodput, requests, context, draft_context
        self.prefill_rows = prefill_rows
        self.plain_seconds = self._target.seconds(requests, requests, context)
        self._prefill_seconds = self._target.seconds(prefill_rows + requests, requests, context) - self.plain_seconds
        self.rate = max(1.0, goodput.tokens / goodput.time) * requests / self.plain_seconds
        self._node_prices: list[float] = []

    def verify_seconds(self, nodes: int) -> float:
        rows = self.prefill_rows + self.requests + nodes
        return self._target.seconds(rows, self.requests, self.context) - self._prefill_seconds

    def min_path_prob(self, path_probs: Sequence[float]) -> float:
        for nodes in range(len(self._node_prices), len(path_probs) + 2):
            self._node_prices.append(self.rate * self.verify_seconds(nodes * self.requests) / self.requests)
        tokens = list(accumulate(path_probs, initial=0.0))
        profits = [
            (gain - now, gain - then) for gain, (now, then) in zip(tokens, pairwise(self._node_prices), strict=False)
        ]
        return max(0.0, max(profit for profit, _ in profits) - max(profit for _, profit in profits))

    def draft_pass_cost(self, rows: int) -> float:
        assert self._drafter
        seconds = self._drafter.seconds(rows * self.requests, self.requests, self._draft_context)
        return self.rate * seconds / self.requests


class Controller:
    def __init__(self, target: PassCost, drafter: PassCost | None) -> None:
        self.target, self.drafter = target, drafter
        self._goodputs: defaultdict[Hashable, Goodput] = defaultdict(Goodput)

    def goodput(self, requests: int, prefill_rows: int = 0, drafters: Hashable = None) -> Goodput:
        """Batches of about the same size, with the same `drafters`, are expected to gain as much as before."""
        return self._goodputs[requests.bit_length(), bool(prefill_rows), drafters]

    def costs(
        self,
        requests: int,
        context: float,
        drafters: Hashable = None,
        draft_context: float = 0.0,
        prefill_rows: int = 0,
    ) -> StepCosts:
        return StepCosts(
            self, self.goodput(requests, prefill_rows, drafters), requests, context, draft_context, prefill_rows
        )

    def choose(self, costs: StepCosts, drafts: Sequence[Draft], draft_seconds: float) -> list[list[int]]:
        """The nodes of each draft to verify. Fixed trees go whole; the others' nodes compete by their chances."""
        ranked = [draft.best() for draft in drafts]
        counts = [0 if draft.costs else len(offer) for draft, offer in zip(drafts, ranked, strict=True)]
        fixed = sum(counts)
        candidates = [
            (draft.path_probs[node], index)
            for index, draft in enumerate(drafts)
            if draft.costs
            for node in ranked[index]
        ]
        candidates.sort(key=lambda bid: -bid[0])
        gains = list(accumulate((chance for chance, _ in candidates), initial=0.0))
        seconds = [costs.verify_seconds(fixed + count) + draft_seconds for count in range(len(gains))]
        own_rate = max((costs.requests + gain) / time for gain, time in zip(gains, seconds, strict=True))
        rate = costs.rate + PERSISTENCE * max(0.0, own_rate - costs.rate)
        taken = max(range(len(gains)), key=lambda count: gains[count] - rate * seconds[count])
        for _, index in candidates[:taken]:
            counts[index] += 1

        if not fixed and any(draft.costs for draft in drafts):
            costs.goodput.add(1 + gains[taken] / costs.requests, seconds[taken] / costs.plain_seconds)
        return [sorted(offer[:count]) for offer, count in zip(ranked, counts, strict=True)]
