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
