"""Each set of native kernels against NumPy and torch, and against itself in other company."""

import inspect
import math
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drafttree import DrafttreeError
from drafttree.backends import _native, native
from drafttree.backends.native import NativeOps
from drafttree.backends.ops import PAGE_TOKENS, AttentionOptions, KvShape, LogitParams, Ops, RopeAngles, Row, Span
from drafttree.backends.torch.ops import DTYPES, TorchOps
from drafttree.backends.weight_layout import WeightLayout
from drafttree.formats.tensors import FLOAT_TYPES, StoredTensor, grid_of

FORMATS = [*FLOAT_TYPES, *NativeOps.formats]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


@pytest.fixture
def stored(tmp_path):
    def store(values, dtype="f32"):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(torch.tensor(values).to(DTYPES[dtype]).flatten().clone().view(torch.uint8).numpy().tobytes())
        return StoredTensor(path, 0, path.stat().st_size, dtype, values.shape)

    return store


def load(ops, stored, values, format, bias=None):
    tensor = stored(values, format if format in FLOAT_TYPES else "f32")
    return ops.weight(tensor, None if format in FLOAT_TYPES else format, bias), tensor.floats()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (70, 96), (130, 522)])
def test_fused_matmuls_match_numpy(ops, kernels, stored, format, outputs, inputs):
    x, residual, bias, scale = normal(13, inputs), normal(13, outputs, seed=1), normal(outputs), normal(inputs, seed=2)
    weight, values = load(ops, stored, normal(outputs, inputs, seed=3), format, stored(bias))
    other, other_values = load(ops, stored, normal(outputs, inputs, seed=4), format)
    if format in FLOAT_TYPES:
        assert np.array_equal(ops.to_numpy(ops.embed(weight, range(outputs))), values)
    else:
        found = ops.to_numpy(ops.embed(weight, range(outputs)))
        assert relative_error(found, values) < {"int8": 0.01, "int4": 0.1}[format]
        values, other_values = found, ops.to_numpy(ops.embed(other, range(outputs)))
    norm = ops.norm(scale, 1e-5)
    normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale
    first, second = (normed @ values.T + bias).astype(np.float64), normed @ other_values.T
    rounds_inputs = (format, kernels) == ("bf16", "avx512_bf16")
    tolerance = 0.02 if format not in FLOAT_TYPES else 0.005 if rounds_inputs else 1e-5

    x, added = ops.from_numpy(x), ops.from_numpy(residual)
    assert relative_error(ops.to_numpy(ops.linear(x, weight, norm, added)), first + residual) < tolerance
    assert relative_error(ops.to_numpy(ops.linears(x, [weight, other], norm)[1]), second) < tolerance
    assert (
        relative_error(ops.to_numpy(ops.gated(x, weight, other, norm)), first / (1 + np.exp(-first)) * second)
        < tolerance
    )


@pytest.mark.parametrize("format", NativeOps.formats)
def test_integer_sums_do_not_saturate(ops, stored, format):
    weight, _ = load(ops, stored, np.array([[1.0] * 64, [-1.0] * 64, [1.0, -1.0] * 32]), format)
    x = np.array([[1.0] * 64, [-1.0] * 64, [1.0, -1.0] * 32, [0.0] * 64], np.float32)
    expected = x @ ops.to_numpy(ops.embed(weight, range(3))).T
    np.testing.assert_allclose(ops.to_numpy(ops.linear(ops.from_numpy(x), weight)), expected, rtol=0.015, atol=1e-3)


def test_every_finite_half_survives(ops, stored):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    weight, values = load(ops, stored, halves[np.isfinite(halves)][:, None], "f16")
    assert np.array_equal(ops.to_numpy(ops.linear(ops.from_numpy(np.ones((1, 1), np.float32)), weight)), values.T)


@pytest.mark.parametrize("format", FORMATS)
def test_a_rows_bits_ignore_other_rows_and_threads(kernels, stored, format):
    x, results = normal(140, 200), []
    for threads in (1, 2, 5):
        ops = NativeOps(threads)
        weight, _ = load(ops, stored, normal(150, 200), format)
        results += [
            ops.to_numpy(ops.linear(ops.from_numpy(x[-rows:]), weight))
            for rows in (140, 65, 64, 17, 13, 8, 7, 5, 3, 2, 1)
        ]
    assert all(np.array_equal(result, results[0][-len(result) :]) for result in results)


def attend(ops, q, k, v, spans, size, cache_type, window, has_sinks=False):
    """Runs the spans one after another on one cache, and returns all rows."""
    cache, outputs, start = ops.kv_store([KvShape(k.shape[1] // size, size)] * 2, cache_type), [], 0
    sinks = ops.from_numpy(2 * normal(1, q.shape[1] // size)) if has_sinks else None
    options = AttentionOptions(size**-0.5, window, sinks=sinks)
    ops.grow(cache, 6)
    for span in spans:
        layout = ops.layout([span])
        queries, *new_kv = (ops.from_numpy(x[start : start + span.query_rows]) for x in (q, k, v))
        rotation = ops.rotation(layout, RopeAngles([0.7**i for i in range(size // 2)]))
        outputs.append(ops.to_numpy(ops.attend(queries, cache, 1, layout, options, rotation, new_kv)))
        start += span.query_rows
    return np.concatenate(outputs)


@pytest.mark.parametrize("name", _native.supported_kernels())
@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data())
def test_tree_attention_matches_torch_and_each_path_alone(name, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(native.KERNELS_VARIABLE, name)
        ops = NativeOps(data.draw(st.integers(1, 4)))
    size, heads, sharing = (data.draw(st.sampled_from(x)) for x in ([2, 24, 64, 80], [1, 3], [1, 2, 7]))
    cache_type, window = (
        data.draw(st.sampled_from(["f32", "f16", "int8"])),
        data.draw(st.sampled_from([0, 0, 1, 3, 40])),
    )
    text, count = data.draw(st.integers(1, 100)), data.draw(st.integers(2, 70))
    parents = [data.draw(st.integers(-1, node - 1)) for node in range(count)]
    cut, pages = data.draw(st.integers(1, count - 1)), [4, 0, 5, 2, 1, 3]
    spans = [
        Span(pages, 0, list(range(-1, text - 1)), text),
        Span(pages, text, parents[:cut], cut),
        Span(pages, text, parents, count - cut),
    ]
    q, k, v = (normal(text + count, heads * size * (1 if i else sharing), seed=i) for i in range(3))
    options = window, data.draw(st.booleans())
    found = attend(ops, q, k, v, spans, size, cache_type, *options)
    expected = attend(TorchOps("cpu"), q, k, v, spans, size, "f16" if cache_type == "f16" else "f32", *options)
    np.testing.assert_allclose(found, expected, atol={"f32": 5e-5, "f16": 5e-3, "int8": 0.06}[cache_type])

    path = [count - 1]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    rows = [*range(text), *(text + node for node in path)]
    stepwise = [Span(sorted(pages), position, [-1], 1) for position in range(len(rows))]
    assert np.array_equal(attend(ops, q[rows], k[rows], v[rows], stepwise, size, cache_type, *options), found[rows])


RULES = [
    LogitParams(300, temperature=0.0),
    LogitParams(300),
    LogitParams(280, temperature=0.3, top_k=7),
    LogitParams(333, temperature=1.7, top_p=0.8),
    LogitParams(300, top_p=0.0),
    LogitParams(300, temperature=1e-40),
    LogitParams(300, min_p=0.05),
    LogitParams(300, list(range(0, 300, 2)), 1.6, [1, 4], [9.0, -math.inf], 0.9, 40, 0.95, 0.01),
]


@pytest.mark.parametrize("rule", RULES)
def test_sampling_matches_torch(ops, rule):
    reference, logits = TorchOps("cpu"), 3 * normal(2, 300)
    ours, theirs = Row(ops.from_numpy(logits), 1), Row(reference.from_numpy(logits), 1)
    np.testing.assert_allclose(ops.probabilities(ours, rule), reference.probabilities(theirs, rule), atol=1e-6)
    for key in range(2**63, 2**64, 2**59 + 12345):
        (tokens, shares), expected = ops.rank(ours, rule, key, 9, 0.6), reference.rank(theirs, rule, key, 9, 0.6)
        assert (tokens, shares) == (expected[0], pytest.approx(expected[1], abs=1e-4))
        assert ops.rank(ours, rule, key, 1)[0] == tokens[:1]
    tokens, logprobs = reference.logprobs(theirs, 17, 5)
    assert ops.logprobs(ours, 17, 5) == (tokens, pytest.approx(logprobs, abs=1e-5))


@pytest.mark.parametrize("backend", [NativeOps, TorchOps])
def test_a_back_end_has_every_op_with_the_same_parameters(backend):
    """mypy cannot see this of the torch back end, whose handles are tensors."""

    def parameters(function):
        return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]

    declared = {name: parameters(op) for name, op in vars(Ops).items() if callable(op) and not name.startswith("_")}
    assert "attend" in declared
    assert {name: parameters(getattr(backend, name)) for name in declared} == declared


def test_ties_go_to_the_lower_id(ops):
    for backend in (ops, TorchOps("cpu")):
        row = Row(backend.from_numpy(np.array([[0.0] * 50 + [9.0] * 4 + [0.0] * 9], np.float32)), 0)
        assert backend.rank(row, LogitParams(63, temperature=0), 0, 5)[0] == [50, 51, 52, 53, 0]
        assert backend.probabilities(row, LogitParams(63, top_k=3)).nonzero()[0].tolist() == [50, 51, 52]
        assert backend.probabilities(row, LogitParams(63, top_p=0.4)).nonzero()[0].tolist() == [50, 51]


def test_bindings_refuse_bad_shapes_and_indices(stored):
    ops = NativeOps(2)
    weight, x = ops.weight(stored(normal(8, 8)), None), ops.from_numpy(normal(1, 8))
    wide, cache = ops.from_numpy(normal(1, 9)), ops.kv_store([KvShape(1, 8)], "f16")
    ops.grow(cache, 1)
    past_its_layers = SimpleNamespace(layers=[(cache.layers[0][0], 1)])

    def attention(pages=(0,), keys=x):
        layout = ops.layout([Span(list(pages), 0, [-1], 1)])
        return ops.attend(
            x, cache, 0, layout, AttentionOptions(1.0), ops.rotation(layout, RopeAngles([1.0] * 4)), (keys, x)
        )

    def rank_trimmed(ids):
        return ops.rank(Row(ops.scatter_logits(1, 8, [(0, np.array(ids, np.int32), x)]), 0), LogitParams(8), 0, 1)

    attention()
    rank_trimmed(range(8))
    assert _native.PAGE_TOKENS == PAGE_TOKENS
    for call in (
        lambda: ops.linear(wide, weight),
        lambda: ops.linear(x, weight, residual=wide),
        lambda: ops.linear(x, weight, ops.norm(normal(9), 1e-5)),
        lambda: ops.embed(weight, [8]),
        lambda: ops.embed(weight, [-1]),
        lambda: ops.take(x, [1]),
        lambda: ops.subset(weight, np.array([8], np.int32)),
        lambda: rank_trimmed(range(7)),
        lambda: rank_trimmed(range(-1, 7)),
        lambda: rank_trimmed(range(7, -1, -1)),
        lambda: ops.layout([Span([0], 0, [0], 1)]),
        lambda: ops.layout([Span([0], PAGE_TOKENS, [-1], 1)]),
        lambda: ops.layout([Span([0], 0, [-1], 2)]),
        lambda: attention(pages=[1]),
        lambda: ops.attend(x, past_its_layers, 0, ops.layout([Span([0], 3, [], 1)]), AttentionOptions(1.0)),
        lambda: attention(keys=wide),
        lambda: ops.write_kv(x, x, cache, 0, ops.layout([Span([0], 3, [], 1)])),
        lambda: ops.attend(x, cache, 0, ops.layout([Span([0], 3, [], 1)]), AttentionOptions(1.0, bias=x)),
        lambda: ops.layout([Span([0], 0, [], 1)]),
        lambda: ops.normalize(wide, ops.norm(normal(8), 1e-5)),
        lambda: ops.add_positions(wide, 1.0, weight, ops.layout([Span([0], 0, [-1], 1)]), 0),
        lambda: ops.linear(x, weight, activation="tanh"),
        lambda: ops.copy_slots(cache, [0], [PAGE_TOKENS]),
        lambda: ops.rank(Row(x, 1), LogitParams(8), 0, 1),
        lambda: ops.rank(Row(x, 0), LogitParams(8, repeated=[8]), 0, 1),
        lambda: ops.logprobs(Row(x, 0), 8, 0),
        lambda: ops._device.pack((np.zeros(7, np.uint8), "f32", 1, 2, 1.0, grid_of("f32")), "f32", [], WeightLayout()),
        lambda: ops._device.pack(
            (np.zeros(8, np.uint8), "f32", 1, 2, 1.0, grid_of("f32")), "f32", [], WeightLayout(streams=3)
        ),
        lambda: ops._device.pack(
            (np.zeros(144, np.uint8), "q4_k", 1, 288, 1.0, grid_of("f32")), "q4_k", [], WeightLayout()
        ),
        lambda: ops._device.pack(
            (np.zeros(1024, np.uint8), "f32", 1, 256, 1.0, grid_of("f32")), "q4_k", [], WeightLayout()
        ),
        lambda: _native.decode((np.zeros(17, np.uint8), "q4_0", 1, 32, 1.0, grid_of("q4_0"))),
        lambda: _native.decode((np.zeros(110, np.uint8), "iq3_s", 1, 256, 1.0, grid_of("iq3_xxs"))),
    ):
        with pytest.raises(ValueError):
            call()


def test_kernels_release_the_gil(stored):

    ops, ran, go = NativeOps(1), [], threading.Event()
    weight, x = ops.weight(stored(normal(512, 512)), None), ops.from_numpy(normal(512, 512))
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that gives up the GIL lets the other thread run.
    try:
        go.set()
        for _ in range(200):
            if not ran:
                ops.linear(x, weight)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_kernels_pass_their_own_check(kernels):
    assert _native.self_check(kernels) == ""


@pytest.mark.skipif(len(_native.supported_kernels()) < 2, reason="only the portable kernels run here")
def test_faulty_kernels_fall_back_with_a_warning(monkeypatch):
    best, second = _native.supported_kernels()[:2]
    monkeypatch.delenv(native.KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(native, "_self_check", lambda name: "matmul differs" * (name == best))
    with pytest.warns(UserWarning, match=f"{best} kernels failed.*matmul differs"):
        assert native.choose_kernels() == second


def test_a_build_for_another_processor_runs_and_says_what_it_lacks(monkeypatch):
    monkeypatch.delenv(native.KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(_native, "runnable_kernels", lambda: ["newer", *_native.supported_kernels()])
    with pytest.warns(UserWarning, match="lacks the newer kernels.*DRAFTTREE_SETS=all"):
        assert native.choose_kernels() == _native.supported_kernels()[0]
    monkeypatch.setenv(native.KERNELS_VARIABLE, "newer")
    with pytest.raises(DrafttreeError, match=r"'newer', but this build lacks.*DRAFTTREE_SETS=all"):
        native.choose_kernels()


def test_unknown_kernels_are_refused(monkeypatch):
    monkeypatch.setenv(native.KERNELS_VARIABLE, "mmx")
    with pytest.raises(DrafttreeError, match=r"mmx.*portable"):
        NativeOps()
