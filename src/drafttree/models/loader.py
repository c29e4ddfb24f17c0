"""Hands a checkpoint's tensors to a back end, checking each against the config."""

from drafttree.backends.ops import Norm, Ops, Weight
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.tensors import FLOAT_TYPES, StoredTensor


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, format: str | None) -> None:
        self._name = checkpoint.name
        self._ops = ops
        self._format = format
        self.unused = {name: tensor for name, tensor in checkpoint.tensors.items() if "rotary_emb" not in name}
        self.loaded_bytes = 0
        for name, tensor in self.unused.items():
            if tensor.dtype not in FLOAT_TYPES:
                raise DrafttreeError(
                    f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint in {', '.join(FLOAT_TYPES)}."
                )
        needed, free = sum(ops.weight_bytes(tensor, format) for tensor in self.unused.values()), ops.free_bytes()
        if needed > free:
            raise DrafttreeError(
                f"{self._name} needs {needed / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB of memory is free; "
                "use a smaller model or quantized weights, or free some memory."
            )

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
        matrix = self._take(f"{name}.weight", outputs, inputs)
        self.loaded_bytes += self._ops.weight_bytes(matrix, self._format)
        return self._ops.weight(matrix, self._format, self._take(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        return self._ops.rms_norm(self._take(f"{name}.weight", size), epsilon)

    def finish(self) -> None:
        if self.unused:
            raise DrafttreeError(
                f"{self._name} has the tensor {min(self.unused)}, which its architecture does not use; "
                "use a checkpoint without this feature."
            )
