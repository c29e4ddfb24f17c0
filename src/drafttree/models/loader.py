"""Hands a checkpoint's tensors to a back end, checking each against the config."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Floats, Norm, Ops, Weight
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import BLOCKS, FLOAT_TYPES, StoredTensor
from drafttree.models.blocks import Block, Layer

# Errors in these reach the logits unaveraged, and they are a small part of a model.
SENSITIVE = re.compile(r"embed|lm_head|shared\.weight|wte|wpe")


class SizedWeight(NamedTuple):
    weight: Weight
    bytes: int
    weights: int


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, format: str | None, prefix: str, ignored: str) -> None:
        """Names lose their `prefix`, if they have it. Tensors that match the pattern `ignored` hold no weights."""
        self._name, self._format = checkpoint.name, format
        self.ops = ops
        self._is_gguf = checkpoint.is_gguf
        tensors = checkpoint.tensors.items()
        self.unused = {name.removeprefix(prefix): tensor for name, tensor in tensors if not re.search(ignored, name)}
        self._bytes = self._weights = 0
        self.half = format is not None  # Whether the weights have less than fp32's precision.
        for name, tensor in self.unused.items():
            if tensor.dtype not in BLOCKS:
                raise DrafttreeError(
                    f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint in {', '.join(FLOAT_TYPES)}."
                )
        check_fits(self._name, sum(ops.weight_bytes(t, self._format_of(name)) for name, t in self.unused.items()), ops)

    def _format_of(self, name: str) -> str | None:
        return "int8" if self._format and SENSITIVE.search(name) else self._format

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.unused.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = f"its shape is {list(tensor.shape)}" if tensor else "there is none"
            raise DrafttreeError(
                f"The config of {self._name} calls for a tensor {name} of shape {list(shape)}, but {found}; "
                "use the config and weights of one checkpoint."
            )
        return tensor

    def _weight(self, name: str, matrix: StoredTensor, bias: StoredTensor | None) -> Weight:
        format = self._format_of(f"{name}.weight")
        self._bytes += self.ops.weight_bytes(matrix, format)
        self._weights += matrix.count
        return self.ops.weight(matrix, format, bias)

    def floats(self, name: str, *shape: int) -> Floats:
        return self._take(name, *shape).floats()

    def linears(
        self, name: str, outputs: Sequence[int], inputs: int, bias: bool = False, transposed: bool = False
    ) -> list[Weight]:
        """A matrix that holds several, one below the other.

        `bias` is what the config says. A GGUF file says nothing: each matrix has a bias if the file holds one.
        """
        if self._is_gguf:
            bias = f"{name}.bias" in self.unused
        shape = (inputs, sum(outputs)) if transposed else (sum(outputs), inputs)
        matrix, biases = (
            self._take(f"{name}.weight", *shape),
            self._take(f"{name}.bias", sum(outputs)) if bias else None,
        )
        matrix = matrix.transposed() if transposed else matrix
        parts = zip(accumulate(outputs, initial=0), outputs, strict=False)
        return [self._weight(name, matrix.rows(*part), biases and biases.rows(*part)) for part in parts]

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False) -> Weight:
        return self.linears(name, [outputs], inputs, bias, transposed)[0]

    def rms_norm(self, name: str, size: int, epsilon: float, scale: float = 1.0) -> Norm:
        return self.ops.norm(self.floats(f"{name}.weight", size) * np.float32(scale), epsilon)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return self.ops.norm(self.floats(f"{name}.weight", size), epsilon, True, self.floats(f"{name}.bias", size))

    def embeddings(
        self, names: Sequence[str], size: int, hidden_size: int, tied: bool, bias: str = ""
    ) -> tuple[Weight, SizedWeight]:
        """The embedding, stored under one or more of `names`, and the output head, which may be the same weight."""
        stored = [name for name in (*names, *["lm_head"] * tied) if f"{name}.weight" in self.unused]
        name, *copies = stored or names[:1]
        tensor = self._take(f"{name}.weight", size, hidden_size)
        self.half |= tensor.dtype != "f32"
        biases = self._take(bias, 1, size) if bias in self.unused else None
        biases = StoredTensor(biases.path, biases.offset, biases.size_bytes, biases.dtype, (size,)) if biases else None
        if self._is_gguf and "lm_head.bias" in self.unused:
            biases = self._take("lm_head.bias", size)
        for copy in copies:
            if np.array_equal(self.unused[f"{copy}.weight"].raw(), tensor.raw()):
                del self.unused[f"{copy}.weight"]
        output = (
            tensor if tied and "lm_head.weight" not in self.unused else self._take("lm_head.weight", size, hidden_size)
        )
        weight = self._weight("lm_head", output, biases)
        embedding = weight if output is tensor else self._weight(name, tensor, None)
        return embedding, SizedWeight(weight, self.ops.weight_bytes(output, self._format_of("lm_head")), output.count)

    def layers(self, count: int, build: Callable[[int], Sequence[Block]]) -> list[Layer]:
        layers = []
        for index in range(count):
            size, weights = self._bytes, self._weights
            layers.append(Layer(build(index), self._bytes - size, self._weights - weights))
        return layers

    def finish(self) -> None:
        if self.unused:
            raise DrafttreeError(
                f"{self._name} has the tensor {min(self.unused)}, which its architecture does not use; "
                "use a checkpoint without this feature."
            )


def check_fits(name: str, needed: int, ops: Ops) -> None:
    if needed > (free := ops.free_bytes()):
        raise DrafttreeError(
            f"{name} needs {needed / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB of memory is free; "
            "use a smaller model or quantized weights, or free some memory."
        )
