"""The op for sparse experts: against its formula, and against itself in other company."""

import gguf
import numpy as np
import pytest
from gguf_files import QUANTIZED, Type, random_blocks

from drafttree.backends.native import NativeOps
from drafttree.backends.ops import ExpertWeights, Routing
from drafttree.backends.torch.ops import TorchOps
from drafttree.formats.tensors import StoredTensor

COUNT = 7
ROUTINGS = {
    "softmax": Routing(3, normalized=False),
    "renormalized": Routing(2, scales=np.linspace(0.5, 2, COUNT, dtype=np.float32)),
    "sigmoid": Routing(3, sigmoid=True, selection_bias=np.linspace(0.3, -0.3, COUNT, dtype=np.float32), scales=2.5),
    "all": Routing(COUNT),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


FORMULAS = {
    "silu": lambda gate, up: gate * sigmoid(gate) * up,
    "clamped_swiglu": lambda gate, up: gate.clip(max=7) * sigmoid(1.702 * gate.clip(max=7)) * (up.clip(-7, 7) + 1),
    "relu2": lambda up: up.clip(min=0) ** 2,
}


class Layer:
    """Random experts in files, with the formula that they stand for."""

    def __init__(self, folder, dtype="f32", width=50, inner=37, activation="silu", routing=ROUTINGS["softmax"]):
        self.activation, self.routing = activation, routing
        shapes = [(inner, width)] * (1 if activation == "relu2" else 2) + [(width, inner)]
        self.stored, self.values = [], []  # By projection, and then by expert.
        for part, (outputs, inputs) in enumerate(shapes):
            rows = COUNT * outputs
            data = normal(rows, inputs, seed=part) if dtype == "f32" else random_blocks(dtype, rows, inputs, part)
            (path := folder / f"{dtype}-{part}").write_bytes(data.tobytes())
            whole = StoredTensor(path, 0, data.nbytes, dtype, (rows, inputs))
            self.stored.append([whole.rows(expert * outputs, outputs) for expert in range(COUNT)])
            self.values.append(gguf.quants.dequantize(data, Type[dtype.upper()]).reshape(COUNT, outputs, inputs))

    def load(self, ops):
        *gates, ups, downs = ([ops.weight(tensor, None) for tensor in part] for part in self.stored)
        return ops.experts(ExpertWeights(gates[0] if gates else (), ups, downs, self.activation, self.routing))

    def expected(self, x, logits):
        routing, out = self.routing, np.zeros(x.shape)
        for row, own, result in zip(x.astype(np.float64), logits.astype(np.float64), out, strict=True):
            scores = sigmoid(own) if routing.sigmoid else np.exp(own) / np.exp(own).sum()
            chosen = np.argsort(-(scores + routing.selection_bias), kind="stable")[: routing.active]
            weights = scores * routing.scales / (scores[chosen].sum() if routing.normalized else 1)
            for expert in chosen:
                *ups, down = (part[expert] for part in self.values)
                result += weights[expert] * down @ FORMULAS[self.activation](*(up @ row for up in ups))
        return out


def mix(ops, experts, x, logits, residual=None):
    x, logits, residual = (None if each is None else ops.from_numpy(each) for each in (x, logits, residual))
    return ops.to_numpy(ops.mix_experts(x, logits, experts, residual))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return NativeOps(2) if request.param == "native" else TorchOps("cpu")


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_it_matches_its_formula(backend, tmp_path, routing, activation):
    layer = Layer(tmp_path, activation=activation, routing=ROUTINGS[routing])
    x, logits, residual = normal(9, 50), normal(9, COUNT), 50 * normal(9, 50, seed=1)
    found = mix(backend, layer.load(backend), x, logits, residual)
    assert relative_error(found - residual, layer.expected(x, logits)) < 1e-5


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, sigmoid=True)])
def test_ties_go_to_the_lower_expert(backend, tmp_path, routing):
    layer, x = Layer(tmp_path, routing=routing), normal(3, 50)
    tied = np.float32([[0] * COUNT, [0, 1, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 2]])
    apart = np.float32([[0, 0, 0, -9, -9, -9, -9], [-9, 1, -9, 1, 1, -9, -9], [0, 0, -9, -9, -9, -9, 2]])
    assert relative_error(mix(backend, layer.load(backend), x, tied), layer.expected(x, apart)) < 1e-5


def test_each_chosen_expert_is_read_once(backend, tmp_path):
    experts = Layer(tmp_path, routing=Routing(2)).load(backend)
    logits = np.zeros((3, COUNT), np.float32)
    logits[[0, 0, 1, 1, 2, 2], [1, 4, 4, 6, 1, 4]] = 1
    mix(backend, experts, normal(3, 50), logits)
    assert experts.reads == 3
    assert mix(backend, experts, normal(0, 50), normal(0, COUNT)).shape == (0, 50)
    assert experts.reads == 3


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_every_quantized_type_serves(tmp_path, dtype):
    layer, ops = Layer(tmp_path, dtype, 256, 256), NativeOps(2)
    x, logits = normal(5, 256), normal(5, COUNT)
    assert relative_error(mix(ops, layer.load(ops), x, logits), layer.expected(x, logits)) < 0.03


@pytest.mark.parametrize("dtype", ["f32", "q4_0", "mxfp4"])
def test_a_rows_bits_ignore_other_rows_and_threads(kernels, tmp_path, dtype):
    layer, rows = Layer(tmp_path, dtype, 96, 64, "clamped_swiglu"), 200  # Some experts get two tiles.
    x, logits = normal(rows, 96), normal(rows, COUNT).round()  # Many are tied.
    one, three = NativeOps(1), NativeOps(3)
    together, experts = mix(three, layer.load(three), x, logits), layer.load(one)
    for count in (1, 2, 5, 17, 64):
        picked = np.random.default_rng(count).permutation(rows)[:count]
        assert np.array_equal(mix(one, experts, x[picked], logits[picked]), together[picked])


def test_a_row_without_numbers_spoils_no_other(backend, tmp_path):
    layer, x, logits = Layer(tmp_path), normal(3, 50), normal(3, COUNT)
    logits[1] = np.nan
    found = mix(backend, layer.load(backend), x, logits)
    assert relative_error(found[::2], layer.expected(x[::2], logits[::2])) < 1e-5


def test_the_kernels_refuse_what_does_not_fit(tmp_path):
    layer, ops = Layer(tmp_path), NativeOps(1)
    experts = layer.load(ops)
    for x, logits, residual in [
        (normal(2, 49), normal(2, COUNT), None),
        (normal(2, 50), normal(3, COUNT), None),
        (normal(2, 50), normal(2, COUNT + 1), None),
        (normal(2, 50), normal(2, COUNT), normal(1, 50)),
    ]:
        with pytest.raises(ValueError, match="does not match"):
            mix(ops, experts, x, logits, residual)
    up, down = (ops.weight(part[0], None) for part in layer.stored[1:])
    for ups, downs, active in [
        ([], [], 1),
        ([up], [down], 2),
        ([up], [], 1),
        ([up], [up], 1),
        ([up, down], [down] * 2, 1),
    ]:
        with pytest.raises(ValueError, match="expert"):
            ops.experts(ExpertWeights((), ups, downs, "silu", Routing(active)))
