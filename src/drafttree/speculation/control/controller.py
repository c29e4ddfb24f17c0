"""Sizes trees to emit the most tokens per second.

If a second yields some number of tokens in the long run, a piece of work pays when it is expected to add more tokens
than its seconds would yield otherwise. That price decides both the drafter's passes and the nodes to verify.
For the nodes, it is raised towards the step's own rate if that is higher.
docs/architecture.md works through a step.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from drafttree.speculation.control.costs import PassCost, StepCosts, StepLoad
from drafttree.speculation.draft import Draft

GOODPUT_DECAY = 0.97  # Per step: a memory of about 30 steps.
# Easy text tends to stay easy, so a token that an easy step leaves out is won as cheaply in the next. The price of time
# therefore moves this far from the long-run rate towards the step's own. From 0.5 to 1 did equally well on a Zen 3.
PERSISTENCE = 0.75

# Growing a tree takes time even if none of it is verified. Where that makes a loss, drafting backs off after every few
# tries, for long enough that the loss comes down to this fraction of the time.
TOLERATED_LOSS = 0.01
TRIES = 6
MAX_BACKOFF_STEPS = 400


@dataclass
class Goodput:
    """Decaying sums of recent steps' expected tokens and time. A plain step counts 1 for each."""

    tokens: float = 1.0
    time: float = 1.0
    tries: int = 0  # Steps that have drafted since the last back-off.
    backoff_steps: int = 0  # Steps to come that will not draft.

    @property
    def speedup(self) -> float:
        return self.tokens / self.time

    @property
    def backing_off(self) -> bool:
        return self.backoff_steps > 0

    def tick(self) -> None:
        """Counts one step of a back-off as done."""
        self.backoff_steps = max(0, self.backoff_steps - 1)

    def add(self, tokens: float, time: float) -> None:
        time = min(time, tokens + 1)  # One stall of the machine must not cause a back-off.
        self.tokens = GOODPUT_DECAY * self.tokens + tokens
        self.time = GOODPUT_DECAY * self.time + time
        self.tries += 1
        loss = self.time / self.tokens - 1
        if self.tries >= TRIES and loss > TOLERATED_LOSS:
            self.backoff_steps = min(MAX_BACKOFF_STEPS, int(TRIES * loss / TOLERATED_LOSS))
            self.tries = 0
            # The tries after the back-off will count for more than those before it.
            self.tokens /= 2
            self.time /= 2


class Controller:
    def __init__(self, target: PassCost, drafter: PassCost | None) -> None:
        self.target = target
        self.drafter = drafter
        self._goodputs: defaultdict[Hashable, Goodput] = defaultdict(Goodput)

    def goodput(self, requests: int, prefill_rows: int = 0, mix: Hashable = None) -> Goodput:
        """That of earlier steps like this one: with about as many requests, and the same `mix` of ways to draft."""
        return self._goodputs[requests.bit_length(), bool(prefill_rows), mix]

    def costs(self, load: StepLoad, goodput: Goodput) -> StepCosts:
        return StepCosts(self.target, self.drafter, load, goodput.speedup)

    def choose(
        self, costs: StepCosts, goodput: Goodput, drafts: Sequence[Draft], draft_seconds: float
    ) -> list[list[int]]:
        """The nodes of each draft to verify, parents first. `draft_seconds` went into growing the drafts.

        A fixed method's tree is taken whole. The nodes of all others compete for rows, likeliest first.
        """
        ranked = [draft.best() for draft in drafts]
        counts = [0 if draft.costs else len(nodes) for draft, nodes in zip(drafts, ranked, strict=True)]
        fixed_nodes = sum(counts)
        candidates = [
            (draft.path_probs[node], index)
            for index, draft in enumerate(drafts)
            if draft.costs
            for node in ranked[index]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])

        # Entry n of these lists is for a step that verifies the n likeliest candidates.
        accepted = list(accumulate((path_prob for path_prob, _ in candidates), initial=0.0))
        seconds = [costs.verify_seconds(fixed_nodes + count) + draft_seconds for count in range(len(accepted))]

        requests = costs.load.requests
        best_rate = max((requests + tokens) / time for tokens, time in zip(accepted, seconds, strict=True))
        price = costs.tokens_per_second + PERSISTENCE * max(0.0, best_rate - costs.tokens_per_second)
        taken = max(range(len(accepted)), key=lambda count: accepted[count] - price * seconds[count])

        for _, index in candidates[:taken]:
            counts[index] += 1
        if not fixed_nodes and any(draft.costs for draft in drafts):
            goodput.add(1 + accepted[taken] / requests, seconds[taken] / costs.plain_seconds)
        return [sorted(nodes[:count]) for nodes, count in zip(ranked, counts, strict=True)]
