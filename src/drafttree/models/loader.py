"""Hands a checkpoint's tensors to a back end, checking each against the config."""

from drafttree.backends.ops import Norm, Ops, Weight
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import BLOCKS, FLOAT_TYPES, StoredTensor

# Errors in these reach the logits unaveraged, and they are a small part of a model.
SENSITIVE = ("model.embed_tokens.weight", "lm_head.weight")


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, format: str | None) -> None:
        self._name = checkpoint.name
        self._ops = ops
        self._format = format
        self.unused = {name: tensor for name, tensor in checkpoint.tensors.items() if "rotary_emb" not in name}
        self.loaded_bytes = 0
        for name, tensor in self.unused.items():
            if tensor.dtype not in BLOCKS:
                raise DrafttreeError(
                    f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint in {', '.join(FLOAT_TYPES)}."
                )
        needed = sum(ops.weight_bytes(tensor, self._format_of(name)) for name, tensor in self.unused.items())
        if needed > (free := ops.free_bytes()):
            raise DrafttreeError(
                f"{self._name} needs {needed / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB of memory is free; "
                "use a smaller model or quantized weights, or free some memory."
            )

    def _format_of(self, name: str) -> str | None:
        return "int8" if self._format and name in SENSITIVE else self._format

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.unused.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = f"its shape is {list(tensor.shape)}" if tensor else "there is none"
            raise DrafttreeError(
                f"The config of {self._name} calls for a tensor {name} of shape {list(shape)}, but {found}; "
                "use the config and weights of one checkpoint."
            )
        return tensor

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Weight:
        matrix, format = self._take(f"{name}.weight", outputs, inputs), self._format_of(f"{name}.weight")
        self.loaded_bytes += self._ops.weight_bytes(matrix, format)
        return self._ops.weight(matrix, format, self._take(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        return self._ops.rms_norm(self._take(f"{name}.weight", size), epsilon)

    def finish(self) -> None:
        if self.unused:
            raise DrafttreeError(
                f"{self._name} has the tensor {min(self.unused)}, which its architecture does not use; "
                "use a checkpoint without this feature."
            )
