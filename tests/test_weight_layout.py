"""Layouts of weights: that none changes a bit, 12-bit bf16 above all, and how one is chosen and remembered."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf_files import random_blocks
from tiny import outcome, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.backends import native
from drafttree.backends.native import NativeOps
from drafttree.backends.weight_layout import LAYOUT_VARIABLE, LAYOUTS, WeightLayout, choose_layout
from drafttree.formats.tensors import StoredTensor

SAMPLE = Path(__file__).parent / "samples" / "layouts-v1.json"


@pytest.fixture
def remembered(tmp_path, monkeypatch):
    """The file that remembers layouts. It does not exist yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(LAYOUT_VARIABLE, raising=False)
    (tmp_path / "drafttree").mkdir()
    return tmp_path / "drafttree" / "layouts.json"


def bfloats(outputs, inputs):
    values = 0.02 * np.random.default_rng(0).standard_normal((outputs, inputs), dtype=np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def store(tmp_path, data, dtype, shape):
    (tmp_path / dtype).write_bytes(data.tobytes())
    return StoredTensor(tmp_path / dtype, 0, data.nbytes, dtype, shape)


def all_that_it_gives(ops, tensor, layout):
    ops.weight_layout = layout
    weight, (outputs, inputs) = ops.weight(tensor, None), tensor.shape
    x = np.random.default_rng(1).standard_normal((15, inputs), dtype=np.float32)
    part = ops.subset(weight, np.array([outputs - 1, 0, 33], np.int32))
    results = [ops.linear(ops.from_numpy(x[:rows]), each) for rows in (1, 2, 15) for each in (weight, part)]
    return [ops.to_numpy(result).tobytes() for result in (*results, ops.embed(weight, range(outputs)))]


@pytest.mark.parametrize("dtype", ["bf16", "q8_0", "q4_k"])
def test_no_layout_changes_a_bit(ops, tmp_path, dtype):
    tensor = store(tmp_path, bfloats(70, 256) if dtype == "bf16" else random_blocks(dtype, 70, 256), dtype, (70, 256))
    expected = all_that_it_gives(ops, tensor, WeightLayout())
    assert all(all_that_it_gives(ops, tensor, layout) == expected for layout in LAYOUTS.values())


def test_12_bits_hold_any_value_in_three_quarters_of_the_bytes(ops, tmp_path):
    values = bfloats(507, 250)
    odd = np.array([high << 8 | 0x55 for high in range(256) if high % 128 < 0x70] + [0, 0x8000], np.uint16)
    values.flat[np.random.default_rng(2).choice(values.size, len(odd), replace=False)] = odd
    values[5, :40] = values[-1, -1] = 0  # Several escapes in one block, and one in the last place.
    tensor = store(tmp_path, values, "bf16", values.shape)
    assert all_that_it_gives(ops, tensor, WeightLayout()) == all_that_it_gives(ops, tensor, WeightLayout(bf12=True))
    assert ops.weight(tensor, None).bytes < 0.76 * 2 * 512 * 256


def test_a_matrix_with_many_escapes_keeps_16_bits(tmp_path):
    ops, values = NativeOps(1), bfloats(64, 64)
    values[:, ::2] = 0  # As after pruning.
    ops.weight_layout = WeightLayout(bf12=True)
    assert ops.weight(store(tmp_path, values, "bf16", values.shape), None).bytes >= values.nbytes


def test_every_layout_gives_the_same_tokens(checkpoint, monkeypatch):
    outcomes = []
    for name in LAYOUTS:
        monkeypatch.setenv(LAYOUT_VARIABLE, name)
        llm = LLM(checkpoint(), checkpoint(disturb=0.015))
        assert llm._runtime.ops.weight_layout.name == name
        params = SamplingParams(seed=1, max_tokens=12, logprobs=2)
        outcomes.append(outcome(llm.generate(random_tokens(9), params, Speculation("tree", 5))))
    assert all(each == outcomes[0] for each in outcomes)


def timer_that_likes(name):
    liked = LAYOUTS[name]

    def seconds(format, layout):
        return 1 + (layout[:2] != liked[:2]) + (format == "bf16" and layout.bf12 != liked.bf12)

    return lambda trials: [rows * seconds(format, layout) for format, layout, rows in trials]


def test_the_fastest_layout_is_chosen_and_remembered_for_its_machine(remembered):
    assert choose_layout("one", timer_that_likes("2x512-bf12")).name == "2x512-bf12"
    assert choose_layout("other", timer_that_likes("4x0-bf16")).name == "4x0-bf16"
    assert [choose_layout(machine, None).name for machine in ("one", "other")] == ["2x512-bf12", "4x0-bf16"]


def test_the_file_of_version_1_opens(remembered):
    shutil.copy(SAMPLE, remembered)
    ((machine, name),) = json.loads(SAMPLE.read_text())["layouts"].items()
    assert choose_layout(machine, None).name == name


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "layouts": {"one": [3]}}', '{"format_version": 9}'])
def test_a_damaged_file_is_measured_again(remembered, text):
    remembered.write_text(text)
    assert choose_layout("one", timer_that_likes("1x1024-bf16")).name == "1x1024-bf16"
    assert choose_layout("one", None).name == "1x1024-bf16"


def test_nowhere_to_write_is_no_error(remembered):
    remembered.parent.rmdir()
    remembered.parent.write_text("a file")
    assert choose_layout("one", timer_that_likes("2x0-bf16")).name == "2x0-bf16"


@pytest.mark.slow
def test_only_a_large_model_is_worth_measuring_for(remembered):
    ops = NativeOps(2)
    ops.tune(native.TUNED_WEIGHTS - 1)
    assert not remembered.exists()
    ops.tune(native.TUNED_WEIGHTS)
    assert list(json.loads(remembered.read_text())["layouts"].values()) == [ops.weight_layout.name]


def test_the_portable_kernels_are_not_measured(remembered, monkeypatch):
    monkeypatch.setenv(native.KERNELS_VARIABLE, "portable")
    NativeOps(2).tune(native.TUNED_WEIGHTS)
    assert not remembered.exists()


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setenv(LAYOUT_VARIABLE, "fast")
    with pytest.raises(DrafttreeError, match=r"'fast'.*1x4096-bf16"):
        NativeOps()
