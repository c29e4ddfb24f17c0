"""Which kernels a build compiles."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from drafttree.backends import _native


def test_the_tests_have_every_set_that_this_processor_runs():
    assert _native.supported_kernels() == _native.runnable_kernels(), "Install with `pip install -e .`, or `make test`."


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cmake"), reason="Needs cmake on x86-64.")
@pytest.mark.parametrize(
    ("asked", "compiled"), [("avx2", "avx2, portable"), ("avx512_bf16", "avx512_bf16, avx512_vnni, portable")]
)
def test_a_set_is_compiled_with_those_that_it_needs(tmp_path, asked, compiled):
    source = Path(__file__).parents[1]
    command = ["cmake", "-S", source, "-B", tmp_path, "-DDRAFTTREE_PYTHON=OFF", f"-DDRAFTTREE_SETS={asked}"]
    assert f"Kernels: {compiled}\n" in subprocess.check_output(command, text=True)
