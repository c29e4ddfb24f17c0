"""Hands a checkpoint's tensors to a back end, checking each against the config."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Activation, CacheType, Experts, ExpertWeights, Floats, Norm, Ops, Routing, Weight
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import BLOCKS, FLOAT_TYPES, StoredTensor, join_mxfp4
from drafttree.models.blocks import Block, Layer, SizedExperts
from drafttree.models.mapped import MappedTable

# Embeddings and the output head keep 8 bits even under int4: their errors reach the logits without averaging out.
SENSITIVE = re.compile(r"embed|lm_head|shared\.weight|wte|wpe")
# Routers and a shared expert's gate are never quantized: a small error in their logits would choose another expert.
ROUTER = re.compile(r"\.(gate|router|router\.proj|router\.layer|shared_expert_gate)\.weight$")
MAPPED = "embed_tokens_per_layer"  # The tensors that stay in their files.
# A multimodal checkpoint names its text part's tensors in one of these ways.
WRAPPED_MODEL = re.compile(r"^(model\.language_model|language_model\.model)\.")
WRAPPED_HEAD = "language_model."
# The endings of a matrix's scale, in GGUF and in FP8 checkpoints. Those of its input serve only GPUs' FP8 or FP4 math.
WEIGHT_SCALES = ("scale", "weight_scale_inv")
INPUT_SCALES = ("input_scale", "activation_scale")

# For a progress bar. It gets a checkpoint's name, how many of its weights are loaded, and how many it has.
WATCHER: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("watcher", default=None)


class SizedWeight(NamedTuple):
    weight: Weight
    bytes: int  # The memory that it takes.
    weights: int  # Its number of parameters.


class StoredLinear(NamedTuple):
    matrix: StoredTensor
    bias: StoredTensor | None = None


def format_of(name: str, format: str | None) -> str | None:
    """The format that a tensor is quantized to, if the model's is `format`."""
    if ROUTER.search(name):
        return None
    return "int8" if format and SENSITIVE.search(name) else format


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        format: str | None,
        prefix: str,
        ignored: str,
        kv_cache: CacheType | None,
        max_context: int | None = None,
    ) -> None:
        """Names lose their `prefix`, if they have it. Tensors that match the pattern `ignored` hold no weights."""
        self._name = checkpoint.name
        self._format = format
        self.ops = ops
        self.is_gguf = checkpoint.is_gguf
        self.max_context = max_context or 2**30  # The user's limit.
        self.unused = {
            WRAPPED_MODEL.sub("model.", name).removeprefix(WRAPPED_HEAD).removeprefix(prefix): tensor
            for name, tensor in join_mxfp4(checkpoint.tensors).items()
            if not re.search(ignored, name)
        }
        self.loaded_bytes = self._weights = 0  # Of the matrices so far. Experts count only as many as a row takes.
        self._experts: list[SizedExperts] = []
        self._kv_cache = kv_cache
        self._is_narrow = format is not None  # Whether the weights are narrower than fp32.
        for name, tensor in self.unused.items():
            if tensor.dtype not in BLOCKS:
                raise DrafttreeError(
                    f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint in {', '.join(FLOAT_TYPES)}."
                )
        self._all_weights = sum(tensor.count for tensor in self.unused.values())
        self._read_weights = 0
        ops.tune(self._all_weights)

    def _report(self, weights: int) -> None:
        """Tells any watcher that this many more have been read."""
        self._read_weights += weights
        if watcher := WATCHER.get():
            watcher(self._name, self._read_weights, self._all_weights)

    @property
    def cache_type(self) -> CacheType:
        """The type that was asked for, or else the one that suits the weights."""
        return self._kv_cache or ("f16" if self._is_narrow else "f32")

    def take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.unused.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = f"its shape is {list(tensor.shape)}" if tensor else "there is none"
            raise DrafttreeError(
                f"The config of {self._name} calls for a tensor {name} of shape {list(shape)}, but {found}; "
                "use the config and weights of one checkpoint."
            )
        return tensor

    def _scaled(self, name: str, matrix: StoredTensor) -> StoredTensor:
        """A module's matrix, with the scale that the checkpoint may hold for the whole of it."""
        for ending in INPUT_SCALES:
            self.unused.pop(f"{name}.{ending}", None)
        for ending in WEIGHT_SCALES:
            if (scale := self.unused.get(f"{name}.{ending}")) and scale.count == 1:
                matrix = replace(matrix, factor=matrix.factor * self.unused.pop(f"{name}.{ending}").floats().item())
        return matrix

    def stack_scales(self, name: str, count: int) -> list[float]:
        """The scale of each matrix in a module's stack of `count`. It is 1 where the checkpoint holds none."""
        self.unused.pop(f"{name}.input_scale", None)
        return self.floats(f"{name}.scale", count).tolist() if f"{name}.scale" in self.unused else [1.0] * count

    def _weight(self, name: str, matrix: StoredTensor, bias: StoredTensor | None) -> Weight:
        format = format_of(f"{name}.weight", self._format)
        self.loaded_bytes += self.ops.weight_bytes(matrix, format)
        self._weights += matrix.count
        self._report(matrix.count)
        return self.ops.weight(matrix, format, bias)

    def floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats()

    def module(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool = False) -> StoredLinear:
        """A linear module's matrix and bias.

        `bias` is what the config says. A GGUF file says nothing: each matrix has a bias if the file holds one.
        """
        if self.is_gguf:
            bias = f"{name}.bias" in self.unused
        matrix = self.take(f"{name}.weight", *((inputs, outputs) if transposed else (outputs, inputs)))
        biases = self.take(f"{name}.bias", outputs) if bias else None
        return StoredLinear(self._scaled(name, matrix.transposed() if transposed else matrix), biases)

    def linears(
        self,
        name: str,
        outputs: Sequence[int],
        inputs: int,
        bias: bool = False,
        transposed: bool = False,
        factor: float = 1.0,
    ) -> list[Weight]:
        """Splits a fused matrix, such as QKV, into weights with these numbers of `outputs`, each times `factor`."""
        matrix, biases = self.module(name, sum(outputs), inputs, bias, transposed)
        matrix = replace(matrix, factor=matrix.factor * factor)
        parts = zip(accumulate(outputs, initial=0), outputs, strict=False)
        return [self._weight(name, matrix.rows(*part), biases and biases.rows(*part)) for part in parts]

    def linear_by_layer(
        self, name: str, layers: int, outputs: int, inputs: int, factor: float
    ) -> Callable[[int], Weight]:
        """A matrix with `outputs` rows for each layer, times `factor`. The result loads one layer's rows."""
        matrix, _ = self.module(name, layers * outputs, inputs, bias=False)
        scaled = replace(matrix, factor=matrix.factor * factor)
        return lambda layer: self._weight(name, scaled.rows(layer * outputs, outputs), None)

    def halves_of_heads(self, name: str, heads: int, size: int, inputs: int, bias: bool) -> list[Weight]:
        """Splits a matrix that has `size` rows of one weight and then `size` of another, for each head in turn."""
        matrix, biases = self.module(name, 2 * heads * size, inputs, bias)
        runs = [(2 * size, start, size) for start in (0, size)]
        return [self._weight(name, matrix.rows_of_each(*run), biases and biases.rows_of_each(*run)) for run in runs]

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False) -> Weight:
        return self.linears(name, [outputs], inputs, bias, transposed)[0]

    def experts(self, stored: Sequence[Sequence[StoredLinear]], activation: Activation, routing: Routing) -> Experts:
        """Loads a layer's experts. Each is its gate, if it has one, and its up and down projections."""
        loaded = [[self.ops.weight(matrix, self._format, bias) for matrix, bias in expert] for expert in stored]
        self._report(sum(matrix.count for expert in stored for matrix, _ in expert))
        *gates, ups, downs = zip(*loaded, strict=True)
        experts = self.ops.experts(ExpertWeights(gates[0] if gates else (), ups, downs, activation, routing))
        expert_bytes = sum(self.ops.weight_bytes(matrix, self._format) for matrix, _ in stored[0])
        self.loaded_bytes += routing.active * expert_bytes
        self._weights += routing.active * sum(matrix.count for matrix, _ in stored[0])
        self._experts.append(SizedExperts(experts, len(stored), routing.active, expert_bytes))
        return experts

    def mapped(self, name: str, rows: int, columns: int, factor: float) -> MappedTable:
        return MappedTable(replace(self.take(f"{name}.weight", rows, columns), factor=factor))

    def convolution(self, name: str, channels: int, taps: int, bias: bool) -> Floats:
        """A depthwise convolution, as `MixerWeights` has it."""
        shape = (channels, taps) if self.is_gguf else (channels, 1, taps)
        weights = self.floats(f"{name}.weight", *shape).reshape(channels, taps).T
        biases = self.floats(f"{name}.bias", channels) if bias else np.zeros(channels, np.float32)
        return np.ascontiguousarray(np.vstack([weights, biases]))

    def skip(self, *modules: str) -> None:
        """Drops the tensors of modules that some checkpoints hold, and that the model never uses."""
        starts = tuple(f"{module}." for module in modules)
        self.unused = {name: tensor for name, tensor in self.unused.items() if not name.startswith(starts)}

    def rms_norm(self, name: str, size: int, epsilon: float, scale: float = 1.0, plus_one: bool = False) -> Norm:
        """With `plus_one`, the checkpoint holds each weight less one. GGUF's converter has added that back."""
        weight = self.floats(f"{name}.weight", size)
        if plus_one and not self.is_gguf:
            weight += 1
        return self.ops.norm(weight * np.float32(scale), epsilon)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return self.ops.norm(self.floats(f"{name}.weight", size), epsilon, True, self.floats(f"{name}.bias", size))

    def embeddings(
        self, names: Sequence[str], size: int, hidden_size: int, tied: bool, bias: str = ""
    ) -> tuple[Weight, SizedWeight]:
        """The token embedding and the output head's weight, both [size, hidden_size]. If `tied`, they may be one.

        A checkpoint may store the embedding under several of `names`; identical copies are dropped.
        `bias` names a tensor of [1, size] to add to the logits, if the checkpoint has it.
        """
        candidates = [*names, "lm_head"] if tied else names
        stored = [name for name in candidates if f"{name}.weight" in self.unused]
        name, *copies = stored or names[:1]
        tensor = self.take(f"{name}.weight", size, hidden_size)
        if tensor.dtype != "f32":
            self._is_narrow = True
        biases = self.take(bias, 1, size) if bias in self.unused else None
        biases = StoredTensor(biases.path, biases.offset, biases.size_bytes, biases.dtype, (size,)) if biases else None
        if self.is_gguf and "lm_head.bias" in self.unused:
            biases = self.take("lm_head.bias", size)
        for copy in copies:
            if np.array_equal(self.unused[f"{copy}.weight"].raw(), tensor.raw()):
                del self.unused[f"{copy}.weight"]
        output = (
            tensor if tied and "lm_head.weight" not in self.unused else self.take("lm_head.weight", size, hidden_size)
        )
        weight = self._weight("lm_head", self._scaled(name if output is tensor else "lm_head", output), biases)
        embedding = weight if output is tensor else self._weight(name, self._scaled(name, tensor), None)
        return embedding, SizedWeight(
            weight, self.ops.weight_bytes(output, format_of("lm_head", self._format)), output.count
        )

    def layers(self, count: int, build: Callable[[int], Sequence[Block]]) -> list[Layer]:
        """Builds each layer's blocks, and records the size of the matrices that this loads."""
        layers = []
        for index in range(count):
            bytes_before = self.loaded_bytes
            weights_before = self._weights
            self._experts = []
            blocks = build(index)
            layers.append(
                Layer(blocks, self.loaded_bytes - bytes_before, self._weights - weights_before, self._experts)
            )
        return layers

    def finish(self) -> None:
        """Refuses leftover tensors, which would mean a feature that the family ignores."""
        self._report(self._all_weights)
        if self.unused:
            raise DrafttreeError(
                f"{self._name} has the tensor {min(self.unused)}, which its architecture does not use; "
                "use a checkpoint without this feature."
            )
