"""VocabTrim: a drafter's output head, cut down to the tokens that matter. The target keeps all of its own."""

from collections.abc import Sequence

import numpy as np

from drafttree.backends.ops import Ids, Matrix, Norm, Ops, Weight

# A request goes back to the whole head when more of its tokens than this were missing: another language, perhaps.
MISSES_ALLOWED, MISS_RATE_ALLOWED = 4, 0.15


def default_size(vocabulary: int) -> int:
    return min(vocabulary, max(16384, vocabulary // 4))


def kept_tokens(size: int, vocabulary: int, preferred: Sequence[int]) -> Ids:
    """The preferred tokens, then the lowest ids: BPE and unigram tokenizers number common tokens first."""
    ranked = dict.fromkeys([*(token for token in preferred if token < vocabulary), *range(min(size, vocabulary))])
    return np.array(list(ranked)[:size], np.int32)


class TrimmedHead:
    def __init__(self, ops: Ops, head: Weight, norm: Norm, vocabulary: int, kept: Ids) -> None:
        self.ops, self.whole, self.norm, self.vocabulary = ops, head, norm, vocabulary
        self.kept = np.sort(kept)
        self.members = frozenset(kept.tolist())
        self._weight = ops.subset(head, self.kept)

    def logits(self, hidden: Matrix, shortlists: Sequence["Shortlist"], counts: Sequence[int]) -> Matrix:
        """`hidden` holds `counts[i]` rows of the request with `shortlists[i]`."""
        ops, first = self.ops, 0
        pieces = [(0, self.kept, ops.linear(hidden, self._weight, self.norm))]
        for shortlist, count in zip(shortlists, counts, strict=True):
            if len(shortlist.ids):
                own = ops.take(hidden, range(first, first + count))
                pieces.append((first, shortlist.ids, ops.linear(own, shortlist.weight, self.norm)))
            first += count
        return ops.spread(first, self.vocabulary, pieces)


class Shortlist:
    """The tokens of one request's own text that the trimmed head lacks."""

    def __init__(self, head: TrimmedHead) -> None:
        self._head = head
        self._tokens: set[int] = set()
        self._read = self._misses = 0
        self.ids = np.zeros(0, np.int32)
        self.weight: Weight = None

    def update(self, text: Sequence[int], prompt_length: int) -> TrimmedHead | None:
        """Returns the head to draft with, or None if this text needs the whole one."""
        head = self._head
        for position in range(self._read, len(text)):
            token = text[position]
            if token not in head.members and token not in self._tokens and token < head.vocabulary:
                self._tokens.add(token)
                self._misses += position >= prompt_length
        self._read = len(text)
        if self._misses > MISSES_ALLOWED + MISS_RATE_ALLOWED * (len(text) - prompt_length):
            return None
        if len(self._tokens) > len(self.ids):
            self.ids = np.array(sorted(self._tokens), np.int32)
            self.weight = head.ops.subset(head.whole, self.ids)
        return head
