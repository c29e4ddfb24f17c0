"""The GPU that the kernels are fitted to, and how they are launched on it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

PROGRAM_VALUES = 4096  # How many values a program of a row-wise kernel takes, unless one row has more.


class Chip(NamedTuple):
    processors: int
    shared_bytes: int  # The shared memory that one program may have.
    overlaps: bool  # Whether a kernel can be launched while the one before it still runs, as from Hopper on.

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """The compiler may not fuse multiplies and adds: it could choose differently for the rows of a tile."""
        if all(grid):
            with torch.cuda.device_of(arguments[0]):
                overlaps = self.overlaps
                kernel[grid](*arguments, OVERLAPS=overlaps, launch_pdl=overlaps, enable_fp_fusion=False, **options)


INTERPRETER = Chip(processors=4, shared_bytes=100_000, overlaps=False)


def suits_kernels(device: torch.device) -> bool:
    """Whether the device is an NVIDIA GPU from Ampere on or, under Triton's interpreter, the CPU."""
    if triton.knobs.runtime.interpret:
        return device.type == "cpu"
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the shared memory.
    return Chip(found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9)


def padded(size: int) -> int:
    """The size of a block that holds this many values. A matrix instruction takes at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Every kernel begins with this. It waits for the kernel before, and lets the one after be launched."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
