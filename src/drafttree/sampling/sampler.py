"""One request's sampling, at any node of its tree."""

import math
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from drafttree.backends.ops import LogitParams, Ops, Ranking, Row
from drafttree.errors import DrafttreeError
from drafttree.params import SamplingParams, check_integer
from drafttree.sampling.constraint import Constraint
from drafttree.sampling.penalties import Penalties

MASK = 2**64 - 1
RANDOM_SEED = -1  # As in llama.cpp and vLLM, it asks for a random seed.
COUPLED = 0  # The noise stream that the target samples with, and that drafters use to guess its samples.

Path = Sequence[int]  # The tokens between the end of the text and a node.
Probabilities = NDArray[np.floating]


def _mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def noise_key(seed: int, position: int, stream: int = COUPLED) -> int:
    """Names one Gumbel draw per token. Seeded outputs depend on this function, so it must never change."""
    return _mix(_mix(_mix(seed & MASK) ^ position) ^ stream)


class Sampler:
    """Owns the text so far. A node sees that text and its own path: never its siblings."""

    def __init__(
        self,
        ops: Ops,
        params: SamplingParams,
        prompt: Sequence[int],
        vocabulary: int,
        end_tokens: frozenset[int],
        source_length: int = 0,
    ) -> None:
        """`params` has had the checkpoint's defaults filled in.

        The prompt's first `source_length` tokens go to an encoder. Penalties ignore them.
        """
        for token in params.logit_bias or ():
            check_integer("A token id in logit_bias", token, 0, vocabulary - 1)
        self.ops = ops
        self.params = params
        self.vocabulary = vocabulary
        self.seed = secrets.randbits(32) if params.seed is None or params.seed == RANDOM_SEED else params.seed
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.source_length = source_length
        self.end_tokens = frozenset() if params.ignore_eos else frozenset(t for t in end_tokens if t < vocabulary)
        self.constraint: Constraint | None = None
        fields = ("repetition_penalty", "temperature", "top_k", "top_p", "min_p")
        self._rule = LogitParams(vocabulary, **{name: getattr(params, name) for name in fields})

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @cached_property
    def _penalties(self) -> Penalties:
        """Made on first use, so that a request that is still waiting holds no tables."""
        return Penalties(self.params, self.tokens[self.source_length : self.prompt_length])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._penalties.append(token)
        if self.constraint and token not in self.end_tokens:
            self.constraint.append(token)

    def rule(self, path: Path) -> LogitParams:
        """How the node after `path` is sampled. Making it takes time for the path alone, however long the text is."""
        rule = self._rule
        shared = self._penalties.shared
        repeated = self._penalties.repeated_on(path)
        biases = self._penalties.biases_on(path)
        if self.generated + len(path) < self.params.min_tokens:
            biases.update(dict.fromkeys(self.end_tokens, -math.inf))
        if shared or repeated or biases:
            rule = rule._replace(shared=shared, repeated=repeated, biased=list(biases), biases=list(biases.values()))
        if self.constraint and self.end_tokens.isdisjoint(path):  # What a verifier samples after the end is dropped.
            rule = rule._replace(allowed=self.constraint.mask(path))
        return rule

    def rank(self, row: Row, path: Path, count: int, score_temperature: float = 0.0) -> tuple[list[int], list[float]]:
        """The likeliest samples after `path`, under the noise that the target will use there."""
        return self.ops.rank(row, self.rule(path), self._key(path), count, score_temperature)

    def ranks(self, nodes: Iterable[tuple[Row, Path]], count: int, score_temperature: float = 0.0) -> list[Ranking]:
        return self.ops.ranks([self.question(row, path) for row, path in nodes], count, score_temperature)

    def question(self, row: Row, path: Path) -> tuple[Row, LogitParams, int]:
        """What `Ops.ranks` takes for a node."""
        return row, self.rule(path), self._key(path)

    def rank_ahead(self, row: Row, path: Path) -> Sequence[int]:
        """As `rank`, but in placeholders, which `path` may hold too. So only the penalties of the text apply."""
        assert self.ops.pending is not None
        return self.ops.pending.rank(row, self.rule(()), self._key(path))

    def _key(self, path: Path) -> int:
        return noise_key(self.seed, len(self.tokens) + len(path))

    def probabilities(self, row: Row, path: Path, temperature: float | None = None) -> Probabilities:
        rule = self.rule(path)
        return self.ops.probabilities(row, rule if temperature is None else rule._replace(temperature=temperature))

    def sample(self, row: Row, path: Path) -> int:
        tokens, _ = self.rank(row, path, 1)
        if not tokens and self.constraint and self.constraint.error:
            raise DrafttreeError(
                f"The schema is too complex to enforce ({self.constraint.error.splitlines()[0]:.200}); simplify it."
            )
        if not tokens:
            raise DrafttreeError(
                f"No token is possible at position {len(self.tokens) + len(path)}: logit_bias rules them all out, "
                "or the model's logits are not numbers. Allow more tokens, or check the weights."
            )
        return tokens[0]
