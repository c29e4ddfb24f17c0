"""`Ops`, three times: native kernels for the CPU, Triton kernels for NVIDIA's GPUs, and torch for any device."""

import importlib.util
import os
import warnings

from drafttree.backends.ops import Ops
from drafttree.errors import DrafttreeError, require_extra
from drafttree.params import check_choice, check_integer


def choose_backend(backend: str, device: str, quantized: bool = False) -> str:
    """Resolves "auto". It leaves a `quantized` model on the CPU, since a GPU would expand its weights to floats."""
    check_choice("backend", backend, ("auto", "native", "torch", "triton"))
    if backend != "auto":
        return backend
    if device == "cpu" or (device == "auto" and (quantized or not _has_cuda())):
        return "native"
    return "triton" if _runs_triton(device) else "torch"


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


def _runs_triton(device: str) -> bool:
    """Whether the device suits our Triton kernels. If it does and they fail there, that is worth a warning."""
    if not (_has_cuda() and device.startswith(("auto", "cuda")) and importlib.util.find_spec("triton")):
        return False
    from drafttree.backends.torch.ops import TorchOps

    if not TorchOps(device).suits_triton:
        return False
    try:
        open_backend("triton", device, None)
    except (DrafttreeError, ImportError) as error:  # An older Triton lacks some of what the kernels import.
        warnings.warn(f"Going on with the slower torch back end. {error}", stacklevel=2)
        return False
    return True


def _has_cuda() -> bool:
    """Imports torch only where there is a driver for it to find."""
    if not os.path.exists("/dev/nvidiactl") or importlib.util.find_spec("torch") is None:
        return False
    from drafttree.backends.torch.ops import best_device

    return best_device() == "cuda"
