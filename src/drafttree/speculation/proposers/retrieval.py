"""Guesses what follows from what followed the same tokens before."""

from array import array
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

import drafttree.backends._native as _native
from drafttree.backends.ops import Ids
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.draft import Guess, last_tokens

TAIL = 32  # The longest suffix that is matched.
# The lengths of suffix that are indexed, each with a first estimate of how often its continuation is right.
PRIORS = {1: 0.2, 2: 0.45, 3: 0.6, 4: 0.7, 6: 0.76, 9: 0.85, 16: 0.93, TAIL: 0.97}
LENGTHS = tuple(PRIORS)
OCCURRENCES = 6  # Remembered per suffix: the latest.
GUESSES = 4
COPYING = 6  # A text that departs from a match of this length has probably edited what it copies...
REPLACED_ONE = 0.6  # ...and this is a first estimate of how often it has replaced just one token, as in a renaming.
BREAK = -1  # Between the texts of a corpus.
BIG_ENDIAN = np.dtype(">i4")

Match = tuple[int, Sequence[int]]  # A suffix's length, and the tokens that followed it.


class Index(Protocol):
    name: str

    def matches(self, tail: tuple[int, ...]) -> Iterator[Match]:
        """Longest first."""


class TextIndex:
    """A growing index. Adding a token or looking up a tail takes one dictionary access per indexed length.

    It holds hashes rather than suffixes. A collision could only cause a bad guess.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._next_tokens: dict[int, tuple[int, ...]] = {}

    def __len__(self) -> int:
        return len(self._next_tokens)

    def add(self, text: Sequence[int], start: int) -> None:
        """Records each token from `start` on as the next after the suffixes that end just before it."""
        next_tokens = self._next_tokens
        for position in range(start, len(text)):
            tail, token = tuple(text[max(0, position - TAIL) : position]), text[position]
            for length in LENGTHS[: bisect(LENGTHS, len(tail))]:
                key = hash(tail[-length:])
                next_tokens[key] = (token, *next_tokens.get(key, ())[: OCCURRENCES - 1])

    def matches(self, tail: tuple[int, ...]) -> Iterator[Match]:
        for length in LENGTHS[: bisect(LENGTHS, len(tail))][::-1]:
            if next_tokens := self._next_tokens.get(hash(tail[-length:])):
                yield length, next_tokens


class CorpusIndex:
    """A fixed index, at 8 bytes per token: a suffix array of the reversed text."""

    name = "corpus"

    def __init__(self, backwards: bytearray, order: Ids) -> None:
        """`backwards` comes from `_reversed_bytes`.

        `order` lists the positions that have a token, sorted by the TAIL tokens before each, nearest first.
        """
        self.order = order
        self._backwards = backwards
        self._text = np.frombuffer(backwards, BIG_ENDIAN)[:-TAIL][::-1]  # A view, in the order of reading.
        self._positions = order.data

    @classmethod
    def from_arrays(cls, tokens: Ids, order: Ids) -> "CorpusIndex":
        """The index whose `tokens` and `order` were stored."""
        return cls(_reversed_bytes(tokens), order)

    @classmethod
    def build(cls, texts: Iterable[Iterable[int]]) -> "CorpusIndex":
        """Reads each text once, and takes little more memory than the finished index."""
        tokens = array("i")
        breaks = 0
        for text in texts:
            tokens.extend(text)
            tokens.append(BREAK)
            breaks += 1
        places = len(tokens) - breaks
        backwards = _reversed_bytes(np.frombuffer(tokens, np.int32))
        del tokens
        order = np.empty(places, np.int32)
        _native.sort_contexts(backwards, TAIL, order)
        return cls(backwards, order)

    @property
    def tokens(self) -> Ids:
        """A copy of the texts, with BREAK after each."""
        return self._text.astype(np.int32)

    def _find(self, query: bytearray, low: int, high: int) -> tuple[int, int]:
        length = len(self._text)

        def before(position: int) -> bytearray:
            start = 4 * (length - position)
            return self._backwards[start : start + len(query)]

        low = bisect_left(self._positions, query, low, high, key=before)
        return low, bisect(self._positions, query, low, high, key=before)

    def matches(self, tail: tuple[int, ...]) -> Iterator[Match]:
        query = bytearray(np.array(tail[::-1], BIG_ENDIAN).data)
        low, high = 0, len(self.order)
        ranges = []
        for length in LENGTHS[: bisect(LENGTHS, len(tail))]:
            low, high = self._find(query[: 4 * length], low, high)
            if low == high:
                break
            ranges.append((length, low, high))
        for length, low, high in reversed(ranges):
            spaced = self.order[low : high : 1 + (high - low) // (8 * OCCURRENCES)]
            yield length, self._text[spaced].tolist()


def _reversed_bytes(tokens: Ids) -> bytearray:
    """The tokens from last to first and then TAIL breaks, as bytes that compare as the tokens do."""
    backwards = bytearray(4 * (len(tokens) + TAIL))
    view = np.frombuffer(backwards, BIG_ENDIAN)
    view[:-TAIL] = tokens[::-1]
    view[-TAIL:] = BREAK
    return backwards


class Retrieval:
    """One request's proposer over one index."""

    def __init__(self, index: Index, min_match: int) -> None:
        self.name = index.name
        self._index = index
        self._min_match = min_match
        self._edit: tuple[int, int] | None = None  # Where the text last departed from a match, and the match's token.

    def note_edit(self, text: Sequence[int]) -> None:
        """Notes whether the last token departs from a long match. Call it before that token is in the index."""
        length, next_tokens = next(self._index.matches(tuple(text[-TAIL - 1 : -1])), (0, ()))
        if length >= max(COPYING, self._min_match) and text[-1] not in next_tokens:
            self._edit = len(text) - 1, next_tokens[0]

    def _guess_past_edit(self, tail: tuple[int, ...], end: int) -> Guess | None:
        """What would follow if the edit had replaced one token. `tail` has the tokens up to the position `end`."""
        if not self._edit or (back := end - self._edit[0]) >= len(tail):
            return None
        place = len(tail) - back
        length, next_tokens = next(self._index.matches((*tail[:place], self._edit[1], *tail[place + 1 :])), (0, ()))
        if length <= back:  # The match does not reach across the edit.
            return None
        prior = REPLACED_ONE if back == 1 else PRIORS[length]
        return Guess(next_tokens[0], prior, self.name, kind=("past an edit", min(back, 3)))

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        """Longer matches come first. Each shorter one divides what probability they have left among its new tokens."""
        tail = last_tokens(text, path, TAIL)
        resumed = self._guess_past_edit(tail, len(text) + len(path))
        guesses = {resumed.token: resumed} if resumed else {}
        left = 1 - resumed.prior if resumed else 1.0
        for length, next_tokens in self._index.matches(tail):
            if length < self._min_match or len(guesses) >= GUESSES:
                break
            is_longest = not guesses
            claimed = 0.0
            counts = Counter(next_tokens).most_common(GUESSES) if len(next_tokens) > 1 else [(next_tokens[0], 1)]
            for token, count in counts:
                if token not in guesses:
                    prior = left * PRIORS[length] * count / len(next_tokens)
                    kind = length, is_longest, min(count, 3), count == len(next_tokens)
                    guesses[token] = Guess(token, prior, self.name, kind)
                    claimed += prior
            left -= claimed
        return list(guesses.values())[:GUESSES]

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        pass
