"""Guesses from a prediction: a text that the answer probably resembles, such as the file that it rewrites.

The answer is taken to copy the prediction, with edits. A hidden Markov model tracks the place that it has reached. At
each token it either copies the next one, or is in an edit, which ends by resuming near where it began. So of several
equal lines, the guess comes from the one that is due, which a match of the last tokens alone could not tell.
"""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.acceptance import bucket
from drafttree.speculation.draft import Guess

# These are estimates. `AcceptanceStats` corrects the priors that follow from them.
COPIES_FIRST = 0.7  # The probability that the answer begins as the prediction does...
COPIES_ON = 0.985  # ...and that a copied token is followed by the next.
RESUMES = 0.12  # That an edit ends now, just where it began. At a distance d, it is this over 1 + d.
BACKWARDS = 0.3  # The factor on resuming before that place.
NEW_TOKEN = 0.02  # The probability of a token within an edit is this, plus its frequency in the prediction...
MOST_FREQUENCY = 0.1  # ...up to this, so that copying stays the likelier cause of a run of one token.

BEAM = 6  # The places that are kept of each sort...
LEAST_PROB = 1e-5  # ...if they are this likely.
CERTAIN = 0.998  # From this probability on, one place stands for all, and a token that it foresaw costs no search.
BEHIND, AHEAD = 1, 3  # The occurrences around an edit at which it may resume.
GRAM = 3  # A common token has many occurrences. This many tokens together find a distant place.
GUESSES = 2
LONG_STREAK = 16
TRACED_BACK = 16  # When the place is found, up to this many tokens before it turn out to have been copied.


def _key(tokens: Sequence[Any]) -> Any:
    """A 31-bit hash of some tokens. Given arrays of tokens, it gives an array of hashes."""
    key = 0
    for token in tokens:
        key = (key * 1_000_003 + token) & 0x7FFFFFFF
    return key


class _Occurrences:
    """Where each key occurs, at 8 bytes for each position."""

    def __init__(self, keys: NDArray[np.int64], first_position: int) -> None:
        self._entries = np.sort(keys << 32 | np.arange(len(keys)) + first_position).data

    def count(self, key: int) -> int:
        return bisect_left(self._entries, (key + 1) << 32) - bisect_left(self._entries, key << 32)

    def around(self, key: int, position: int) -> list[int]:
        index = bisect_left(self._entries, key << 32 | position)
        nearest = self._entries[max(0, index - BEHIND) : index + AHEAD]
        return [entry & 0xFFFFFFFF for entry in nearest if entry >> 32 == key]


class Place(NamedTuple):
    """What is known of where an answer is. Positions are those of the prediction's tokens."""

    copying: Mapping[int, float]  # The probability that it has just copied the token before each position.
    editing: Mapping[int, float]  # The probability that it is in an edit that began at each position.
    recent: tuple[int, ...] = ()  # Its last GRAM tokens.
    streak: int = 0  # How many tokens in a row the likeliest position has foreseen.

    @property
    def position(self) -> int | None:
        """Where it is copying, if that is more likely than not."""
        return next((position for position, prob in self.copying.items() if prob > 0.5), None)


START = Place({0: COPIES_FIRST}, {0: 1 - COPIES_FIRST})


def _likeliest(weights: Mapping[int, float], total: float) -> dict[int, float]:
    best = heapq.nlargest(BEAM, weights.items(), key=itemgetter(1))
    return {position: weight / total for position, weight in best if weight > LEAST_PROB * total}


class PredictedText:
    """A prediction's tokens, with their index. It never changes, so the choices of one request can all read it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        ids = np.array(tokens, np.int64)
        grams = max(0, len(ids) - GRAM + 1)
        self._singles = _Occurrences(ids, 0)
        self._grams = _Occurrences(_key([ids[offset : offset + grams] for offset in range(GRAM)]), GRAM - 1)

    def _has(self, position: int, token: int) -> bool:
        return position < len(self.tokens) and self.tokens[position] == token

    def after(self, place: Place, token: int) -> Place:
        """One step of the forward algorithm, within a beam."""
        recent = (*place.recent, token)[-GRAM:]
        position, streak = place.position, 0
        if position is not None and self._has(position, token):
            streak = place.streak + 1
            if place.copying[position] > CERTAIN:
                return Place({position + 1: 1.0}, {}, recent, streak)

        copying: defaultdict[int, float] = defaultdict(float)
        editing = defaultdict(float, place.editing)
        for position, prob in place.copying.items():
            editing[position] += prob * (1 - COPIES_ON)
            if self._has(position, token):
                copying[position + 1] += prob * COPIES_ON
        gram = _key(recent)
        for begun, prob in editing.items():
            for found in {*self._singles.around(token, begun), *self._grams.around(gram, begun)}:
                if self._has(found, token):
                    direction = BACKWARDS if found < begun else 1.0
                    copying[found + 1] += prob * RESUMES * direction / (1 + abs(found - begun))

        as_new = NEW_TOKEN + min(MOST_FREQUENCY, self._singles.count(token) / max(1, len(self.tokens)))
        edits = {begun: prob * as_new for begun, prob in editing.items()}
        total = sum(copying.values()) + sum(edits.values())
        return Place(_likeliest(copying, total), _likeliest(edits, total), recent, streak)

    def next_tokens(self, place: Place) -> dict[int, float]:
        """The probability of each token that the answer may copy next."""
        positions = [(position, prob * COPIES_ON) for position, prob in place.copying.items()]
        for begun, prob in place.editing.items():  # It may have inserted tokens, or replaced one.
            positions += [(begun, prob * RESUMES), (begun + 1, prob * RESUMES / 2)]
        probs: defaultdict[int, float] = defaultdict(float)
        for position, prob in positions:
            if position < len(self.tokens):
                probs[self.tokens[position]] += prob
        return probs


class Prediction:
    """One request's proposer, which follows its answer through the predicted text."""

    name = "prediction"

    def __init__(self, predicted: PredictedText, prompt_length: int) -> None:
        self._predicted = predicted
        self._prompt_length = prompt_length
        self._places: dict[tuple[int, ...], Place] = {(): START}  # After the text, and after this step's paths.
        self._sources: list[int | None] = []  # For each token of the answer, the position that it copies.

    def _read(self, text: Sequence[int]) -> None:
        """Catches up with the text. It does not rely on `observe`, which steps without drafting skip."""
        path = tuple(text[self._prompt_length + len(self._sources) :])
        if not path:
            return
        place, known = self._places[()], self._places
        for count, token in enumerate(path, 1):
            guessed = known.get(path[:count]) if count < len(known) else None
            place = guessed or self._predicted.after(place, token)
            self._sources.append(None)
            if place.position is not None:
                self._trace_back(text, place.position)
        self._places = {(): place}

    def _trace_back(self, text: Sequence[int], end: int) -> None:
        """Records that the last token read, and those that match before it, copy the prediction up to `end`."""
        sources, tokens = self._sources, self._predicted.tokens
        for back in range(1, min(TRACED_BACK, end, len(sources)) + 1):
            if sources[-back] == end - back or text[self._prompt_length + len(sources) - back] != tokens[end - back]:
                return
            sources[-back] = end - back

    def _place(self, path: tuple[int, ...]) -> Place:
        if path not in self._places:
            self._places[path] = self._predicted.after(self._place(path[:-1]), path[-1])
        return self._places[path]

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        self._read(text)
        place = self._place(path)
        best = heapq.nlargest(GUESSES, self._predicted.next_tokens(place).items(), key=itemgetter(1))
        streak = min(place.streak, LONG_STREAK).bit_length()
        return [Guess(token, prob, self.name, (bucket(prob), streak)) for token, prob in best]

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        self._read(scored.sampler.tokens)

    def counts(self, text: Sequence[int]) -> tuple[int, int]:
        """How many of the prediction's tokens the answer has copied, and how many it has not."""
        self._read(text)
        copied = len(set(self._sources) - {None})
        return copied, len(self._predicted.tokens) - copied
