"""Compiles each kernel for GPUs that need not be there, with the arguments of a pass in an 8B model's shapes."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from drafttree.backends import triton as package
from drafttree.backends.ops import LogitParams, Row, Span
from drafttree.backends.torch.ops import Norm
from drafttree.backends.triton import attention, heads, rows, sampling
from drafttree.backends.triton.chip import Chip
from drafttree.backends.triton.layout import TritonLayout
from drafttree.backends.triton.matmul import Linear, matmul

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")


def launch_every_kernel(chip):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def weight(outputs, dtype=torch.bfloat16):
        scales = empty(outputs, dtype=torch.float32) if dtype == torch.int8 else None
        return Linear(empty(outputs, 4096, dtype=dtype), None, scales, torch.bfloat16)

    x, residual = empty(2, 4096), empty(2, 4096, dtype=torch.float32)
    rows.embed(chip, weight(16), torch.zeros(2, dtype=torch.int32), torch.zeros(8, dtype=torch.int32))
    rows.normalize(chip, residual, Norm(residual[0], 1e-5, False, None), x.dtype)
    queries, keys, values = matmul(chip, x, [weight(4096), weight(1024), weight(1024)], x.dtype)
    matmul(chip, x, [weight(14336)], x.dtype, "silu", up=weight(14336))
    matmul(chip, x, [weight(4096, torch.int8)], torch.float32, residual=residual)

    layout, cached = TritonLayout([Span([0], 0, [-1, 0], 2)], x.device), empty(2, 32, 8, 128, dtype=torch.float16)
    prepared = heads.Heads(queries, cached.new_empty(queries.shape), Norm(residual[0], 1e-5, False, None))
    kv = heads.Heads(keys, cached[0], None), heads.Heads(values, cached[1], None)
    heads.prepare_heads(chip, layout, 128, heads.Rope(residual[0, :64], 1.0, 0.0, 1), prepared, kv)
    attention.attend(chip, prepared.target, cached, layout, x.dtype, 0.1, 0, None, None)
    sampling.rank(chip, [(Row(torch.zeros(1, 128256), 0), LogitParams(128256, top_p=0.9), 0)], 8)


def all_kernels():
    """The functions that are launched, rather than called by others."""
    modules = [
        importlib.import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]
    functions = {each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)}
    return {each.__name__ for each in functions if "OVERLAPS" in each.arg_names[1:]}


@pytest.mark.parametrize(
    ("architecture", "chip"),
    [(90, Chip(132, 232_448, True)), pytest.param(86, Chip(82, 101_376, False), marks=pytest.mark.slow)],
    ids=["H100", "RTX 3090"],
)
def test_every_kernel_compiles(architecture, chip, monkeypatch):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
    )
    compiled, run = [], triton.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    launch_every_kernel(chip)
    assert {kernel.name for kernel in compiled} == all_kernels()
    for kernel in compiled:
        assert f".target sm_{architecture}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= chip.shared_bytes, kernel.name
        assert "sin.approx" not in kernel.asm["ptx"]  # It would be far off for RoPE's large angles.
