"""Penalties and logit_bias: the same bits as their definition, at a cost per node that the text does not raise."""

import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from drafttree import SamplingParams
from drafttree.backends.native import NativeOps
from drafttree.backends.ops import LogitParams, Row
from drafttree.backends.torch.ops import TorchOps
from drafttree.sampling.sampler import Sampler

GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
END = 5


def defined_scores(logits, params, prompt, output):
    """Each token's bias is summed in double precision, rounded to float32, and added once."""
    scores = logits.copy()
    penalty = np.float32(params.repetition_penalty)
    for token in {*prompt, *output}:
        scores[token] = scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
    biases = dict(params.logit_bias or {})
    for token, count in Counter(output).items():
        biases[token] = biases.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
    if len(output) < params.min_tokens:
        biases[END] = -math.inf
    for token, bias in biases.items():
        scores[token] += np.float32(bias)
    return {token: score for token, score in enumerate(scores.tolist()) if score > -math.inf}


@pytest.mark.parametrize("backend", [NativeOps, lambda: TorchOps("cpu")], ids=["native", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.7},
        {"frequency_penalty": -0.1, "min_tokens": 20},
        {"logit_bias": {1: 0.1, END: 3}, "min_tokens": 20},
        {
            "repetition_penalty": 0.9,
            "presence_penalty": 0.3,
            "frequency_penalty": 0.1,
            "logit_bias": {token: token / 7 for token in range(0, 30, 2)} | {3: -math.inf, END: 1e-3},
            "min_tokens": 20,
        },
    ],
    ids="+".join,
)
def test_each_node_has_the_exact_scores_of_its_own_path(backend, options):
    ops = backend()
    random = np.random.default_rng(0)
    params = SamplingParams(**GREEDY | options)
    source, prompt = [28, 29], [1, 2, 2]
    sampler = Sampler(ops, params, source + prompt, 30, frozenset([END]), len(source))
    output = []
    for token in random.integers(0, 25, 40).tolist():
        logits = random.normal(0, 2, (1, 30)).astype(np.float32)
        row = Row(ops.from_numpy(logits), 0)
        paths = [random.integers(0, 30, depth).tolist() for depth in (6, 0, 1, 3)]
        for path, ranking in zip(paths, sampler.ranks([(row, path) for path in paths], 30), strict=True):
            assert dict(zip(*ranking, strict=True)) == defined_scores(logits[0], params, prompt, output + path)
        sampler.append(token)
        output.append(token)


@pytest.mark.parametrize(
    ("options", "prompt_length", "output_length"),
    [
        ({"repetition_penalty": 1.1}, 1, 4000),
        ({"repetition_penalty": 1.1}, 4000, 1),
        ({"presence_penalty": 0.5}, 1, 4000),
        ({"frequency_penalty": 0.5}, 1, 4000),
        ({"logit_bias": dict.fromkeys(range(4000), 0.5)}, 1, 1),
    ],
    ids=["repetition", "long prompt", "presence", "frequency", "logit_bias"],
)
def test_a_node_builds_nothing_for_each_token_of_the_text(options, prompt_length, output_length):
    ops = NativeOps(1)
    sampler = Sampler(ops, SamplingParams(**GREEDY | options), range(prompt_length), 5000, frozenset())
    for token in range(output_length):
        sampler.append(token)
    row = Row(ops.from_numpy(np.zeros((1, 5000), np.float32)), 0)
    sampler.sample(row, ())
    tracemalloc.start()
    try:
        sampler.sample(row, (7, 4500, 7))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4000  # Under a byte for each token.


@pytest.mark.parametrize(
    ("repeated", "biased", "biases"), [([8], [], []), ([-1], [], []), ([], [8], [1.0]), ([], [1, 2], [1.0])]
)
def test_the_kernels_refuse_shared_penalties_that_do_not_fit(repeated, biased, biases):
    ops = NativeOps(1)
    shared = np.array(repeated, np.int32), np.array(biased, np.int32), np.array(biases, np.float32)
    with pytest.raises(ValueError):
        ops.rank(Row(ops.from_numpy(np.zeros((1, 8), np.float32)), 0), LogitParams(8, shared=shared), 0, 1)
