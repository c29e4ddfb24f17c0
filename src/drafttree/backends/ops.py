"""The operations that models and samplers are written over. Each back end implements them once."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from drafttree.formats.tensors import StoredTensor

PAGE_TOKENS = 32

# Handles that only their own back end can look into.
Matrix = Any  # [rows, columns] of activations or logits
Weight = Any
Norm = Any
Cache = Any
Layout = Any
Mixer = Any
Recurrent = Any  # One sequence's recurrent states, with `bytes` and `copy()`.

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Activation = Literal["", "silu", "relu", "gelu", "gelu_tanh"]
Ranking = tuple[list[int], list[float]]


class Span(NamedTuple):
    """One sequence's part in a pass.

    Its first `committed` slots hold plain text. Tentative nodes follow: `parents` indexes them, with -1 for the end of
    the text. The last `query_rows` nodes are this pass's rows. Slot i lies in `pages[i // PAGE_TOKENS]`.

    With rows but no nodes, the rows are query-only: they have no slots, and each sees all of the committed ones.
    """

    pages: list[int]
    committed: int
    parents: list[int]
    query_rows: int


class Row(NamedTuple):
    """The logits of one position."""

    logits: Matrix
    number: int


class SharedPenalties(NamedTuple):
    """The penalties and biases of the text so far, which all nodes of a tree share. See `LogitParams`."""

    repeated: Ids
    biased: Ids
    biases: Floats


class LogitParams(NamedTuple):
    """What turns a row of logits into a distribution, in the order applied. Ties go to the lower token id."""

    vocabulary: int  # The row is cut or padded to this many tokens.
    repeated: Sequence[int] = ()  # Each id once.
    repetition_penalty: float = 1.0
    biased: Sequence[int] = ()  # Each id once.
    biases: Sequence[float] = ()
    temperature: float = 1.0  # 0 is greedy, and skips the filters below.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    allowed: bytes = b""  # Unless empty: one bit per token, lowest first. It applies before the temperature.
    # Applied along with `repeated` and `biases`. No token is repeated in both. One that is biased in both takes only
    # the rule's own bias.
    shared: SharedPenalties | None = None


class MixerShape(NamedTuple):
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int


class MixerWeights(NamedTuple):
    """A Mamba-2 layer, between its two projections."""

    shape: MixerShape
    convolution: Floats  # [tap, channel], with the bias as a last tap.
    by_head: Floats  # A, the bias of dt, and D.
    norm: Floats
    epsilon: float
    step_limits: tuple[float, float]


class Ops(Protocol):
    backend: str
    name: str  # For people: the back end, and its kernels or device.
    formats: tuple[str, ...]  # The formats that weights can be quantized to.
    remote: bool  # Whether each result is waited for, so that it pays to ask for many at once.
    survives_fork: bool

    def free_bytes(self) -> int: ...

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        """The memory that `weight` would take."""

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Weight:
        """Loads an [outputs, inputs] matrix. With no format, its values stay as they are."""

    def norm(self, weight: Floats, epsilon: float, centered: bool = False, bias: Floats | None = None) -> Norm:
        """An RMS norm or, if `centered`, a layer norm."""

    def normalize(self, x: Matrix, norm: Norm) -> Matrix: ...

    def from_numpy(self, values: NDArray[np.float32]) -> Matrix: ...

    def to_numpy(self, x: Matrix) -> NDArray[np.float32]: ...

    def embed(self, weight: Weight, tokens: Sequence[int]) -> Matrix: ...

    def add_positions(self, x: Matrix, scale: float, table: Weight, layout: Layout, offset: int) -> Matrix:
        """x * scale, plus the row of `table` (if any) at each position + offset. Its last row goes on for ever."""

    def subset(self, weight: Weight, ids: Ids) -> Weight:
        """A weight with only these outputs."""

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Matrix]]) -> Matrix:
        """Whole rows of logits from pieces of (first row, token ids, their logits). Other tokens get -inf."""

    def take(self, x: Matrix, rows: Sequence[int]) -> Matrix: ...

    def concat(self, parts: Sequence[Matrix], axis: int) -> Matrix: ...

    def linear(
        self,
        x: Matrix,
        weight: Weight,
        norm: Norm = None,
        residual: Matrix = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Matrix:
        """residual + scale * activation(weight(norm(x)))"""

    def linears(self, x: Matrix, weights: Sequence[Weight], norm: Norm = None) -> list[Matrix]:
        """Each weight applied to the same norm(x)."""

    def gated(self, x: Matrix, gate: Weight, up: Weight, norm: Norm = None, activation: Activation = "silu") -> Matrix:
        """activation(gate(norm(x))) * up(norm(x))"""

    def cache(self, layers: int, heads: int, head_size: int, half: bool) -> Cache:
        """An empty store of keys and values, with `page_bytes`. `half` allows 16-bit storage."""

    def grow(self, cache: Cache, pages: int) -> None:
        """Makes sure that the pages below `pages` exist."""

    def copy_slots(self, cache: Cache, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Slot i of page p is p * PAGE_TOKENS + i. No target may be a later source."""

    def layout(self, spans: Sequence[Span]) -> Layout: ...

    def rotation(self, layout: Layout, frequencies: Sequence[float]) -> Matrix:
        """RoPE's angles at each row's position."""

    def attend(
        self,
        queries: Matrix,
        keys: Matrix,
        values: Matrix,
        rotation: Matrix,
        cache: Cache,
        layout: Layout,
        layer: int,
        scale: float,
        window: int = 0,
        query_norm: Norm = None,
        key_norm: Norm = None,
        bias: Matrix = None,
    ) -> Matrix:
        """Norms and rotates each head, caches keys and values, and attends to the text and each row's ancestors.

        `window` is the number of positions that a row sees, its own included, or 0 for all.
        `bias` is [query head, key's position - query's], around its middle, and its ends go on for ever. There, a
        query-only row's position is its number.
        Without queries it only writes, and without keys and values it only reads. `rotation` may be None too.
        """

    def mixer(self, weights: MixerWeights) -> Mixer: ...

    def recurrent(self, mixers: Sequence[Mixer]) -> Recurrent:
        """The states before any text, one for each mixer."""

    def scan(
        self,
        gates: Matrix,
        inputs: Matrix,
        steps: Matrix,
        mixer: Mixer,
        states: Sequence[Recurrent],
        layout: Layout,
        layer: int,
    ) -> Matrix:
        """Mamba-2's convolution, recurrence, gate and norm along each row's ancestors. No state advances."""

    def replay(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> None:
        """Advances along one path of the tentative nodes, and forgets them all."""

    def rank(
        self, row: Row, rule: LogitParams, key: int, count: int, score_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        """The best possible tokens by logit + temperature * gumbel(key, token), best first. The first is a sample.

        Each comes with that score or, given a `score_temperature`, with its probability in softmax(score / that).
        """

    def ranks(
        self, asked: Sequence[tuple[Row, LogitParams, int]], count: int, score_temperature: float = 0.0
    ) -> list[Ranking]:
        """`rank` for several rows, with one wait."""

    def probabilities(self, row: Row, rule: LogitParams) -> NDArray[np.float32]:
        """The distribution that `rank` samples from. All zeros if no token is possible."""

    def logprobs(self, row: Row, token: int, count: int) -> tuple[list[int], list[float]]:
        """`token` and then the `count` likeliest tokens, with the model's own log-probabilities."""
