"""Learns how often each kind of guess is accepted. It keeps counts, and no text.

A guess comes with its proposer's prior. If guesses of its kind were claimed to be right 10 times in all and were right
5 times, its probability of acceptance is about half its prior.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from drafttree.speculation.draft import DRAFTER, Draft, Guess

DECAY = 0.995  # Per observation: a memory of about 200 of each kind.
PRIOR_WEIGHT = 1.5  # Before any evidence, a prior is trusted as if this many acceptances had confirmed it.
# The same two for one request's own counts, which decay per token, and whose prior is the estimate over all requests.
REQUEST_DECAY, REQUEST_PRIOR_WEIGHT = 0.98, 8.0
MAX_ACCEPT_PROB = 0.99
BUCKET_EDGES = (0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.85, 0.95)

# A new drafter is assumed to be good: as if 4 nodes had been scored, and had given this many guesses of each prior.
INITIAL_SCORED_NODES = 4.0
INITIAL_GUESSES = {0.96: 2, 0.6: 2, 0.15: 3}

# A drafter that does not pay is still tried now and then, in case it would again.
RETRY_FRACTION = 0.015  # The part of the time that goes to these tries.
RETRY_DECAY = 0.7  # Its old counts have gone stale by then.


def bucket(probability: float) -> int:
    """Sorts priors into nine ranges. The drafter's guesses have this as their kind."""
    return bisect(BUCKET_EDGES, probability)


@dataclass
class Counts:
    """Decaying sums over guesses whose position the target has reached."""

    offered: float = 0.0
    claimed: float = 0.0  # The sum of their priors.
    accepted: float = 0.0

    def decay(self, factor: float) -> None:
        self.offered *= factor
        self.claimed *= factor
        self.accepted *= factor

    def correction(self, prior_weight: float) -> float:
        """The factor by which the priors were too low."""
        return (self.accepted + prior_weight) / (self.claimed + prior_weight)


def _judged(draft: Draft, tokens: Sequence[int]) -> list[tuple[int, int]]:
    """The nodes that turned out to be output, each with the token that followed. That judges all guesses after it."""
    return list(zip(draft.tree.follow(tokens), tokens, strict=False))


class AcceptanceStats:
    """The counts of all requests, by proposer and kind."""

    def __init__(self) -> None:
        self._counts: defaultdict[tuple[str, Hashable], Counts] = defaultdict(Counts)
        self._drafter_counts = [self._counts[DRAFTER, kind] for kind in range(len(BUCKET_EDGES) + 1)]
        self._scored_nodes = INITIAL_SCORED_NODES  # Those that the drafter's counts come from.
        for prior, number in INITIAL_GUESSES.items():
            counts = self._drafter_counts[bucket(prior)]
            counts.offered = number
            counts.claimed = counts.accepted = prior * number
        self._retry_savings = 0.0  # In tokens.

    def accept_prob(self, guess: Guess) -> float:
        return min(MAX_ACCEPT_PROB, guess.prior * self._counts[guess.proposer, guess.kind].correction(PRIOR_WEIGHT))

    def scoring_gain(self, path_prob: float, min_path_prob: float) -> float:
        """The tokens to expect from having the drafter score a node that has this path probability.

        Going by earlier nodes, it will get `offered / scored_nodes` children in each bucket, and `accepted / offered`
        of those will be right. Each child adds its own path probability, less the `min_path_prob` that its row costs.
        A bucket whose children would not pay adds nothing, since they would not be verified.
        """
        gains = (path_prob * counts.accepted - min_path_prob * counts.offered for counts in self._drafter_counts)
        return sum(gain for gain in gains if gain > 0) / self._scored_nodes

    def save_for_retry(self, cost: float) -> bool:
        """Call it in each step that leaves the drafter idle. Returns whether to spend `cost` on a pass anyway."""
        self._retry_savings += RETRY_FRACTION
        if self._retry_savings < cost:
            return False
        self._retry_savings = 0.0
        self._decay_drafter(RETRY_DECAY)
        return True

    def _decay_drafter(self, factor: float) -> None:
        """The drafter's counts decay together, since `scoring_gain` adds them up."""
        self._scored_nodes *= factor
        for counts in self._drafter_counts:
            counts.decay(factor)

    def observe(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Counts the guesses at each of these new tokens, whether they were verified or not."""
        for node, token in _judged(draft, tokens):
            if node in draft.logits:
                self._decay_drafter(DECAY)
                self._scored_nodes += 1
            for guess in draft.guesses.get(node, ()):
                counts = self._counts[guess.proposer, guess.kind]
                if guess.proposer != DRAFTER:
                    counts.decay(DECAY)
                counts.offered += 1
                counts.claimed += guess.prior
                counts.accepted += guess.token == token


class RequestAcceptance:
    """One request's estimates: those of all requests, corrected by how each proposer has done on this text."""

    def __init__(self, overall: AcceptanceStats) -> None:
        self.overall = overall
        self.is_retrying = False  # A try of the idle drafter has been saved for. Its reading may take several steps.
        self._counts: defaultdict[str, Counts] = defaultdict(Counts)  # By proposer.

    def _correction(self, proposer: str) -> float:
        return self._counts[proposer].correction(REQUEST_PRIOR_WEIGHT)

    def accept_prob(self, guess: Guess) -> float:
        return min(MAX_ACCEPT_PROB, self.overall.accept_prob(guess) * self._correction(guess.proposer))

    def scoring_gain(self, path_prob: float, min_path_prob: float) -> float:
        return self.overall.scoring_gain(path_prob * self._correction(DRAFTER), min_path_prob)

    def observe(self, draft: Draft, tokens: Sequence[int]) -> None:
        for counts in self._counts.values():  # So a proposer that is left idle drifts back to the overall estimate.
            counts.decay(REQUEST_DECAY ** len(tokens))
        for node, token in _judged(draft, tokens):
            for guess in draft.guesses.get(node, ()):
                counts = self._counts[guess.proposer]
                counts.claimed += self.overall.accept_prob(guess)
                counts.accepted += guess.token == token
        self.overall.observe(draft, tokens)
