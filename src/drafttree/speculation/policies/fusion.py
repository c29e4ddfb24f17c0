"""Puts the guesses of several makers into one tree. Guesses that share a prefix share its nodes."""

import heapq
from collections.abc import Container, Sequence

from drafttree.speculation.control.acceptance import SURE, OwnOdds, bucket
from drafttree.speculation.draft import DRAFTER, GRAMMAR, Draft, Guess, Source
from drafttree.tree import ROOT

AGREEMENT = 2.0  # How much more a source's guess counts when the drafter makes it too.
NOTABLE_ODDS = 0.5  # A trace credits a source beside the drafter from these odds on.
LEAST_CHANCE = 0.01
LIKELY = 0.5  # Guesses this likely are followed whatever the next row costs: rows come cheaper by the tile.


class Fusion:
    """Evidence for a token is kept as odds, which add up over sources. They are then normalised among siblings."""

    def __init__(self, draft: Draft, sources: Sequence[Source], odds: OwnOdds | None) -> None:
        self._draft = draft
        self._sources = sources
        self._odds = odds
        self._hints: dict[int, dict[int, tuple[float, str]]] = {}  # Node, token: the odds, and the surest source.
        self._drafted: dict[int, dict[int, float]] = {}  # Node, token: the drafter's rate.

    def _rate(self, guess: Guess) -> float:
        return self._odds.rate(guess) if self._odds else min(SURE, guess.claimed)

    def add_drafted(self, node: int, tokens: Sequence[int], shares: Sequence[float]) -> None:
        if self._draft.forced.get(node):
            return
        guesses = [Guess(token, share, bucket(share)) for token, share in zip(tokens, shares, strict=True)]
        self._draft.evidence[node] += guesses
        self._drafted[node] = {guess.token: self._rate(guess) for guess in guesses}
        self._settle(node)

    def consult(self, node: int, allowed: Container[int] | None = None) -> None:
        """Asks the sources what follows a node."""
        draft = self._draft
        hints = self._hints[node] = {}
        draft.force(node)
        if draft.forced.get(node):
            hints.update(dict.fromkeys(draft.tree.children[node], (0.0, GRAMMAR)))
            return
        tail, path, constraint = draft.tail(node), draft.tree.paths[node], draft.sampler.constraint
        for source in self._sources:
            for guess in source.guess(tail, len(path)):
                plausible = allowed is None or guess.token in allowed
                if plausible and (not constraint or constraint.allows(path, guess.token)):
                    draft.evidence[node].append(guess)
                    rate = self._rate(guess)
                    odds = rate / (1 - rate)
                    before, name = hints.get(guess.token, (0.0, ""))
                    hints[guess.token] = before + odds, source.name if odds >= before else name
        if hints:
            self._settle(node)

    def sprout(self, starts: Sequence[int] | None = None) -> None:
        """Follows the sources best-first, below `starts` or below any node, for as long as that could be of use."""
        if not self._sources:
            return
        draft = self._draft
        heap = [(-draft.chances[node], node) for node in ((ROOT, *draft.best()) if starts is None else starts)]
        heap = sorted(entry for entry in heap if entry[1] not in self._hints)
        hurdle = 0.0
        for count in range(draft.budget):
            if count % 3 == 0:
                hurdle = max(LEAST_CHANCE, min(LIKELY, draft.hurdle()))
            if not heap or -heap[0][0] <= hurdle:
                return
            _, node = heapq.heappop(heap)
            if node not in self._hints and draft.can_grow(node):
                self.consult(node)
                for child in self.hinted(node):
                    heapq.heappush(heap, (-draft.chances[child], child))

    def hinted(self, node: int) -> list[int]:
        """The children that a source guessed."""
        return [self._draft.tree.children[node][token] for token in self._hints.get(node, ())]

    def _settle(self, node: int) -> None:
        draft, drafted, hints = self._draft, self._drafted.get(node, {}), self._hints.get(node)
        if not hints:
            for token, rate in drafted.items():
                draft.add(node, token, rate)
            return
        rest = max(1 - SURE, 1 - sum(drafted.values()))  # The drafter's chance of being wrong altogether.
        weights = dict(drafted)
        for token, (odds, _) in hints.items():
            own = drafted.get(token, 0.0)
            weights[token] = own + odds * (AGREEMENT * own + rest)
        total, guesses = rest + sum(weights.values()), []
        for token, weight in weights.items():
            makers = token in drafted, token in hints
            guesses.append(Guess(token, weight / total, (bool(drafted), *makers, bucket(weight / total))))
            odds, origin = hints.get(token, (0.0, ""))
            if token in drafted:
                origin = f"{origin} and {DRAFTER}" if odds >= NOTABLE_ODDS else DRAFTER
            draft.add(node, token, self._rate(guesses[-1]), origin)
        draft.evidence[node] += guesses
