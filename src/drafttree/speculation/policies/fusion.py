"""Puts the guesses of several makers into one tree. Guesses that share a prefix share its nodes."""

import heapq
from collections.abc import Container, Sequence

from drafttree.speculation.control.acceptance import SURE, RequestAcceptance, bucket
from drafttree.speculation.draft import DRAFTER, GRAMMAR, Draft, Guess, Proposer
from drafttree.tree import ROOT

AGREEMENT = 2.0  # How much more a source's guess counts when the drafter makes it too.
NOTABLE_ODDS = 0.5  # A trace credits a source beside the drafter from these odds on.
LEAST_CHANCE = 0.01
LIKELY = 0.5  # Guesses this likely are followed whatever the next row costs: rows come cheaper by the tile.


class Fusion:
    """Evidence for a token is kept as odds, which add up over sources. They are then normalised among siblings."""

    def __init__(self, draft: Draft, proposers: Sequence[Proposer], odds: RequestAcceptance | None) -> None:
        self._draft = draft
        self._proposers = proposers
        self._odds = odds
        self._proposals: dict[int, dict[int, tuple[float, str]]] = {}  # Node, token: the odds, and the surest source.
        self._drafted: dict[int, dict[int, float]] = {}  # Node, token: the drafter's rate.

    def _rate(self, guess: Guess) -> float:
        return self._odds.rate(guess) if self._odds else min(SURE, guess.prior)

    def add_drafted(self, node: int, tokens: Sequence[int], shares: Sequence[float]) -> None:
        if self._draft.forced.get(node):
            return
        guesses = [Guess(token, share, bucket(share)) for token, share in zip(tokens, shares, strict=True)]
        self._draft.evidence[node] += guesses
        self._drafted[node] = {guess.token: self._rate(guess) for guess in guesses}
        self._merge(node)

    def query_proposers(self, node: int, allowed: Container[int] | None = None) -> None:
        """Asks the sources what follows a node."""
        draft = self._draft
        proposals = self._proposals[node] = {}
        draft.force(node)
        if draft.forced.get(node):
            proposals.update(dict.fromkeys(draft.tree.children[node], (0.0, GRAMMAR)))
            return
        tail, path, constraint = draft.tail(node), draft.tree.paths[node], draft.sampler.constraint
        for proposer in self._proposers:
            for guess in proposer.guess(tail, len(path)):
                plausible = allowed is None or guess.token in allowed
                if plausible and (not constraint or constraint.allows(path, guess.token)):
                    draft.evidence[node].append(guess)
                    rate = self._rate(guess)
                    odds = rate / (1 - rate)
                    before, name = proposals.get(guess.token, (0.0, ""))
                    proposals[guess.token] = before + odds, proposer.name if odds >= before else name
        if proposals:
            self._merge(node)

    def expand_best_first(self, starts: Sequence[int] | None = None) -> None:
        """Follows the sources best-first, below `starts` or below any node, for as long as that could be of use."""
        if not self._proposers:
            return
        draft = self._draft
        heap = [(-draft.path_probs[node], node) for node in ((ROOT, *draft.best()) if starts is None else starts)]
        heap = sorted(entry for entry in heap if entry[1] not in self._proposals)
        min_path_prob = 0.0
        for count in range(draft.budget):
            if count % 3 == 0:
                min_path_prob = max(LEAST_CHANCE, min(LIKELY, draft.min_path_prob()))
            if not heap or -heap[0][0] <= min_path_prob:
                return
            _, node = heapq.heappop(heap)
            if node not in self._proposals and draft.can_grow(node):
                self.query_proposers(node)
                for child in self.proposed(node):
                    heapq.heappush(heap, (-draft.path_probs[child], child))

    def proposed(self, node: int) -> list[int]:
        """The children that a source guessed."""
        return [self._draft.tree.children[node][token] for token in self._proposals.get(node, ())]

    def _merge(self, node: int) -> None:
        draft, drafted, proposals = self._draft, self._drafted.get(node, {}), self._proposals.get(node)
        if not proposals:
            for token, rate in drafted.items():
                draft.add(node, token, rate)
            return
        rest = max(1 - SURE, 1 - sum(drafted.values()))  # The drafter's chance of being wrong altogether.
        weights = dict(drafted)
        for token, (odds, _) in proposals.items():
            own = drafted.get(token, 0.0)
            weights[token] = own + odds * (AGREEMENT * own + rest)
        total, guesses = rest + sum(weights.values()), []
        for token, weight in weights.items():
            makers = token in drafted, token in proposals
            guesses.append(Guess(token, weight / total, (bool(drafted), *makers, bucket(weight / total))))
            odds, origin = proposals.get(token, (0.0, ""))
            if token in drafted:
                origin = f"{origin} and {DRAFTER}" if odds >= NOTABLE_ODDS else DRAFTER
            draft.add(node, token, self._rate(guesses[-1]), origin)
        draft.evidence[node] += guesses
