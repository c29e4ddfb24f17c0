"""Each Triton kernel against the torch back end in fp32, and against itself in other company."""

import math

import numpy as np
import pytest
import test_kernels
import torch

from drafttree.backends.ops import AttentionOptions, KvShape, LogitParams, RopeAngles, Row, SharedPenalties, Span
from drafttree.backends.torch.attention import TorchKvStore
from drafttree.backends.torch.ops import TorchOps
from drafttree.backends.triton.matmul import Linear, quantize
from drafttree.backends.triton.ops import TritonOps

OPS, REFERENCE = TritonOps(), TorchOps("cpu")
ON_GPU = OPS.device.type == "cuda"
COMPANIES = (1, 2, 5, 17, 64)
# The interpreter has no bf16. The engine's tests run it in fp32.
DTYPES = [torch.bfloat16, torch.float16, torch.float32] if ON_GPU else [torch.float16]
ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def on_gpu(*values):
    """Cases that would take the interpreter too long."""
    return values if ON_GPU else ()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.cpu().float() - expected).norm() <= ROUNDING[dtype] * expected.norm()


def check_rows(op, dtype, *inputs):
    """op(ops, *inputs) is right, and the last row has the same bits among any number of those before it."""
    whole = op(OPS, *(x.to(OPS.device) for x in inputs))
    assert_close(whole, op(REFERENCE, *inputs), dtype)
    for rows in COMPANIES:
        assert torch.equal(op(OPS, *(x[-rows:].clone().to(OPS.device) for x in inputs)), whole[-rows:]), rows


def weight(outputs, inputs, dtype, has_bias=False, is_int8=False, seed=1):
    """The same values for each back end."""
    matrix = (normal(outputs, inputs, seed=seed) * 3 / inputs**0.5).to(dtype)
    bias = normal(outputs, seed=seed).to(dtype) if has_bias else None
    ours = Linear(matrix.to(OPS.device), bias.to(OPS.device) if has_bias else None, None, dtype)
    if is_int8:
        ours = quantize(ours)
        restored = (ours.matrix * ours.scales[:, None]).cpu()
        assert (restored - matrix).norm() < 0.01 * restored.norm()
        matrix = restored
    return {OPS: ours, REFERENCE: (matrix.float(), bias.float() if has_bias else None)}


def norm(size, centered=False):
    weights, bias = 1 + normal(size, seed=2).numpy() / 4, normal(size, seed=3).numpy() if centered else None
    return {ops: ops.norm(weights, 1e-5, centered, bias) for ops in (OPS, REFERENCE)}


def test_every_op_has_the_declared_parameters():
    test_kernels.test_a_back_end_has_every_op_with_the_same_parameters(TritonOps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 300), *on_gpu((4096, 4096), (14336, 2048))])
def test_matmuls(outputs, inputs, dtype, is_int8):
    x, before = normal(70, inputs), norm(inputs)
    first, second, third = (weight(outputs, inputs, dtype, seed == 1, is_int8, seed) for seed in (1, 2, 3))
    narrow = weight(outputs // 4, inputs, dtype, False, is_int8)

    def linear(ops, x, residual):
        return ops.linear(x, first[ops], before[ops], residual, "", 0.5)

    check_rows(linear, dtype, x, normal(70, outputs))
    check_rows(lambda ops, x: ops.gated(x, first[ops], second[ops]), dtype, x)  # Only one has a bias: two launches.
    check_rows(lambda ops, x: ops.gated(x, third[ops], second[ops]), dtype, x)
    check_rows(lambda ops, x: torch.cat(ops.linears(x, [third[ops], narrow[ops], second[ops]]), 1), dtype, x)
    check_rows(lambda ops, x: ops.embed(first[ops], x.tolist()), dtype, torch.arange(70).flip(0))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "sigmoid", "softcap", "relu2", "clamped_swiglu"])
def test_activations(activation):
    x, gate, up = normal(64, 32) * 2, weight(24, 32, torch.float32), weight(24, 32, torch.float32, seed=2)
    if activation == "clamped_swiglu":
        check_rows(lambda ops, x: ops.gated(x, gate[ops], up[ops], None, activation), torch.float32, x)
    else:
        check_rows(lambda ops, x: ops.linear(x, gate[ops], None, None, activation, 3.0), torch.float32, x)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("size", [50, *on_gpu(4096, 5376)])
def test_norms(size, centered):
    own, x = norm(size, centered), normal(70, size) + 0.5
    check_rows(lambda ops, x: ops.normalize(x, own[ops]), torch.float32, x)
    check_rows(lambda ops, x, y: ops.add_normed(x, y, own[ops], 0.7), torch.float32, x, normal(70, size, seed=5))


class Attention:
    """One layer, in which a row is known by the index of its queries, keys and values."""

    def __init__(self, ops, dtype, context, query_heads, heads, size, window=0, extras=False):
        self.ops = ops
        dtype = dtype if ops is OPS else torch.float32
        self.inputs = [
            normal(context + 70, count * size, seed=seed).to(torch.bfloat16).to(ops.device, dtype)
            for seed, count in enumerate((query_heads, heads, heads))
        ]
        cached = torch.float32 if dtype == torch.float32 else torch.float16
        self.store = TorchKvStore([KvShape(heads, size)], cached, ops.device)
        self.pages = np.random.default_rng(0).permutation(context // 32 + 4).tolist()
        ops.grow(self.store, len(self.pages))
        self.options = AttentionOptions(size**-0.5, window)
        self.angles = RopeAngles(tuple(0.9 ** np.arange(size // 2)))
        if extras:
            own = norm(size)[ops]
            bias, sinks = (normal(*shape).to(ops.device) for shape in ((query_heads, 21), (1, query_heads)))
            self.options = AttentionOptions(size**-0.5, window, own, own, bias, own, sinks)
            self.angles = RopeAngles(tuple(0.9 ** np.arange(size // 4)), 1.2, 0.3, 16)

    def __call__(self, spans, rows, writes=True):
        layout = self.ops.layout([Span(self.pages, *span) for span in spans])
        queries, *kv = (each[list(rows)] for each in self.inputs)
        rotation = self.ops.rotation(layout, self.angles)
        return self.ops.attend(queries, self.store, 0, layout, self.options, rotation, tuple(kv) if writes else None)

    def chain(self, committed, rows):
        return self([(committed, list(range(-1, len(rows) - 1)), len(rows))], rows)


@pytest.mark.parametrize("dtype", DTYPES[:1] + DTYPES[2:], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        (125, 2, 1, 12),
        (125, 3, 1, 20, 70, True),
        *on_gpu(
            (2300, 32, 8, 128), (700, 14, 2, 64, 128, True), (1100, 8, 1, 256, 512), (300, 8, 1, 512), (90, 71, 1, 64)
        ),
    ],
    ids=str,
)
def test_attention(case, dtype):
    ours, reference = (Attention(ops, dtype, *case) for ops in (OPS, REFERENCE))
    context = case[0]
    prompt = ours.chain(0, range(context))
    assert_close(prompt, reference.chain(0, range(context)), dtype)
    assert torch.equal(ours.chain(context - 5, range(context - 5, context)), prompt[-5:])

    random = np.random.default_rng(1)
    parents = [-1, 0, *(int(random.integers(max(0, node - 12), node)) for node in range(2, 64))]
    rows = range(context, context + 64)
    tree = ours([(context, parents, 64)], rows)
    assert_close(tree, reference([(context, parents, 64)], rows), dtype)
    for count in COMPANIES[:-1]:  # As a drafter feeds a tree: the other nodes came in earlier passes.
        assert torch.equal(ours([(context, parents, count)], rows[-count:]), tree[-count:]), count

    path = [63]
    while path[0]:
        path.insert(0, parents[path[0]])
    assert torch.equal(ours.chain(context, [rows[node] for node in path]), tree[path])
    # In a batch, beside a short text, a row that has no rows to read, and rows that only read.
    spans = [(7, [-1], 1), (context + len(path) - 1, [-1], 1), (9, [-1], 0), (40, [], 3)]
    batch = ours(spans, [7, rows[63], 0, 1, 2], writes=False)
    assert torch.equal(batch[:2], torch.stack([prompt[7], tree[63]]))
    assert_close(batch[2:], reference(spans[-1:], [0, 1, 2], writes=False), dtype)


SHARED = SharedPenalties(np.array([3, 4, 200], np.int32), np.array([5, 6], np.int32), np.array([9, 7], np.float32))
RULES = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"top_k": 7},
    {"top_p": 0.6, "temperature": 1.5},
    {"min_p": 0.1},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "temperature": 0.7},
    {"top_k": 10**9},
    {"shared": SHARED, "repeated": [8], "repetition_penalty": 0.3, "biased": [6], "biases": [-math.inf]},
    {"allowed": b"\x05\x80"},
]


@pytest.mark.parametrize("size", [2100, *on_gpu(128256, 262147)])
def test_ranking(size):
    logits = (normal(len(RULES), size) * 12).round() / 4  # With many ties.
    logits[:, 11] = math.nan
    rules = [LogitParams(size, **rule) for rule in RULES]
    asked = {
        ops: [(Row(matrix, row), rule, 0xFEDCBA9876543210 // (row + 1)) for row, rule in enumerate(rules)]
        for ops, matrix in ((OPS, logits.to(OPS.device)), (REFERENCE, logits.nan_to_num(-math.inf)))
    }
    found = OPS.ranks(asked[OPS], 5, 0.6)
    for index, (tokens, probs) in enumerate(REFERENCE.ranks(asked[REFERENCE], 5, 0.6)):
        assert found[index][0] == tokens, RULES[index]
        assert found[index][1] == pytest.approx(probs, rel=1e-3, abs=1e-7)
        assert OPS.ranks(asked[OPS][index : index + 1], 5, 0.6) == [found[index]]


def test_a_sample_has_the_same_score_in_any_company():
    logits = normal(64, 50).to(OPS.device)
    asked = [(Row(logits, row), LogitParams(50), 2**40 + row) for row in range(64)]
    whole = OPS.ranks(asked, 1)
    expected = REFERENCE.ranks([(Row(logits.cpu(), row.number), rule, key) for row, rule, key in asked], 1)
    assert [score for _, (score,) in whole] == pytest.approx([score for _, (score,) in expected], abs=1e-5)
    for rows in COMPANIES[:-1]:
        assert OPS.ranks(asked[-rows:], 1) == whole[-rows:]


def test_filters_break_ties_by_the_lower_id_and_may_leave_nothing():
    row = Row(OPS.from_numpy(np.array([[0.0] * 50 + [9.0] * 4 + [0.0] * 9], np.float32)), 0)
    assert OPS.rank(row, LogitParams(63, temperature=0), 0, 5)[0] == [50, 51, 52, 53, 0]
    assert OPS.probabilities(row, LogitParams(63, top_k=3)).nonzero()[0].tolist() == [50, 51, 52]
    assert OPS.probabilities(row, LogitParams(63, top_p=0.4)).nonzero()[0].tolist() == [50, 51]
    assert OPS.rank(row, LogitParams(63, top_p=0.5, top_k=2, allowed=b"\0"), 0, 3) == ([], [])
    assert sorted(OPS.rank(row, LogitParams(70, top_p=1e-9, temperature=1e-35), 0, 99)[0]) == [50]


def test_placeholders_embed_as_their_tokens_do():
    table, logits = weight(50, 20, torch.float32)[OPS], normal(2, 50).to(OPS.device)
    asked = [(Row(logits, 0), LogitParams(50), 5), (Row(logits, 1), LogitParams(50, top_k=2), 6)]
    (first, _), (second, _) = OPS.ranks(asked, 8)
    OPS.pending.begin()
    tokens = [7, *OPS.pending.rank(*asked[0])]
    embedded = OPS.embed(table, tokens)
    later = OPS.pending.rank(*asked[1])
    assert torch.equal(embedded, OPS.embed(table, [7, *first]))
    assert OPS.pending.resolve([*tokens, *later]) == [7, *first, *second, *[-1] * 6]
