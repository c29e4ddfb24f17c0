"""A Katz back-off trigram model."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Ids
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.acceptance import bucket
from drafttree.speculation.draft import Guess, last_tokens

ORDER = 3
RELIABLE = 5  # Counts above this are not discounted.
GUESSES = 4
BLANK = -1  # Pads a shorter history in the stored table.

History = tuple[int, ...]


class Context(NamedTuple):
    seen: dict[int, float]  # The discounted probabilities of the tokens seen after this history.
    alpha: float  # The weight of the shorter history, for all other tokens.


class Katz:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._counts: defaultdict[History, Counter[int]] = defaultdict(Counter)
        self._frequencies: list[Counter[int]] = [Counter() for _ in range(ORDER)]  # How many n-grams have each count.
        self._total = 0
        self._contexts: dict[History, Context] = {}
        self._tops: dict[History, list[tuple[float, int]]] = {}

    def _count(self, history: History, token: int, times: int) -> None:
        counts, frequencies = self._counts[history], self._frequencies[len(history)]
        frequencies[counts[token]] -= 1
        counts[token] += times
        frequencies[counts[token]] += 1
        self._total += 0 if history else times

    def add(self, text: Sequence[int], start: int = 0) -> None:
        for length in range(ORDER):
            first = max(0, start - length)
            ngrams = zip(*(text[first + offset :] for offset in range(length + 1)), strict=False)
            for ngram, times in Counter(ngrams).items():
                self._count(ngram[:-1], ngram[-1], times)
        self._contexts.clear()
        self._tops.clear()

    def to_table(self) -> Ids:
        """One row per n-gram: its history, its token and its count."""
        rows = [
            [*[BLANK] * (ORDER - 1 - len(history)), *history, token, count]
            for history, counts in self._counts.items()
            for token, count in counts.items()
        ]
        return np.array(rows, np.int32).reshape(-1, ORDER + 1)

    @classmethod
    def from_table(cls, table: Ids, vocabulary: int) -> "Katz":
        model = cls(vocabulary)
        for *history, token, count in table.tolist():
            model._count(tuple(earlier for earlier in history if earlier != BLANK), token, count)
        return model

    def _discount(self, length: int, count: int) -> float:
        """Good-Turing's, or 1 where a small corpus leaves it undefined or out of range."""
        n = self._frequencies[length]
        if count > RELIABLE or not n[1] or (RELIABLE + 1) * n[RELIABLE + 1] == n[1]:
            return 1.0
        common = (RELIABLE + 1) * n[RELIABLE + 1] / n[1]
        discount = ((count + 1) * n[count + 1] / (count * n[count]) - common) / (1 - common)
        return discount if 0 < discount <= 1 else 1.0

    def _context(self, history: History) -> Context:
        if history not in self._counts:
            return Context({}, 1.0)
        if history not in self._contexts:
            counts = self._counts[history]
            total = counts.total()
            seen = {token: self._discount(len(history), count) * count / total for token, count in counts.items()}
            room = 1 - sum(self.probability(history[1:], token) for token in seen)
            if room < 1e-12:  # The shorter history allows no other token, so there is nobody to leave a share to.
                seen = {token: count / total for token, count in counts.items()}
            self._contexts[history] = Context(seen, max(0.0, 1 - sum(seen.values())) / max(room, 1e-12))
        return self._contexts[history]

    def probability(self, history: History, token: int) -> float:
        if not history:  # Smoothed by one count, spread over the whole vocabulary.
            return (self._counts[()][token] + 1 / self._vocabulary) / (self._total + 1)
        seen, alpha = self._context(history)
        return seen[token] if token in seen else alpha * self.probability(history[1:], token)

    def known(self, history: History) -> int:
        """The length of the longest end of this history that was ever seen."""
        return len(history) if not history or history in self._counts else self.known(history[1:])

    def top(self, history: History) -> list[tuple[float, int]]:
        """The likeliest tokens, among those seen after this history and the likeliest after a shorter one."""
        history = history[len(history) - self.known(history) :]
        if history not in self._tops:
            tokens = {*self._counts[history], *(token for _, token in (self.top(history[1:]) if history else ()))}
            self._tops[history] = heapq.nlargest(GUESSES, ((self.probability(history, t), t) for t in tokens))
        return self._tops[history]


class NGrams:
    """Proposes from a fixed model and, if one is given, from a second that it fits to the request's own text."""

    name = "n-gram"

    def __init__(self, fixed: Katz, growing: Katz | None = None) -> None:
        self._models = [fixed, growing] if growing else [fixed]
        self._read = 0

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        history = last_tokens(text, path, ORDER - 1)
        guesses = [
            Guess(token, probability, self.name, kind=(model.known(history), bucket(probability)))
            for model in self._models
            for probability, token in model.top(history)
        ]
        return sorted(guesses, key=lambda guess: -guess.prior)

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        for model in self._models[1:]:
            model.add(scored.sampler.tokens, self._read)
        self._read = len(scored.sampler.tokens)
