"""Runs a 16-bit model with fp32 arithmetic, without holding its weights in fp32."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

NARROW = (torch.bfloat16, torch.float16)
PIECE_WEIGHTS = 1 << 22  # How much of a matrix is widened at a time.


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in NARROW else value
    return type(value)(map(_widen, value)) if type(value) in (list, tuple) else value


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pieces = torch.split(weight, max(1, PIECE_WEIGHTS // weight.shape[-1]))
    output = torch.cat([functional.linear(input.float(), piece.float()) for piece in pieces], -1)
    return output if bias is None else output + bias


class Widened(TorchFunctionMode):
    """Within this context, each op gets fp32 in place of every 16-bit tensor and type."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return _linear(*args, **kwargs)
        if func is functional.embedding or func.__name__ in ("__get__", "__getitem__"):  # These read little of a table.
            return _widen(func(*args, **kwargs))
        return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
