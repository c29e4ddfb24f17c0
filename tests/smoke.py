"""Checks an installed wheel with nothing but its own dependencies: `python tests/smoke.py`."""

import subprocess
import sys
from importlib import resources

from drafttree import LLM
from drafttree.backends import _native

assert LLM and resources.files("drafttree").joinpath("py.typed").is_file()
assert _native.supported_kernels()[0] == _native.runnable_kernels()[0]
assert not {name: fault for name in _native.supported_kernels() if (fault := _native.self_check(name))}
assert b"generate" in subprocess.check_output([sys.executable, "-m", "drafttree", "--help"])
