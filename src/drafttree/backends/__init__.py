"""`Ops`, three times: native kernels for the CPU, Triton kernels for NVIDIA's GPUs, and torch for any device."""

import importlib.util
import os

from drafttree.backends.ops import Ops
from drafttree.errors import DrafttreeError, require_extra
from drafttree.params import check_choice, check_integer


def choose_backend(backend: str, device: str, quantized: bool = False) -> str:
    """Resolves "auto". It leaves a `quantized` model on the CPU, since a GPU would expand its weights to floats.

    The Triton kernels are opt-in until they have passed `make check-gpu` on a GPU.
    """
    check_choice("backend", backend, ("auto", "native", "torch", "triton"))
    if backend != "auto":
        return backend
    if device == "auto":
        return "torch" if not quantized and _has_cuda() else "native"
    return "native" if device == "cpu" else "torch"


def open_backend(backend: str, device: str, threads: int | None) -> Ops:
    if threads is not None:
        threads = check_integer("threads", threads, 1, 1024)
    chosen = choose_backend(backend, device)
    if chosen == "native":
        if device not in ("auto", "cpu"):
            raise DrafttreeError(f"The native back end runs on the CPU, not on {device!r}; use backend='torch'.")
        from drafttree.backends.native import NativeOps

        return NativeOps(threads)
    require_extra(f"The {chosen} back end", chosen)
    if chosen == "triton":
        from drafttree.backends.triton.ops import TritonOps

        return TritonOps(device, threads).as_ops()
    from drafttree.backends.torch.ops import TorchOps

    return TorchOps(device, threads).as_ops()


def _has_cuda() -> bool:
    """Imports torch only where there is a driver for it to find."""
    if not os.path.exists("/dev/nvidiactl") or importlib.util.find_spec("torch") is None:
        return False
    from drafttree.backends.torch.ops import best_device

    return best_device() == "cuda"
