"""The controller under load, with a fake clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from simulation import FIXED, MACHINES, Clock, simulate
from tiny import outcome

from drafttree import LLM, Speculation
from drafttree.speculation.control.acceptance import AcceptanceStats, RequestAcceptance
from drafttree.speculation.control.controller import Controller, Goodput
from drafttree.speculation.control.costs import PassCost, StepLoad
from drafttree.speculation.draft import DRAFTER, Draft, DraftLimits, Guess

AUTO = Speculation()


def nodes_per_pass(runs):
    return sum(r.stats.drafted_tokens for _, r in runs) / sum(r.stats.decode_passes for _, r in runs)


@pytest.fixture
def start(checkpoint, monkeypatch):
    def start(machine):
        llm = LLM(checkpoint(), checkpoint(disturb=0.006), threads=1)
        return llm, Clock(llm, machine, monkeypatch)

    return start


@pytest.mark.parametrize("name", MACHINES)
def test_latency_is_near_the_best_fixed_choice_at_every_rate(start, name):
    (llm, clock), gains, winners = start(MACHINES[name]), [], set()
    for load in (0.02, 0.3, 0.7, 1.5):
        rate = load * MACHINES[name].free_rows
        runs = {label: simulate(llm, clock, own, rate, 16, 24, 8) for label, own in {**FIXED, "auto": AUTO}.items()}
        assert all([outcome(r) for _, r in own] == [outcome(r) for _, r in runs["plain"]] for own in runs.values())
        latency = {label: np.mean([seconds for seconds, _ in own]) for label, own in runs.items()}
        winners.add(best := min(FIXED, key=latency.get))
        assert latency["auto"] < 1.05 * latency[best], (load, latency)
        gains.append(latency["plain"] / latency["auto"])
    assert max(gains) > 1.4
    assert len(winners) > 1


def test_trees_fall_to_nothing_with_the_load_and_grow_again(start):
    llm, clock = start(MACHINES["narrow"])
    idle, busy, saturated, after = (
        nodes_per_pass(simulate(llm, clock, AUTO, rate, count))
        for rate, count in ((0.1, 3), (2, 12), (1000, 32), (0.1, 3))
    )
    assert idle > busy > 0.2 > saturated
    assert after > 0.8 * idle


def test_guessing_rests_while_it_only_costs_time_and_comes_back():
    controller = Controller(PassCost([1.0, 1.0, 3.0]), None)

    def share_of_steps(chance):
        tried = 0
        for _ in range(600):
            goodput = controller.goodput(1)
            if goodput.backing_off:
                goodput.tick()
            else:
                costs = controller.costs(StepLoad(1), goodput)
                draft = Draft(SimpleNamespace(tokens=[0]), DraftLimits(5), costs)
                draft.add(0, 1, chance)
                controller.choose(costs, goodput, [draft], 0.15)
                tried += 1
        return tried / 600

    assert 0 < share_of_steps(0.01) < 0.1
    share_of_steps(0.6)
    assert share_of_steps(0.6) == 1


def test_one_stall_does_not_put_guessing_to_rest():
    goodput = Goodput()
    for step in range(20):
        goodput.add(2.0, 500.0 if step == 8 else 1.3)
        assert not goodput.backing_off


def test_rows_that_prompts_take_are_not_free():
    controller = Controller(PassCost([1.0] * 8), None)
    assert controller.costs(StepLoad(1), Goodput()).min_path_prob([]) == 0
    assert controller.costs(StepLoad(1, prefill_rows=48), Goodput()).min_path_prob([0.9]) == pytest.approx(1 / 8)


def test_each_request_learns_its_own_acceptance():
    shared, random, guess = AcceptanceStats(), np.random.default_rng(0), Guess(1, 0.6, DRAFTER, 5)
    requests = {0.9: RequestAcceptance(shared), 0.2: RequestAcceptance(shared)}
    for _ in range(400):
        for rate, odds in requests.items():
            draft = Draft(SimpleNamespace(tokens=[0]))
            draft.guesses[0].append(guess)
            odds.observe(draft, [int(random.random() < rate)])
    for rate, odds in requests.items():
        assert odds.accept_prob(guess) == pytest.approx(rate, abs=0.13)
    assert RequestAcceptance(shared).accept_prob(guess) == pytest.approx(0.55, abs=0.06)
