"""Which back end "auto" takes on a machine with a GPU. Torch's CPU device stands in for it."""

import pytest
from gguf_files import WIDE, write_gguf

from drafttree import LLM
from drafttree.llm import runtime_of


@pytest.fixture(autouse=True)
def with_gpu(monkeypatch):
    monkeypatch.setattr("drafttree.backends._has_cuda", lambda: True)
    monkeypatch.setattr("drafttree.backends.torch.ops.best_device", lambda: "cpu")


def backend_of(model, **options):
    return runtime_of(LLM(model, None, **options)).target.ops.backend


def test_float_weights_go_to_the_gpu(checkpoint):
    assert backend_of(checkpoint()) == "torch"
    assert backend_of(checkpoint(), device="cpu") == "native"


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights_stay_native(checkpoint, weights):
    assert backend_of(checkpoint(), weights=weights) == "native"


def test_a_gguf_file_stays_native_unless_torch_is_asked_for(checkpoint, tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(checkpoint(**WIDE), path, ["q4_0"])
    assert backend_of(path) == "native"
    assert backend_of(path, backend="torch") == "torch"
