"""VocabTrim: a drafter's output head, cut down to the tokens that matter. The target keeps all of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from drafttree.backends.ops import Ids, LogitParams, Matrix, Weight
from drafttree.models.base import Network
from drafttree.models.lm_head import LmHead
from drafttree.sampling.verify import ScoredTree

# A request goes back to the whole head when more of its tokens than this were missing: another language, perhaps.
MISSES_ALLOWED, MISS_RATE_ALLOWED = 4, 0.1
NEARBY = 160  # The target's top tokens at a position. A topic's rare words turn up there before they are said.
MOST_ADDED = 4096


def default_size(vocabulary: int) -> int:
    return min(vocabulary, max(6144, vocabulary // 8))


def kept_tokens(size: int, vocabulary: int, preferred: Sequence[int]) -> Ids:
    """The preferred tokens, then the lowest ids: BPE and unigram tokenizers number common tokens first."""
    ranked = dict.fromkeys([*(token for token in preferred if token < vocabulary), *range(min(size, vocabulary))])
    return np.array(list(ranked)[:size], np.int32)


class TrimmedHead:
    """The rows of an output head for the commonest tokens, which all requests use."""

    def __init__(self, model: Network, kept: Ids, weight: Weight | None = None) -> None:
        """`weight` has the rows of the kept tokens, in rising order. By default, they are cut from the whole head."""
        assert model.lm_head is not None
        self.ops = model.ops
        self.whole = model.lm_head
        self.vocabulary = model.vocab_size
        self.kept = self.whole.known(np.sort(kept))
        self.members = frozenset(kept.tolist())
        self.trimmed = self.whole.subset(self.kept) if weight is None else replace(self.whole, weight=weight)

    def logits(self, hidden: Matrix, shortlists: Sequence["Shortlist | None"], counts: Sequence[int]) -> Matrix:
        """`hidden` holds `counts[i]` rows of the request with `shortlists[i]`."""
        ops, first = self.ops, 0
        pieces = [(0, self.kept, self.trimmed(hidden))]
        for shortlist, count in zip(shortlists, counts, strict=True):
            if shortlist and (parts := shortlist.parts()):
                extra = self.whole.call_subsets(ops.take(hidden, range(first, first + count)), [h for _, h in parts])
                pieces += [(first, ids, logits) for (ids, _), logits in zip(parts, extra, strict=True)]
            first += count
        return ops.scatter_logits(first, self.vocabulary, pieces)


class Shortlist:
    """What one request adds to the trimmed head: its own text's tokens, and those that the target came close to."""

    def __init__(self, head: TrimmedHead) -> None:
        self._head = head
        self._tokens: set[int] = set()
        self._fresh: list[int] = []
        self._parts: list[tuple[Ids, LmHead]] = []
        self._generated = self._misses = 0

    @property
    def head(self) -> TrimmedHead | None:
        """None if this text needs the whole head."""
        return None if self._misses > MISSES_ALLOWED + MISS_RATE_ALLOWED * self._generated else self._head

    def add(self, tokens: Iterable[int]) -> int:
        """Returns how many were missing."""
        new = [token for token in set(tokens) - self._head.members - self._tokens if token < self._head.vocabulary]
        missing = self._head.whole.known(np.array(new, np.int32)).tolist()
        self._tokens.update(missing)
        self._fresh += missing
        return len(missing)

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        sampler = scored.sampler
        is_first = not self._generated
        self._generated += len(tokens)
        if self._head.ops.limits.buckets:  # On such a GPU, launches and waits would cost more than the rows they spare.
            self._misses += sum(token not in self._head.members for token in tokens)
            return
        if is_first:
            self.add(sampler.tokens[: sampler.prompt_length])
        self._misses += self.add(tokens)
        if len(self._tokens) < MOST_ADDED:
            rule, path = LogitParams(sampler.vocabulary, temperature=0.0), scored.tree.follow(tokens[:-1])
            for nearby, _ in sampler.ops.ranks([(scored.rows[node], rule, 0) for node in path], NEARBY):
                self.add(nearby)

    def parts(self) -> list[tuple[Ids, LmHead]]:
        """Each part is at least twice the next, so there are few, and a row of weights is copied only a few times."""
        if self._fresh:
            while self._parts and len(self._parts[-1][0]) < 2 * len(self._fresh):
                self._fresh += self._parts.pop()[0].tolist()
            ids, self._fresh = np.array(sorted(self._fresh), np.int32), []
            self._parts.append((ids, self._head.whole.subset(ids)))
        return self._parts
