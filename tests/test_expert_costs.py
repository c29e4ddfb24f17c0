"""What a sparse model's rows cost, and the trees that `auto` makes of that."""

import random
import time
from types import SimpleNamespace

import pytest
from test_models import load
from tiny import VOCABULARY, outcome, random_tokens, read_text

from drafttree import LLM, SamplingParams, Speculation
from drafttree.speculation.control.acceptance import AcceptanceStats, RequestAcceptance
from drafttree.speculation.control.costs import PassCost
from drafttree.speculation.control.spread import SpreadForecast
from drafttree.speculation.draft import Draft, DraftLimits, Guess
from drafttree.speculation.policies.fusion import Fusion

PLAIN = Speculation("plain")
PROMPT = random_tokens(5)


@pytest.fixture
def sparse(checkpoint):
    return lambda experts=32, active=2: checkpoint("qwen3_moe", num_experts=experts, num_experts_per_tok=active)


def sparsity_of(experts, active):
    return SimpleNamespace(full_spread=experts / active, row_bytes=400, last_spread=1.0)


def independent_spread(rows, full_spread=32):
    return full_spread * (1 - (1 - 1 / full_spread) ** rows)


def test_a_pass_reports_its_spread(sparse):
    model, spreads = load(sparse(8, 2)), []
    for tokens in (
        random_tokens(3),
        [5],
        random_tokens(200),
        [5] * 4,
    ):  # Recorded, replayed, run from Python, replayed.
        read_text(model, model.open(), tokens)
        spreads.append(model.sparsity.last_spread)
    assert 1 < spreads[0] <= 3
    assert spreads[1:] == [1, 4, 1]
    assert model.sparsity.full_spread == 4


def test_a_probes_rows_share_all_of_their_experts(sparse):
    model = load(sparse())
    for rows, context in [(1, 0), (12, 0), (6, 100)]:
        model.sparsity.begin_pass()
        model.probe(rows, context)
        model.sparsity.end_pass()
        assert model.sparsity.last_spread == 1


def test_the_forecast_starts_from_the_published_overlap():
    forecast = SpreadForecast(sparsity_of(256, 8))
    assert forecast.expected(1, 1) == pytest.approx(1)
    assert forecast.expected(2, 1) == pytest.approx(2 - 0.38, abs=0.02)
    assert forecast.expected(4, 1) == pytest.approx(2.5, abs=0.15)
    assert forecast.expected(8, 8) == pytest.approx(7.2, abs=0.05)  # Separate texts are independent.
    assert forecast.expected(10**5, 1) == pytest.approx(32)


@pytest.mark.parametrize(("across", "within"), [(1.0, 0.2), (0.5, 1.0), (0.0, 0.0)])
def test_the_forecast_learns_for_sizes_that_it_has_not_seen(across, within):
    sparsity = sparsity_of(256, 8)
    forecast = SpreadForecast(sparsity)

    def spread(rows, sequences):
        return independent_spread(sequences**across * (rows / sequences) ** within)

    for rows, sequences in [(1, 1), (3, 1), (2, 2), (8, 4)] * 20:
        sparsity.last_spread = spread(rows, sequences)
        forecast.observe(rows, sequences)
    for rows, sequences in [(9, 1), (6, 6), (30, 3)]:
        assert forecast.expected(rows, sequences) == pytest.approx(spread(rows, sequences), rel=0.02)


@pytest.mark.parametrize(("seen", "limit"), [(2.0, independent_spread(16)), (0.5, 1.0)])
def test_the_forecast_stays_between_twins_and_independent_rows(seen, limit):
    """A pass can read less than one row's experts, if its last layers skip rows."""
    sparsity = sparsity_of(256, 8)
    forecast, sparsity.last_spread = SpreadForecast(sparsity), seen
    for _ in range(200):
        forecast.observe(2, 1)
        forecast.observe(2, 2)
    assert [forecast.expected(16, 1), forecast.expected(16, 16)] == pytest.approx([limit, limit])


def test_rows_add_no_experts_where_each_takes_all():
    forecast = SpreadForecast(sparsity_of(4, 4))
    forecast.observe(5, 1)
    assert forecast.expected(9, 2) == 1


def test_further_experts_cost_their_part_of_the_reading():
    """One row takes 0.9 to read and 0.1 to multiply. Experts are 400 of its 1,000 bytes."""
    cost = PassCost([1.0, 1.1, 1.2, 1.3])
    cost.add_experts(sparsity_of(256, 8), 1000)
    assert cost.seconds(1, 1, 0) == pytest.approx(1)
    assert cost.seconds(4, 4, 0) == pytest.approx(1.3 + 0.9 * 0.4 * (independent_spread(4) - 1))
    assert 1.3 < cost.seconds(4, 1, 0) < cost.seconds(4, 4, 0)


@pytest.mark.parametrize("sparse_part", ["target", "drafter"])
def test_experts_are_priced_in_whichever_model_has_them(sparse, checkpoint, monkeypatch, sparse_part):
    models = {"target": checkpoint(), "drafter": checkpoint()} | {sparse_part: sparse()}
    llm = LLM(*models.values(), threads=1)
    for network in llm._runtime.engine.networks:
        monkeypatch.setattr(network, "probe", lambda rows, context: 1.0)
    monkeypatch.setattr(PassCost, "observe", lambda *_: None)
    llm.generate(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True))
    for part in models:
        cost = getattr(llm._runtime.engine.speculator.controller, part)
        assert (cost.seconds(8, 1, 0) > 1.5 * cost.seconds(1, 1, 0)) == (part == sparse_part)


def test_cheap_routing_is_not_taken_for_a_quick_machine():
    sparsity, cost = sparsity_of(256, 8), PassCost([1.0] * 16)
    cost.add_experts(sparsity, 1000)
    assert cost.seconds(16, 1, 0) > 3
    for _ in range(60):  # Each pass's rows share all of their experts.
        cost.observe(3, 1, 0, 1.0)
    assert [cost.seconds(rows, 1, 0) for rows in (1, 16)] == pytest.approx([1, 1], rel=0.08)


@pytest.mark.parametrize(
    ("experts", "active", "chunks"), [(4, 2, [192, 192, 116]), (16, 2, [384, 116]), (32, 2, [480, 20])]
)
def test_a_sparser_model_reads_a_prompt_in_larger_chunks(sparse, monkeypatch, experts, active, chunks):
    llm, rows = LLM(sparse(experts, active), None, threads=1), []
    model = llm._runtime.target

    def forward(feeds, taps=(), run=model.forward):
        rows.append(len(feeds[0].tokens))
        return run(feeds, taps)

    monkeypatch.setattr(model, "forward", forward)
    llm.generate(random_tokens(500), SamplingParams(max_tokens=1), PLAIN)
    assert rows == chunks


def test_a_requests_luck_counts_once():
    """Twice would make a few right guesses look certain, and a long chain of them reads many experts."""
    guess, shared = Guess(1, 0.4, "own", 0), AcceptanceStats()
    proposer, acceptance = SimpleNamespace(name="own", guess=lambda text, path: [guess]), RequestAcceptance(shared)

    def drafted(acceptance):
        draft = Draft(SimpleNamespace(tokens=[0], constraint=None, end_tokens=()), DraftLimits(1, 1))
        Fusion(draft, [proposer], acceptance).expand_best_first()
        return draft

    lucky = drafted(acceptance)
    for token in (1, 1, 1, 0):
        acceptance.observe(lucky, [token])
    acceptance.overall = AcceptanceStats()  # Only the request's own counts are left.
    assert 0.4 < acceptance.accept_prob(guess) == pytest.approx(drafted(acceptance).path_probs[1])


class Scripted:
    """Guesses `answer`, and is right at `rate`, though it always claims 60%."""

    answer, rate = (), 0.0

    def __init__(self, setup):
        pass

    def guess(self, text, path):
        position = len(text) + len(path) - len(PROMPT)
        is_wrong = random.Random(position).random() >= self.rate
        return {(self.answer[position] + is_wrong) % VOCABULARY: 0.6}


def simulate_clock(model, row_seconds, monkeypatch):
    """A pass takes 1 to read one row's weights, more for each further expert that it reads, and `row_seconds`."""
    clock, sparsity = SimpleNamespace(now=0.0), model.sparsity

    def forward(feeds, taps=(), run=model.forward):
        output = run(feeds, taps)
        clock.now += 1 + (sparsity.last_spread - 1) * sparsity.row_bytes / model.pass_bytes
        clock.now += row_seconds * sum(len(feed.tokens) for feed in feeds)
        return output

    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(model, "forward", forward)
    monkeypatch.setattr(model, "probe", lambda rows, context: 1 + row_seconds * rows)
    monkeypatch.setattr(model, "token_bytes", 0)


@pytest.mark.parametrize(("rate", "least_speedup", "budgets"), [(0, 0.97, ()), (0.5, 1, (1, 2)), (0.8, 1.3, (2, 3, 4))])
def test_auto_is_near_the_best_fixed_chain(sparse, monkeypatch, rate, least_speedup, budgets):
    llm, method = LLM(sparse(), None, threads=1), f"{__name__}:Scripted"
    simulate_clock(llm._runtime.target, 0.05, monkeypatch)
    params = SamplingParams(seed=0, max_tokens=480, ignore_eos=True)
    plain = llm.generate(PROMPT, params, PLAIN)
    monkeypatch.setattr(Scripted, "answer", plain.token_ids)
    monkeypatch.setattr(Scripted, "rate", rate)
    first, auto, *chains = (llm.generate(PROMPT, params, Speculation(method, size)) for size in (None, None, *budgets))
    assert outcome(first) == outcome(auto) == outcome(plain)
    assert plain.stats.decode_seconds / first.stats.decode_seconds > least_speedup
    # The first request has also had to learn that the drafter's claim is wrong.
    assert auto.stats.decode_seconds < 1.05 * min(run.stats.decode_seconds for run in (plain, *chains))
