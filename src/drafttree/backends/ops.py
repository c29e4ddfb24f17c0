"""The operations that models and samplers are written over. Each back end implements them once."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, NewType, Protocol

import numpy as np
from numpy.typing import NDArray

from drafttree.formats.tensors import StoredTensor

PAGE_TOKENS = 32
PENDING_RANKS = 8  # How many of a row's best tokens `PendingTokens.rank` gives.

# Opaque handles. Only the back end that made one can look into it.
Matrix = NewType("Matrix", object)  # Activations or logits: [rows, columns].
Weight = NewType("Weight", object)  # A linear layer or an embedding table: [outputs, inputs], with any bias.
Norm = NewType("Norm", object)  # An RMS norm or a layer norm, with its weights.
Layout = NewType("Layout", object)  # The spans of one pass: each row's position, slot and ancestors.
Rotation = NewType("Rotation", object)  # RoPE's angles at the position of each row of a layout.
Mixer = NewType("Mixer", object)  # `MixerWeights`, loaded.


class KvStore(Protocol):
    """A handle on the keys and values of all layers, in pages of `PAGE_TOKENS` slots."""

    @property
    def page_bytes(self) -> int:
        """The size of one page, over all layers."""


class Experts(Protocol):
    """A handle on one layer's `ExpertWeights`."""

    @property
    def reads(self) -> int:
        """The experts that passes have read so far. One that several rows of a pass share counts once."""


class Recurrent(Protocol):
    """A handle on one sequence's recurrent states, one per recurrent layer, with the inputs of its tentative nodes."""

    @property
    def bytes(self) -> int: ...


Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
# "relu2" is ReLU squared. "clamped_swiglu" is gpt-oss's g * sigmoid(1.702 g), for g = min(gate, 7). It also turns the
# up projection beside that gate into clamp(up, -7, 7) + 1.
Activation = Literal["", "silu", "relu", "gelu", "gelu_tanh", "sigmoid", "softcap", "relu2", "clamped_swiglu"]
CacheType = Literal["f32", "f16", "int8"]  # How keys and values are stored. int8 has a scale per slot and head.
Ranking = tuple[list[int], list[float]]


class Span(NamedTuple):
    """One sequence's part in a pass: its page table, and which of its slots this pass computes.

    The first `committed` slots hold plain text, and the tentative nodes follow them.
    Slot i lies in `pages[i // PAGE_TOKENS]`.

    A span with rows but no nodes is query-only, as in cross-attention. Its rows have no slots, and each sees all
    committed slots, or as many of the last as a window covers.
    """

    pages: list[int]
    committed: int
    parents: list[int]  # For each tentative node, the index of its parent; -1 is the end of the committed text.
    query_rows: int  # The last this many nodes are the rows of this pass.


class KvShape(NamedTuple):
    """What one attention layer caches for a token: `heads` keys and as many values, each `head_size` wide."""

    heads: int
    head_size: int


def index_by_shape(shapes: Sequence[KvShape]) -> list[tuple[KvShape, int]]:
    """Each layer's shape, and its index among the layers of that shape: [a, b, a] gives [(a, 0), (b, 0), (a, 1)]."""
    seen: Counter[KvShape] = Counter()
    indexed = []
    for shape in shapes:
        indexed.append((shape, seen[shape]))
        seen[shape] += 1
    return indexed


class AttentionOptions(NamedTuple):
    """What stays the same for an attention layer from pass to pass."""

    scale: float  # Multiplies the scores.
    window: int = 0  # How many positions a row sees, itself included. 0 is all.
    query_norm: Norm | None = None  # Applied to each head, before RoPE.
    key_norm: Norm | None = None
    # [query heads, 2R + 1]. A score gains bias[head, R + clamp(key position - query position, -R, R)].
    # The position of a query-only row is its index in its span.
    bias: Matrix | None = None
    value_norm: Norm | None = None  # Applied to each head.
    sinks: Matrix | None = None  # [1, query heads]: a score that joins each head's softmax, and has no value.


class RopeAngles(NamedTuple):
    """What RoPE does at each position."""

    # The angle per position of each pair of dimensions (i, i + len(frequencies)). Dimensions past those stay.
    frequencies: Sequence[float]
    amplitude: float = 1.0  # Multiplies the dimensions that turn, in queries and keys.
    query_growth: float = 0.0  # Queries are multiplied by 1 + query_growth * ln(1 + position // growth_period).
    growth_period: int = 1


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
    # the bias given here.
    shared: SharedPenalties | None = None


class MixerShape(NamedTuple):
    """The sizes of a recurrent layer: a causal convolution over `taps` tokens, and a state for each head.

    The heads of a group share Mamba-2's B and C, or DeltaNet's key and query. A mere convolution has no state.
    """

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    kind: Literal["mamba2", "deltanet", "convolution"] = "mamba2"
    interleaved: bool = False  # Whether head h is in group h % groups. Otherwise a group's heads are neighbours.


class MixerWeights(NamedTuple):
    """A recurrent layer, between its two projections. A mere convolution has only the first two fields."""

    shape: MixerShape
    convolution: Floats  # [taps + 1, channels]. The last row is the bias. The channels are x, B and C; or q, k and v.
    by_head: Floats = np.zeros((3, 1), np.float32)  # [3, heads]: A, the bias of dt, and Mamba-2's D.
    norm: Floats = np.zeros(0, np.float32)  # The weight of the gated RMS norm: [heads * head_size].
    epsilon: float = 0.0
    step_limits: tuple[float, float] = (0.0, np.inf)  # dt is clamped to these.


class Routing(NamedTuple):
    """How a row's router logits choose its experts and weigh them. Ties go to the lower expert."""

    active: int  # The experts that each row takes.
    sigmoid: bool = False  # Whether the scores are the logits' sigmoids, rather than their softmax.
    normalized: bool = True  # Whether the chosen experts' scores are divided by their sum.
    selection_bias: Floats | float = 0.0  # Added to the sigmoids, or else to the logits, only for the choice.
    scales: Floats | float = 1.0  # An expert's weight is its score times this. Each may have its own.


class ExpertWeights(NamedTuple):
    """A layer's experts. Each is down(activation(gate(x)) * up(x)) or, without `gates`, down(activation(up(x)))."""

    gates: Sequence[Weight]
    ups: Sequence[Weight]
    downs: Sequence[Weight]
    activation: Activation
    routing: Routing


class Limits(NamedTuple):
    """The sizes of passes and trees that suit a back end. The defaults are a CPU's."""

    prefill_rows: int = 192  # The most rows of prompts in one pass: enough that arithmetic, not memory, limits it.
    tree_nodes: int = 63  # Upper limits, where the controller sizes the trees.
    tree_depth: int = 32
    # If given, passes are captured as graphs, each padded to the next of these numbers of rows. Graphs need fixed
    # addresses, so the cache is then allocated at once.
    buckets: tuple[int, ...] = ()


class PendingTokens(Protocol):
    """The tokens that a GPU has ranked in this step, and that the host has not read yet.

    A negative placeholder stands for each. `Ops.embed` takes those, so the host can queue the passes that depend on
    them without waiting.
    """

    def __len__(self) -> int: ...

    def begin(self) -> None:
        """Begins a step, and ends the life of earlier placeholders."""

    def rank(self, row: Row, rule: LogitParams, key: int) -> Sequence[int]:
        """Placeholders for the `PENDING_RANKS` tokens of `Ops.rank`."""

    def send(self) -> None:
        """Queues their copy to the host, ahead of whatever is queued next."""

    def wait(self) -> float:
        """Waits for that copy. Returns the seconds from `begin` until the device had made it."""

    def resolve(self, tokens: Sequence[int]) -> list[int]:
        """These tokens without placeholders, after a wait if need be. Where no token was possible, it gives -1."""


class Ops(Protocol):
    backend: str
    name: str  # For people: the back end, and its kernels or device.
    formats: tuple[str, ...]  # The formats that weights can be quantized to.
    kv_caches: tuple[str, ...]  # The types that a KV cache can be quantized to.
    remote: bool  # True on a GPU: reading a result waits for the device, so it pays to ask for many at once.
    survives_fork: bool  # Whether it still works in the child of an os.fork.
    limits: Limits

    @property
    def pending(self) -> PendingTokens | None:
        """None if every ranking has to go through the host."""

    def free_bytes(self) -> int: ...

    def tune(self, weights: int) -> None:
        """Gets ready to load a model with this many weights. Only speed depends on it."""

    def weight_bytes(self, tensor: StoredTensor, format: str | None) -> int:
        """The memory that `weight` would take."""

    def weight(self, tensor: StoredTensor, format: str | None, bias: StoredTensor | None = None) -> Weight:
        """Loads an [outputs, inputs] matrix. With no format, its values stay as they are."""

    def norm(self, weight: Floats, epsilon: float, centered: bool = False, bias: Floats | None = None) -> Norm:
        """An RMS norm or, if `centered`, a layer norm."""

    def normalize(self, x: Matrix, norm: Norm) -> Matrix: ...

    def add_normed(self, x: Matrix, update: Matrix, norm: Norm, scale: float = 1.0) -> Matrix:
        """(x + norm(update)) * scale"""

    def gate(self, values: Matrix, gates: Matrix, activation: Activation = "") -> Matrix:
        """values * activation(gates). With fewer gates than values, each serves a run of them, such as a head."""

    def from_numpy(self, values: NDArray[np.float32]) -> Matrix: ...

    def to_numpy(self, x: Matrix) -> NDArray[np.float32]: ...

    def embed(self, weight: Weight, tokens: Sequence[int]) -> Matrix: ...

    def add_positions(self, x: Matrix, scale: float, table: Weight | None, layout: Layout, offset: int) -> Matrix:
        """x * scale + table[position + offset], for learned positions. Positions past the table use its last row."""

    def subset(self, weight: Weight, ids: Ids) -> Weight:
        """A weight with only these outputs."""

    def scatter_logits(self, rows: int, vocabulary: int, pieces: Sequence[tuple[int, Ids, Matrix]]) -> Matrix:
        """Whole rows of logits from pieces of (first row, token ids, their logits). Other tokens get -inf.

        Each piece's ids rise. The result serves only for ranking, for `probabilities` and for `to_numpy`.
        """

    def take(self, x: Matrix, rows: Sequence[int]) -> Matrix: ...

    def columns(self, x: Matrix, first: int, count: int) -> Matrix: ...

    def concat(self, parts: Sequence[Matrix], axis: int) -> Matrix: ...

    def linear(
        self,
        x: Matrix,
        weight: Weight,
        norm: Norm | None = None,
        residual: Matrix | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> Matrix:
        """residual + scale * activation(weight(norm(x))). The activation "softcap" is tanh(value / scale)."""

    def linears(
        self,
        x: Matrix,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        activation: Activation = "",
        scale: float = 1.0,
    ) -> list[Matrix]:
        """`linear` for each weight, on the same norm(x)."""

    def gated(
        self, x: Matrix, gate: Weight, up: Weight, norm: Norm | None = None, activation: Activation = "silu"
    ) -> Matrix:
        """activation(gate(norm(x))) * up(norm(x))"""

    def experts(self, weights: ExpertWeights) -> Experts: ...

    def mix_experts(self, x: Matrix, logits: Matrix, experts: Experts, residual: Matrix | None = None) -> Matrix:
        """residual + the weighted sum of the experts that each row's router `logits` choose."""

    def kv_store(self, shapes: Sequence[KvShape], type: CacheType) -> KvStore:
        """A store without pages, for layers of these shapes."""

    def grow(self, store: KvStore, pages: int) -> None:
        """Makes sure that the pages below `pages` exist."""

    def copy_slots(self, store: KvStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies slots in every layer. Slot i of page p is p * PAGE_TOKENS + i. No target may be a later source."""

    def layout(self, spans: Sequence[Span]) -> Layout:
        """Lays out a pass whose rows are those of each span in turn."""

    def rotation(self, layout: Layout, angles: RopeAngles) -> Rotation:
        """RoPE at each row's position."""

    def write_kv(
        self,
        keys: Matrix,
        values: Matrix,
        store: KvStore,
        layer: int,
        layout: Layout,
        rotation: Rotation | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        """Norms and rotates the keys, and writes them and the values to the rows' slots.

        Both are [rows, heads * head_size].
        """

    def attend(
        self,
        queries: Matrix,
        store: KvStore,
        layer: int,
        layout: Layout,
        options: AttentionOptions,
        rotation: Rotation | None = None,
        new_kv: tuple[Matrix, Matrix] | None = None,
    ) -> Matrix:
        """Paged tree attention: each row attends to the committed text, its ancestors and itself.

        `queries` and the result are [rows, query heads * head_size].
        `new_kv` are the rows' keys and values, which are first normed, rotated and written to the store. That saves
        self-attention a call to `write_kv`, and the threads a wait for each other.
        """

    def mixer(self, weights: MixerWeights) -> Mixer: ...

    def recurrent(self, mixers: Sequence[Mixer]) -> Recurrent:
        """Zeroed states for a new sequence, one for each mixer."""

    def scan(
        self,
        gates: Matrix,
        inputs: Matrix,
        steps: Matrix,
        mixer: Mixer,
        states: Sequence[Recurrent],
        layout: Layout,
        layer: int,
        strengths: Matrix | None = None,
    ) -> Matrix:
        """A mixer's convolution, recurrence, gate and norm along each row's ancestors. No state advances.

        `steps` (dt) and DeltaNet's `strengths` (beta, before its sigmoid) are [rows, heads].
        """

    def convolve(self, inputs: Matrix, mixer: Mixer, states: Sequence[Recurrent], layout: Layout, layer: int) -> Matrix:
        """`scan` for a mixer that is only a convolution."""

    def replay(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> None:
        """Advances the state along one path of its tentative nodes, and then drops all of them."""

    def snapshot(self, mixers: Sequence[Mixer], state: Recurrent, path: Sequence[int]) -> Recurrent:
        """What `replay` would leave, as a new state."""

    def record(self, function: Callable[..., Sequence[Matrix]], inputs: int) -> Callable[..., Sequence[Matrix]]:
        """A quicker way to call function(ops, *inputs) many times, as a CUDA graph is.

        `function` may run only once, on placeholders. So it must hand its inputs to ops without looking into them, and
        use only the ops of blocks: those from matrices to matrices, but for `concat`, and `write_kv`.
        """

    def rank(
        self, row: Row, rule: LogitParams, key: int, count: int, score_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        """The top `count` allowed tokens by logit + temperature * gumbel(key, token). The first is thus a sample.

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
