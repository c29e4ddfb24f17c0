"""Sizing trees, on made-up costs. Nothing here reads a clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from driving import FixedCost, with_costs
from tiny import outcome, pages_in_use, random_tokens

from drafttree import LLM, SamplingParams, Speculation
from drafttree.backends.ops import Limits
from drafttree.speculation import methods
from drafttree.speculation.control.controller import Controller, Goodput
from drafttree.speculation.control.costs import PassCost, StepLoad
from drafttree.speculation.draft import Draft, DraftLimits


def run(llm, requests=1):
    params = [SamplingParams(seed=seed, temperature=0.3, max_tokens=300, ignore_eos=True) for seed in range(requests)]
    return llm.generate_batch([random_tokens(5)] * requests, params)[0].stats


def test_trees_fill_the_rows_that_are_free(checkpoint):
    nodes = {}
    for free_rows in (1, 6, 24):
        stats = run(with_costs(LLM(checkpoint(), checkpoint(disturb=0.015)), free_rows))
        nodes[free_rows] = stats.drafted_tokens / stats.decode_passes
    assert nodes[1] == 0
    assert 4 < nodes[6] < 6
    assert 15 < nodes[24] < 24


def test_trees_shrink_in_a_batch(checkpoint):
    stats = run(with_costs(LLM(checkpoint(), checkpoint(disturb=0.015)), 24), requests=8)
    assert 1 < stats.drafted_tokens / stats.decode_passes < 4


def test_a_useless_drafter_is_left_idle(checkpoint):
    llm = with_costs(LLM(checkpoint(), checkpoint(seed=9)), 4, draft_seconds=0.1)
    run(llm)
    stats = run(llm)
    assert 0 < stats.draft_passes < 0.15 * stats.decode_passes


def test_the_choice_beats_every_other_split(monkeypatch):
    monkeypatch.setattr(
        "drafttree.speculation.control.controller.PERSISTENCE", 0.0
    )  # So that the price is known beforehand.
    random = np.random.default_rng(0)
    for _ in range(30):
        controller = Controller(PassCost(np.cumsum(random.choice([0.01, 0.4], 12)).tolist()), None)
        prices = controller.costs(StepLoad(2), Goodput())
        drafts = [Draft(SimpleNamespace(tokens=[0]), DraftLimits(5), costs=prices) for _ in range(2)]
        for draft in drafts:
            for token in range(5):
                draft.add(random.integers(token + 1), token, random.random())

        def profit(choice, drafts=drafts, prices=prices):
            tokens = sum(draft.path_probs[node] for draft, nodes in zip(drafts, choice, strict=True) for node in nodes)
            return tokens - prices.tokens_per_second * prices.verify_seconds(sum(map(len, choice)))

        best = max(profit([drafts[0].best()[:i], drafts[1].best()[:j]]) for i in range(6) for j in range(6))
        assert profit(controller.choose(prices, Goodput(), drafts, 0.0)) == pytest.approx(best)


def test_costs_are_measured_and_then_follow_real_passes():
    def probe(rows, context):
        return max(0.1, 0.02 * rows) + 1e-6 * rows * context

    ops = SimpleNamespace(limits=Limits())
    cost = PassCost.measure(SimpleNamespace(ops=ops, probe=probe, token_bytes=1, pass_bytes=10**9, sparsity=None))
    for rows, context in ((1, 0), (5, 0), (11, 500), (200, 3000)):
        assert cost.seconds(rows, 1, context) == pytest.approx(probe(rows, context))
    for _ in range(50):
        cost.observe(4, 1, 0, 0.15)
    assert cost.seconds(4, 1, 0) == pytest.approx(0.15, rel=0.01)
    assert cost.seconds(8, 1, 0) == pytest.approx(0.24, rel=0.1)


def test_a_drafter_that_becomes_useful_is_noticed(checkpoint):
    llm = with_costs(LLM(checkpoint(), checkpoint(seed=9)), 4, draft_seconds=0.1)
    run(llm)
    better = with_costs(LLM(checkpoint(), checkpoint(disturb=0.005)), 4, draft_seconds=0.1)
    vars(better._runtime.resources.acceptance).update(vars(llm._runtime.resources.acceptance))
    assert max(run(better).tokens_per_pass for _ in range(2)) > 2


def test_recycling_drafts_where_retrieval_finds_nothing_new(checkpoint):
    llm = with_costs(LLM(checkpoint(), None), 16)
    params = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    with_recycling, without = (
        llm.generate(random_tokens(5), params, own).stats
        for own in (Speculation(), Speculation("lookup", 15, min_match=1))
    )
    assert with_recycling.tokens_per_pass > 1.05 * without.tokens_per_pass


def test_the_drafter_keeps_to_its_window(checkpoint, monkeypatch):
    monkeypatch.setattr(methods, "WINDOW", 32)
    llm, prompt = with_costs(LLM(checkpoint(), checkpoint()), 8, draft_seconds=0.001), random_tokens(200)
    model, held, read = llm._runtime.engine.networks[1], [], []
    hidden = model.forward

    def spy(feeds):
        held.append(feeds[0].state.length)
        read.extend(feeds[0].tokens)
        return hidden(feeds)

    monkeypatch.setattr(model, "forward", spy)
    params = SamplingParams(temperature=1, seed=0, max_tokens=250, ignore_eos=True, logprobs=0)
    drafted = llm.generate(prompt, params)
    assert outcome(drafted) == outcome(llm.generate(prompt, params, Speculation("plain")))
    assert read[:31] == prompt[:2] + prompt[-29:]
    assert 64 < max(held) <= 96
    assert held.count(2) >= 3  # Each start reads on from the opening, which the later ones find in the cache.
    assert pages_in_use(llm) == 0


def test_nothing_but_the_targets_prefill_precedes_the_first_token(checkpoint, monkeypatch):
    llm = LLM(checkpoint(), checkpoint())
    for model, name in zip(llm._runtime.engine.networks, ("probe", "forward"), strict=True):
        monkeypatch.setattr(model, name, None)
    assert len(next(llm.stream(random_tokens(300), SamplingParams(seed=0))).token_ids) == 1


@pytest.mark.parametrize(("max_tokens", "drafts"), [(5, False), (200, True)])
def test_the_drafter_skips_a_long_prompt_with_a_short_answer(checkpoint, max_tokens, drafts):
    llm = with_costs(LLM(checkpoint(), checkpoint()), 4)
    llm._runtime.engine.speculator.controller.drafter = FixedCost(0.05, 1)
    stats = llm.generate(random_tokens(200), SamplingParams(seed=0, max_tokens=max_tokens, ignore_eos=True)).stats
    assert (stats.draft_passes > 0) == drafts
