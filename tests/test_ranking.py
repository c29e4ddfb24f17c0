"""Ranking rows that are cut into pieces: long ones, which the threads share, and those of a trimmed head."""

import math

import numpy as np
import pytest

from drafttree.backends.native import NativeOps
from drafttree.backends.ops import LogitParams, Row
from drafttree.backends.torch.ops import TorchOps

VOCABULARY = 30_000  # Four pieces, the last of them short.
ALLOWED = np.packbits(np.arange(VOCABULARY) % 5000 > 700, bitorder="little").tobytes()
RULES = {
    "greedy": LogitParams(VOCABULARY, temperature=0.0),
    "plain": LogitParams(VOCABULARY, temperature=0.7),
    "cut short": LogitParams(9_000),
    "top_k": LogitParams(VOCABULARY, top_k=300),
    "a narrow nucleus": LogitParams(VOCABULARY, temperature=0.3, top_p=0.5),
    "a wide nucleus": LogitParams(VOCABULARY, temperature=1.5, top_p=0.6),
    "min_p": LogitParams(VOCABULARY, min_p=0.01),
    "all": LogitParams(
        VOCABULARY, list(range(0, VOCABULARY, 3)), 1.6, [901, 29_999], [9.0, -math.inf], 0.9, 400, 0.95, 0.001, ALLOWED
    ),
}
EACH_RULE = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def logits(seed=0):
    return 2 * np.random.default_rng(seed).standard_normal((2, VOCABULARY), dtype=np.float32)


@EACH_RULE
def test_a_long_row_matches_torch(ops, rule):
    reference = TorchOps("cpu")
    ours, theirs = Row(ops.from_numpy(logits()), 1), Row(reference.from_numpy(logits()), 1)
    np.testing.assert_allclose(ops.probabilities(ours, rule), reference.probabilities(theirs, rule), 1e-4, 1e-9)
    for key in (1, 2**63 + 5):
        (tokens, probs), expected = ops.rank(ours, rule, key, 9, 0.6), reference.rank(theirs, rule, key, 9, 0.6)
        assert (tokens, probs) == (expected[0], pytest.approx(expected[1], abs=1e-4))
        assert ops.rank(ours, rule, key, 1)[0] == tokens[:1]
    tokens, logprobs = reference.logprobs(theirs, 20_000, 5)
    assert ops.logprobs(ours, 20_000, 5) == (tokens, pytest.approx(logprobs, abs=1e-5))


@EACH_RULE
def test_the_bits_ignore_threads_and_other_rows(rule):
    def results(threads, company):
        ops = NativeOps(threads)
        values = ops.from_numpy(logits().round(1))  # Many ties.
        ranked = ops.ranks([(Row(values, 0), rule, 3)] * company + [(Row(values, 1), rule, 7)], 50, 0.6)
        return ranked[-1], ops.probabilities(Row(values, 1), rule).tolist(), ops.logprobs(Row(values, 1), 0, 50)

    assert results(1, 0) == results(3, 0) == results(5, 2)


def test_ties_go_to_the_lower_id_across_pieces():
    ops = NativeOps(3)
    row = Row(ops.from_numpy(np.zeros((1, VOCABULARY), np.float32)), 0)
    assert ops.rank(row, LogitParams(VOCABULARY, temperature=0), 0, 3)[0] == [0, 1, 2]
    for rule in (LogitParams(VOCABULARY, top_k=15_000), LogitParams(VOCABULARY, top_p=0.5)):
        assert ops.probabilities(row, rule).nonzero()[0].tolist() == list(range(15_000))


@EACH_RULE
def test_a_trimmed_row_ranks_as_if_it_were_spread_out(rule):
    ops, values = NativeOps(2), logits(1).round(1)
    ids = np.random.default_rng(2).permutation(VOCABULARY).astype(np.int32)
    kept, added = np.sort(ids[:9000]), np.sort(ids[9000:9100])
    values[1, added] += 3
    pieces = [(0, kept, ops.from_numpy(values[:, kept].copy())), (1, added, ops.from_numpy(values[1:, added].copy()))]
    trimmed = ops.scatter_logits(2, VOCABULARY, pieces)
    whole = ops.from_numpy(ops.to_numpy(trimmed))
    for number in (0, 1):
        (tokens, probs), expected = (ops.rank(Row(each, number), rule, 5, 40, 0.6) for each in (trimmed, whole))
        assert (tokens, probs) == (expected[0], pytest.approx(expected[1], rel=1e-4))
        assert bool(set(tokens) & set(added)) == bool(number)
        np.testing.assert_allclose(*(ops.probabilities(Row(each, number), rule) for each in (trimmed, whole)), 1e-4)
