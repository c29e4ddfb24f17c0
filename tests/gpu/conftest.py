import functools
from unittest import mock

import numpy as np
import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def quick_and_quiet_interpreter(monkeypatch):
    """It patches Triton's language anew for each call inside a kernel, though once for each launch is enough."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_patching_once(*arguments, **options):
        with mock.patch.object(interpreter, "_patch_lang", functools.cache(patch)):
            return launch(*arguments, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_patching_once)
    with np.errstate(all="ignore"):  # Lanes that a mask leaves out compute with anything.
        yield


@pytest.fixture(autouse=True)
def same_sums_for_each_row_of_a_tile(monkeypatch):
    """As in a GPU's matrix instruction. The interpreter would call BLAS, which promises that on no processor."""

    def dot(builder, left, right, sums, *_):
        operands = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (left, right))
        return interpreter.TensorHandle(np.einsum("ik,kj->ij", *operands) + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
