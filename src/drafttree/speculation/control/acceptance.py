"""Learns how often each kind of guess is accepted. It keeps counts, and no text."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from drafttree.speculation.draft import DRAFTER, Draft, Guess

DECAY = 0.995  # A memory of about 200 observations of each kind.
TRUST = 1.5  # A guess's own claim counts for this many acceptances.
OWN_DECAY, OWN_TRUST = 0.98, 8.0  # Likewise, per token of one request, and for the shared odds.
SURE = 0.99
EDGES = (0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.85, 0.95)

# A drafter that does not pay is still tried now and then, in case it would again.
PROBE_SHARE = 0.015  # Of the time.
PROBE_DECAY = 0.7  # Old evidence has gone stale by then.


def bucket(probability: float) -> int:
    """A drafter's own guesses have this as their kind."""
    return bisect(EDGES, probability)


@dataclass
class Counts:
    offered: float = 0.0
    claimed: float = 0.0
    accepted: float = 0.0

    def fade(self, factor: float) -> None:
        self.offered *= factor
        self.claimed *= factor
        self.accepted *= factor


class AcceptanceStats:
    def __init__(self) -> None:
        self._counts: defaultdict[Hashable, Counts] = defaultdict(Counts)
        self._drafter = [self._counts[kind] for kind in range(len(EDGES) + 1)]
        # Begin as if a few positions had gone as they do for a good drafter.
        self._expansions = 4.0
        for share, count in ((0.96, 2), (0.6, 2), (0.15, 3)):
            counts = self._drafter[bucket(share)]
            counts.offered, counts.claimed, counts.accepted = count, share * count, share * count
        self._savings = 0.0

    def rate(self, guess: Guess) -> float:
        counts = self._counts[guess.kind]
        return min(SURE, guess.prior * (counts.accepted + TRUST) / (counts.claimed + TRUST))

    def gain(self, chance: float, min_path_prob: float) -> float:
        """The tokens to expect from scoring a node: how far its children's chances will exceed the hurdle."""
        excess = (chance * counts.accepted - min_path_prob * counts.offered for counts in self._drafter)
        return sum(part for part in excess if part > 0) / self._expansions

    def affords_probe(self, price: float) -> bool:
        """Call it in each step that would otherwise leave the drafter idle, with the price of a try in tokens."""
        self._savings += PROBE_SHARE
        if self._savings < price:
            return False
        self._savings = 0.0
        self._fade_drafter(PROBE_DECAY)
        return True

    def _fade_drafter(self, factor: float) -> None:
        self._expansions *= factor
        for counts in self._drafter:
            counts.fade(factor)

    def observe(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Each token that the target chose judges all guesses at its position, verified or not."""
        for node, token in zip(draft.tree.follow(tokens), tokens, strict=False):
            if node in draft.rows:
                self._fade_drafter(DECAY)
                self._expansions += 1
            for guess in draft.evidence.get(node, ()):
                counts = self._counts[guess.kind]
                if not isinstance(guess.kind, int):  # The drafter's tallies fade together, to stay comparable.
                    counts.fade(DECAY)
                counts.offered += 1
                counts.claimed += guess.prior
                counts.accepted += guess.token == token


class RequestAcceptance:
    """One request's odds: those of all requests, scaled by how each maker has done on this text."""

    def __init__(self, shared: AcceptanceStats) -> None:
        self.shared = shared
        self._counts: defaultdict[Hashable, Counts] = defaultdict(Counts)  # Here, a claim is the shared rate.

    def _factor(self, maker: Hashable) -> float:
        counts = self._counts[maker]
        return (counts.accepted + OWN_TRUST) / (counts.claimed + OWN_TRUST)

    def rate(self, guess: Guess) -> float:
        return min(SURE, self.shared.rate(guess) * self._factor(_maker(guess)))

    def gain(self, chance: float, min_path_prob: float) -> float:
        return self.shared.gain(chance * self._factor(DRAFTER), min_path_prob)

    def observe(self, draft: Draft, tokens: Sequence[int]) -> None:
        for counts in self._counts.values():  # A maker that was left idle drifts back to the shared odds.
            counts.fade(OWN_DECAY ** len(tokens))
        for node, token in zip(draft.tree.follow(tokens), tokens, strict=False):
            for guess in draft.evidence.get(node, ()):
                counts = self._counts[_maker(guess)]
                counts.claimed += self.shared.rate(guess)
                counts.accepted += guess.token == token
        self.shared.observe(draft, tokens)


def _maker(guess: Guess) -> Hashable:
    return guess.kind[0] if isinstance(guess.kind, tuple) else DRAFTER
