"""Notices a head that does not suit its target. Such a head leaves every token right, and only wastes time."""

import warnings

from drafttree.backends.ops import LogitParams
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.draft import Draft
from drafttree.tree import ROOT

# A sequential test of being right 3% of the time against 25%. A miss adds 1 to the evidence, and a hit takes away this.
HIT_WEIGHT = 8
# A head that is right 25% of the time gets as far as the first of these less than once in 10,000 loads.
WARN_AT, TRUST_AT = 40, -100


class HeadHealth:
    """Compares a head's likeliest next token with the target's, until the evidence is clear either way.

    It reads their logits as they are, so the method, the temperature, penalties and grammars do not count.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._hits = self._misses = 0
        self._is_decided = False

    def observe(self, draft: Draft, scored: ScoredTree) -> None:
        if self._is_decided or ROOT not in draft.logits:
            return
        rule = LogitParams(draft.sampler.vocabulary, temperature=0.0)
        (guess, _), (answer, _) = draft.sampler.ops.ranks(
            [(draft.logits[ROOT], rule, 0), (scored.rows[ROOT], rule, 0)], 1
        )
        if guess == answer:
            self._hits += 1
        else:
            self._misses += 1
        evidence = self._misses - HIT_WEIGHT * self._hits
        self._is_decided = not TRUST_AT < evidence < WARN_AT
        if evidence >= WARN_AT:
            warnings.warn(
                f"The first guess of the drafter {self._name} was right in {self._hits} of {self._hits + self._misses} "
                "steps, so it gains nothing; the output is not affected. It was probably trained for another model or "
                "fine-tune, or converted wrongly. Use the head made for this very model, or another drafter.",
                stacklevel=1,
            )
