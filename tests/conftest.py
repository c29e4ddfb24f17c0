import collections
import functools
import io
import os
import sys
import warnings

import pytest
from forking import Forks
from mock_hub import MockHub
from tiny import make_checkpoint
from training import train

from drafttree import LLM, cli, runtime
from drafttree.backends import _native, choose_backend
from drafttree.backends.native import KERNELS_VARIABLE, NativeOps
from drafttree.speculation.control import costs

collect_ignore = ["gpu"]  # `make check-gpu` runs those.
costs.PROBE_SWEEPS = 1  # Tests load hundreds of models, and none relies on how well a real clock prices one.


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every case of the tests marked thorough.")
    parser.addoption("--gpu", action="store_true", help="Use the GPU, and let backend='auto' take the Triton kernels.")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return

    def choose_triton(backend, device, quantized):
        chosen = choose_backend(backend, device, quantized)
        return "triton" if (backend, chosen) == ("auto", "torch") else chosen

    runtime.choose_backend = choose_triton


def pytest_collection_modifyitems(config, items):
    """Of a test's cases with the mark `thorough(every=N)`, each Nth runs by default. Without `every`, none does."""
    if config.getoption("--thorough"):
        return
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        mark, runs = item.get_closest_marker("thorough"), True
        if mark:
            runs = "every" in mark.kwargs and seen[item.function] % mark.kwargs["every"] == 0
            seen[item.function] += 1
        (kept if runs else left_out).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a tiny random checkpoint, once for each set of arguments."""
    made = {}

    def make(family="llama", **options):
        key = repr((family, sorted(options.items())))
        if key not in made:
            made[key] = make_checkpoint(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return make


@pytest.fixture(scope="session")
def pair(checkpoint):
    """Loads a target with a drafter that is a disturbed copy of it, and so is right about half of the time."""

    @functools.cache
    def load(**options):
        return LLM(checkpoint(), checkpoint(disturb=0.015), **options)

    return load


@pytest.fixture(scope="session")
def llm(pair):
    return pair()


@pytest.fixture(scope="session")
def trained(checkpoint, tmp_path_factory):
    """Trains a drafter for a tiny model, once. Returns its folder and the report."""

    @functools.cache
    def make(kind, family):
        folder = tmp_path_factory.mktemp(kind) / "drafter"
        return folder, train(checkpoint(family), kind, folder)

    return lambda kind, family="llama": make(kind, family)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points Hugging Face's client at a mock hub and an empty cache, with no token."""
    with MockHub(tmp_path / "cache") as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("LLAMA_CACHE", raising=False)
        yield hub
        hub.shutdown()


@pytest.fixture(params=_native.supported_kernels())
def kernels(request, monkeypatch):
    """Forces each set of kernels that this machine can run."""
    monkeypatch.setenv(KERNELS_VARIABLE, request.param)
    return request.param


@pytest.fixture
def ops(kernels):
    ops = NativeOps(2)
    assert f"({kernels}," in ops.name
    return ops


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    with Forks(tmp_path_factory.mktemp("streams")) as forks:
        yield forks


@pytest.fixture
def run(checkpoint, forks):
    """Runs a command on the tiny pair, and returns its standard output and error."""

    def run(command, *arguments, stdin="", status=0):
        models = ["--model", checkpoint(), "--draft", checkpoint(disturb=0.015)]
        found, text, notes = forks.run([command, *models, *arguments], stdin)
        assert found == status, notes
        return text, notes

    return run


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a command line in this process, and returns its standard output and error."""

    def call(*arguments, stdin="", status=0):
        with monkeypatch.context() as patch, warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            patch.setattr(sys, "argv", ["drafttree", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
            patch.setattr(sys, "excepthook", sys.excepthook)
            cli.main()
        text, notes = capsys.readouterr()
        assert (stopped.value.code or 0) == status, notes
        return text, notes

    return call
