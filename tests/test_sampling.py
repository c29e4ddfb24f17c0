"""Sampling against exact probabilities, and each option against its definition."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scripted import SAMPLED
from tiny import p_value, random_tokens, reference_logprobs, reference_model

from drafttree import LLM, SamplingParams, Speculation
from drafttree.backends.ops import LogitParams, Row
from drafttree.sampling.sampler import Sampler, noise_key


@pytest.mark.parametrize(
    "speculation",
    [
        *(Speculation(name, 4, 2) for name in ("plain", "tree", *SAMPLED)),
        Speculation("rsd-s", 4, 2, verifier="traversal", draft_temperature=3.0),
        Speculation("rsd-c", 4, 2, trim=25),  # The drafter cannot propose token 30.
    ],
    ids=lambda own: f"{own.method}-{own.verifier}-{own.trim}",
)
@pytest.mark.slow
@pytest.mark.thorough(every=3)
def test_sampled_texts_follow_the_targets_distribution(checkpoint, speculation):
    folder, prompt, allowed, temperature = checkpoint(dtype="float32"), random_tokens(4), [10, 20, 30], 1.3
    reference, texts = reference_model(folder), list(itertools.product(allowed, repeat=4))
    logprobs = {text: reference_logprobs(reference, [*prompt, *text])[-5:-1, allowed] for text in texts}

    def probability(text, temperature):
        steps = torch.tensor(logprobs[text] / temperature).softmax(1)
        return math.prod(float(steps[i, allowed.index(token)]) for i, token in enumerate(text))

    bias = dict.fromkeys(allowed, 60.0)
    params = [SamplingParams(temperature=temperature, seed=seed, max_tokens=4, logit_bias=bias) for seed in range(2500)]
    results = LLM(folder, checkpoint(seed=1)).generate_batch([prompt] * len(params), params, speculation)
    drawn = Counter(tuple(result.token_ids) for result in results)
    counts = [drawn[text] for text in texts]
    assert sum(counts) == len(params)
    assert p_value(counts, [probability(text, temperature) for text in texts]) > 1e-3
    assert p_value(counts, [probability(text, 1.0) for text in texts]) < 1e-6  # The test can tell.


def test_noise_is_fair_over_a_wide_vocabulary(ops):
    logits = np.random.default_rng(0).normal(0, 1.5, (1, 700)).astype(np.float32)
    row, rule = Row(ops.from_numpy(logits), 0), LogitParams(700, temperature=0.8)
    drawn = [ops.rank(row, rule, noise_key(7, position), 1)[0][0] for position in range(20000)]
    assert p_value(np.bincount(drawn, minlength=700), np.exp(logits[0] / 0.8)) > 1e-3


def test_the_noise_never_changes(ops):
    """Users keep seeds, and expect their texts back."""
    row = Row(ops.from_numpy(np.zeros((1, 1000), np.float32)), 0)
    assert ops.rank(row, LogitParams(1000), noise_key(1, 2), 4)[0] == [84, 202, 423, 445]


def test_options_mean_what_they_do_in_transformers_and_the_openai_api(ops):
    logits = np.random.default_rng(1).normal(0, 2, (1, 100)).astype(np.float32)
    top = np.argsort(-logits[0]).tolist()
    prompt, generated, path = [top[0], top[-1]], [top[1], top[2], top[1]], [top[3], top[1]]
    params = SamplingParams(
        temperature=0.7,
        top_k=30,
        top_p=0.9,
        min_p=0.02,
        repetition_penalty=1.1,
        presence_penalty=0.2,
        frequency_penalty=0.1,
        logit_bias={top[50]: 4.0},
        min_tokens=6,
    )
    sampler = Sampler(ops, params, prompt, 100, frozenset([top[4]]))
    for token in generated:
        sampler.append(token)

    text = torch.tensor([prompt + generated + path])
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.1)(text, torch.tensor(logits))
    counts = torch.bincount(text[0, 2:], minlength=100)
    scores -= 0.2 * (counts > 0) + 0.1 * counts
    scores[0, top[50]] += 4
    scores[0, top[4]] = -math.inf
    for name, value in (("Temperature", 0.7), ("TopK", 30), ("TopP", 0.9), ("MinP", 0.02)):
        scores = getattr(transformers, f"{name}LogitsWarper")(value)(text, scores)
    found = ops.probabilities(Row(ops.from_numpy(logits), 0), sampler.rule(path))
    np.testing.assert_allclose(found, scores.softmax(1)[0], atol=1e-6)


def test_logprobs_are_the_models_own(checkpoint):
    folder, prompt = checkpoint(dtype="float32"), random_tokens(9)
    params = SamplingParams(temperature=0.5, seed=1, max_tokens=12, repetition_penalty=2.0, logprobs=3)
    result = LLM(folder, folder).generate(prompt, params, Speculation("tree"))
    expected = reference_logprobs(reference_model(folder), prompt + result.token_ids)[len(prompt) - 1 : -1]
    assert result.logprobs == pytest.approx(expected[range(len(expected)), result.token_ids], abs=1e-3)
    for top, row in zip(result.top_logprobs, expected, strict=True):
        assert top == pytest.approx({token: row[token] for token in np.argsort(-row)[:3]}, abs=1e-3)


@pytest.mark.parametrize("seed", [None, -1])
def test_a_request_without_a_seed_reports_one_that_repeats_it(llm, seed):
    first, second = (llm.generate("Hi", SamplingParams(max_tokens=20, min_tokens=20, seed=seed)) for _ in range(2))
    again = llm.generate("Hi", SamplingParams(max_tokens=20, min_tokens=20, seed=first.seed))
    assert again.token_ids == first.token_ids != second.token_ids
