"""The prefix cache: a hit saves work and changes nothing."""

import dataclasses

import numpy as np
import pytest
from driving import make_request, step, submit, with_costs
from scripted import UNTRAINED
from tiny import outcome, pages_in_use, random_tokens, reference_logprobs, reference_model

from drafttree import LLM, SamplingParams, Speculation
from drafttree.speculation import methods

PARAMS = SamplingParams(temperature=0.8, seed=2, max_tokens=20, ignore_eos=True, logprobs=1)
PLAIN, TREE = Speculation("plain"), Speculation("tree", 7)


@pytest.fixture
def cold(pair):
    return pair(prefix_cache=False)


def count_rows(model, monkeypatch):
    rows, forward = [], model.forward

    def counting(feeds, taps=()):
        rows.extend(len(feed.tokens) for feed in feeds)
        return forward(feeds, taps)

    monkeypatch.setattr(model, "forward", counting)
    return rows


@pytest.mark.parametrize("method", UNTRAINED)
def test_a_repeated_prompt_hits_the_cache_and_equals_a_cold_run(llm, cold, method):
    prompt = random_tokens(70, 5)
    llm.reset()
    first, second, expected = (
        with_costs(own, 12, draft_seconds=0.01).generate(prompt, PARAMS, Speculation(method))
        for own in (llm, llm, cold)
    )
    assert second.stats.drafted_tokens > 0 or method in ("plain", "lookup")
    assert [result.stats.cached_tokens for result in (first, second, expected)] == [0, 69, 0]
    assert outcome(first) == outcome(second) == outcome(expected)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_hit_ends_at_the_first_token_that_differs(pair, backend):
    llm, cold = pair(backend=backend, device="cpu"), pair(backend=backend, device="cpu", prefix_cache=False)
    params, text = dataclasses.replace(PARAMS, logprobs=None), random_tokens(100, 1)
    llm.reset()
    llm.generate(text, params, TREE)
    for shared in (0, 1, 31, 32, 33, 64, 99):
        prompt = [*text[:shared], 1, 1]
        result = llm.generate(prompt, params, TREE)
        assert result.stats.cached_tokens == shared
        assert outcome(result) == outcome(cold.generate(prompt, params, PLAIN))


def test_both_models_read_only_the_new_turn(llm, monkeypatch):
    prompt = random_tokens(200, 3)
    prompt += llm.generate(prompt, PARAMS, TREE).token_ids + random_tokens(10, 4)
    target, drafter = (count_rows(model, monkeypatch) for model in llm._runtime.engine.networks)
    assert llm.generate(prompt, PARAMS, TREE).stats.cached_tokens == 219
    assert target[0] == 11
    assert 11 <= drafter[0] == max(drafter) < 20


def test_the_drafter_finds_its_window_of_a_long_chat_again(checkpoint, monkeypatch):
    monkeypatch.setattr(methods, "WINDOW", 64)
    llm, prompt = with_costs(LLM(checkpoint(), checkpoint()), 8, draft_seconds=0.001), random_tokens(300)
    prompt += llm.generate(prompt, PARAMS).token_ids + random_tokens(10, 4)
    rows = count_rows(llm._runtime.engine.networks[1], monkeypatch)
    llm.generate(prompt, PARAMS)
    assert 11 <= max(rows) < 25


def test_requests_that_arrive_together_read_their_common_start_once(llm, cold, monkeypatch):
    prompts = [[*random_tokens(90, 8), token] for token in range(6)]
    llm.reset()
    rows = count_rows(llm._runtime.target, monkeypatch)
    results = llm.generate_batch(prompts, PARAMS, PLAIN)
    assert sum(rows) == 90 + 6 * 20
    assert [outcome(result) for result in results] == [outcome(cold.generate(p, PARAMS, PLAIN)) for p in prompts]


def test_reset_forgets_even_a_request_that_is_running(llm):
    prompt = random_tokens(10, 6)
    stream = llm.stream(prompt, PARAMS)
    next(stream)
    llm.reset()
    expected = list(stream)[-1].result
    again = llm.generate(prompt, PARAMS)
    assert (again.stats.cached_tokens, outcome(again)) == (0, outcome(expected))


def test_idle_prefixes_are_bounded_and_the_oldest_go_first(checkpoint, monkeypatch):
    monkeypatch.setattr("drafttree.runtime.KEPT_TOKENS", 32 * 8)
    monkeypatch.setattr("drafttree.cache.paged.KEPT_TEXTS", 2)
    llm, params = LLM(checkpoint(), None), SamplingParams(max_tokens=1)
    prompts = [[seed, *random_tokens(60, seed)] for seed in range(30)]
    for prompt in prompts:
        llm.generate(prompt, params)
    assert len(llm._runtime.target.cache._pages) <= 10
    assert [llm.generate(prompts[index], params).stats.cached_tokens for index in (-1, -3, 0)] == [60, 60, 0]


def test_random_traffic_under_cache_pressure_equals_cold_runs(pair, cold):
    llm, random, texts = pair(cache_bytes=220_000), np.random.default_rng(0), [random_tokens(120, 9)]
    hits, preemptions = 0, llm._runtime.engine.scheduler.preemptions
    for turn in range(12):
        starts = [texts[index] for index in random.integers(len(texts), size=5)]
        prompts = [text[: random.integers(1, 150)] + random_tokens(random.integers(4), turn) for text in starts]
        params = [dataclasses.replace(PARAMS, seed=seed % 2, max_tokens=random.integers(1, 70)) for seed in range(5)]
        abandoned = llm.stream(prompts[0], PARAMS, TREE)
        next(abandoned)
        results = llm.generate_batch(prompts, params, [TREE, PLAIN, Speculation(), TREE, Speculation("chain")])
        del abandoned
        assert list(map(outcome, results)) == list(map(outcome, cold.generate_batch(prompts, params, PLAIN)))
        assert pages_in_use(llm) == 0
        texts += [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
        hits += sum(result.stats.cached_tokens > 0 for result in results)
    assert hits > 40
    assert llm._runtime.engine.scheduler.preemptions > preemptions
    assert all(
        len(model.cache._pages) <= llm._runtime.engine.scheduler.pages + 3 for model in llm._runtime.engine.networks
    )


def test_prompt_logprobs_are_the_models_own_whatever_is_cached(llm, pair, checkpoint):
    prompt, params = random_tokens(230, 7), dataclasses.replace(PARAMS, prompt_logprobs=2)
    first, second = (llm.generate(prompt, params) for _ in range(2))
    expected = reference_logprobs(reference_model(checkpoint()), prompt)[range(229), prompt[1:]]
    assert np.abs(np.array(first.prompt_logprobs) - expected).mean() < 0.01
    assert [len(top) for top in first.prompt_top_logprobs] == [2] * 229
    crowded = pair(cache_bytes=220_000).generate_batch([prompt[:40], prompt, prompt], params)
    assert outcome(first) == outcome(second) == outcome(crowded[1]) == outcome(crowded[2])
    assert llm.generate([5], params).prompt_logprobs == []


def test_a_long_prompt_does_not_hold_up_a_short_one(checkpoint):
    llm = LLM(checkpoint(max_position_embeddings=4096), None)
    long, short = (submit(llm, make_request(llm, prompt, PARAMS, PLAIN)) for prompt in (random_tokens(2000), [1, 2]))
    for _ in range(2):
        step(llm)
    assert (bool(long), bool(short)) == (False, True)
