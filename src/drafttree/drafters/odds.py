"""Learns how often each kind of guess is accepted. It keeps counts, and no text."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from drafttree.drafters.draft import Draft

DECAY = 0.998  # Per observed position: a memory of about 500 tokens.
TRUST = 1.5  # The drafter's own claim counts for this many acceptances.
SURE = 0.99
PROBE_EVERY = 24  # Steps between tries of a drafter that does not pay, to notice when it would again.


@dataclass
class Tally:
    offered: float = 0.0
    claimed: float = 0.0
    accepted: float = 0.0


def share_kind(share: float) -> int:
    """Buckets of a draft probability, finer at both ends."""
    return sum(share > edge for edge in (0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.85, 0.95))


class Odds:
    def __init__(self) -> None:
        self._tallies: defaultdict[Hashable, Tally] = defaultdict(Tally)
        # Begin as if a few positions had gone as they do for a good drafter.
        self._expansions = 4.0
        for share, count in ((0.96, 2), (0.6, 2), (0.15, 3)):
            self._tallies[share_kind(share)] = Tally(count, share * count, share * count)
        self._idle_steps = 0

    def rate(self, kind: Hashable, claimed: float) -> float:
        tally = self._tallies[kind]
        return min(SURE, claimed * (tally.accepted + TRUST) / (tally.claimed + TRUST))

    def gain(self, chance: float, hurdle: float) -> float:
        """The tokens to expect from expanding a node: how far its children's chances will exceed the hurdle."""
        excess = (chance * tally.accepted - hurdle * tally.offered for tally in self._tallies.values())
        return sum(part for part in excess if part > 0) / self._expansions

    def probe_due(self) -> bool:
        """Call it in each step that would otherwise leave the drafter idle."""
        self._idle_steps += 1
        return self._idle_steps % PROBE_EVERY == 0

    def observe(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Each token that the target chose judges all guesses at its position, verified or not."""
        for node, token in zip(draft.tree.follow(tokens), tokens, strict=False):
            if node not in draft.expanded:
                continue
            self._expansions = self._expansions * DECAY + 1
            for tally in self._tallies.values():
                tally.offered *= DECAY
                tally.claimed *= DECAY
                tally.accepted *= DECAY
            for guess, child in draft.tree.children[node].items():
                kind, claimed = draft.evidence[child]
                tally = self._tallies[kind]
                tally.offered += 1
                tally.claimed += claimed
                tally.accepted += guess == token
