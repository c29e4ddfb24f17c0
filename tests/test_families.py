"""Every family, through the one step."""

import dataclasses
import functools
import json
from itertools import product

import numpy as np
import pytest
import torch
from driving import preemptions, with_costs
from scripted import KINDS, run_scripted, scripted
from test_faults import BASE, PLAIN, PROMPT, REJECTING, check_against_plain, check_each_method_once, vary
from test_models import PARENTS, load, path_to
from tiny import END, edited_copy, outcome, pages_in_use, random_tokens, read_text, reference_model

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.models.base import Feed

RECURRENT = ["mamba2", "granitemoehybrid", "qwen3_5_text", "lfm2", "lfm3"]
FAMILIES = ["gpt2", "opt", "t5", "bart", "smollm3", "phi3", "ministral3", "gemma3_text", "gemma4_text", *RECURRENT]
ON_TORCH = [name for name in FAMILIES if name not in ("smollm3", "phi3", "gemma3_text", "lfm2")]  # Those add no op.
TREE = Speculation("tree", 7)
RULES = {"forced_bos_token_id": 9, "forced_eos_token_id": END, "min_length": 12, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def pair_of(checkpoint):
    return functools.cache(
        lambda family, **options: LLM(checkpoint(family), checkpoint(family, disturb=0.01), **options)
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thorough(every=2)
def test_every_method_equals_plain(pair_of, family):
    llm = pair_of(family)
    check_each_method_once(llm, vary(repetition_penalty=1.3))
    assert all(len(llm.generate(PROMPT, BASE, own).token_ids) == 30 for own in REJECTING)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_drafter_equal_to_the_target_guesses_every_sample(checkpoint, family):
    twins = LLM(checkpoint(family), checkpoint(family), weights="int8")
    for speculation in (Speculation("chain", 2), Speculation("tree", 60, 2)):
        assert twins.generate(PROMPT, vary(max_tokens=31), speculation).stats.decode_passes == 10


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *product(FAMILIES, ["native"]),
        ("mamba2", "torch"),
        *(pytest.param(name, "torch", marks=pytest.mark.thorough) for name in ON_TORCH if name != "mamba2"),
    ],
)
def test_a_request_is_the_same_alone_and_crowded_out(pair_of, family, backend, monkeypatch):
    small = with_costs(pair_of(family, backend=backend), 12)
    cold = pair_of(family, backend=backend, prefix_cache=False)
    scheduler, before = small._runtime.engine.scheduler, preemptions(small)
    prompts = [random_tokens(length, length) for length in (1, 2, 33, 200, 64, 7)]
    logprobs = 1 if backend == "native" else None
    params = [vary(seed=n, max_tokens=tokens, logprobs=logprobs) for n, tokens in enumerate((90, 90, 90, 9, 9, 9))]
    alone = [outcome(cold.generate(*own, PLAIN)) for own in zip(prompts, params, strict=True)]
    monkeypatch.setattr(scheduler, "pages", 3 * scheduler.footprint.state_pages + 8)  # The first three outgrow this.
    batch = small.generate_batch(prompts, params, [TREE, Speculation(), Speculation("chain")] * 2)
    assert list(map(outcome, batch)) == alone
    assert preemptions(small) > before
    assert pages_in_use(small) == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thorough(every=3)
def test_a_preempted_request_resumes_with_the_same_tokens(pair_of, family, monkeypatch):
    llm, params = pair_of(family), [vary(seed=seed, max_tokens=70) for seed in range(3)]
    expected = [outcome(llm.generate(PROMPT, own, PLAIN)) for own in params]
    scheduler = llm._runtime.engine.scheduler
    before = scheduler.preemptions
    monkeypatch.setattr(scheduler, "pages", 3 * scheduler.footprint.state_pages + 6)
    results = llm.generate_batch([PROMPT] * 3, params, TREE)
    assert (list(map(outcome, results)), scheduler.preemptions > before) == (expected, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_prefixes_are_reused_where_the_family_allows(pair_of, family):
    llm, cold, text = pair_of(family), pair_of(family, prefix_cache=False), random_tokens(70, 3)
    llm.reset()
    turn = [*text, *llm.generate(text, BASE, TREE).token_ids, 5, 6]
    prompts = [text, turn, [*text[:50], 1, 2], [*text[:50], 2, 1]]
    results = [llm.generate(prompt, BASE, TREE) for prompt in prompts]
    expected = {"t5": [70, 0, 0, 0], "bart": [70, 0, 0, 0], **dict.fromkeys(RECURRENT, (69, 99, 0, 50))}
    assert [result.stats.cached_tokens for result in results] == list(expected.get(family, [69, 99, 50, 50]))
    assert list(map(outcome, results)) == [outcome(cold.generate(prompt, BASE, PLAIN)) for prompt in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_equals_transformers(checkpoint, family):
    folder = checkpoint(family, dtype="float32")
    expected = reference_model(folder).generate(torch.tensor([PROMPT]), max_new_tokens=20, use_cache=False)[0].tolist()
    found = LLM(folder, None).generate(PROMPT, SamplingParams(temperature=0, max_tokens=20)).token_ids
    assert found == expected[1 if family in ("t5", "bart") else len(PROMPT) :]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", RECURRENT)
def test_the_state_after_any_path_equals_plain_decodings(checkpoint, family, backend):
    model, tree = load(checkpoint(family), backend), random_tokens(len(PARENTS), 1)
    compare = (
        np.testing.assert_array_equal
        if backend == "native"
        else functools.partial(np.testing.assert_allclose, atol=1e-4)
    )
    for prompt in (random_tokens(1), random_tokens(9)):  # The first is shorter than the convolution.
        for node in range(-1, len(tree)):
            drafted, stepped = model.open(), model.open()
            read_text(model, drafted, prompt)
            model.forward([Feed(drafted, tree, PARENTS, len(tree))])
            model.commit(drafted, path_to(node))
            for token in [*prompt, *(tree[at] for at in path_to(node))]:
                read_text(model, stepped, [token])
            compare(drafted.recurrent.tolist(), stepped.recurrent.tolist())


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_after_each_step_equals_plain_decodings(pair_of, kind, monkeypatch):
    llm, states = pair_of("granitemoehybrid", prefix_cache=False), {}
    commit = llm._runtime.target.commit

    def check(state, path):
        commit(state, path)
        assert states.setdefault(state.length, state.recurrent.tolist()) == state.recurrent.tolist()

    monkeypatch.setattr(llm._runtime.target, "commit", check)
    answer = llm.generate(PROMPT, BASE, PLAIN).token_ids
    run_scripted(llm, PROMPT, BASE, scripted(kind, answer))
    assert len(states) == 30


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_no_node_has_a_state_of_its_own(checkpoint, backend):
    model = load(checkpoint("mamba2", state_size=128, n_groups=1), backend)
    state = model.open()
    model.forward([Feed(state, [5] * 15, [(node - 1) // 2 for node in range(15)], 15)])
    assert (state.recurrent.bytes - model.state_bytes) / 15 < model.state_bytes / 14


def test_a_recurrent_model_drafts_for_a_transformer_and_back(checkpoint):
    for families in (("llama", "mamba2"), ("mamba2", "llama")):
        check_against_plain(LLM(*map(checkpoint, families)), BASE)


@pytest.mark.parametrize("no_repeat", [1, 2, 3])
def test_an_encoder_decoders_rules_hold_on_every_path(checkpoint, tmp_path, no_repeat):
    rules = RULES | {"no_repeat_ngram_size": no_repeat, "num_beams": 4, "max_length": 40}
    folder = edited_copy(checkpoint("bart", dtype="float32"), tmp_path, "generation_config.json", **rules)
    with pytest.warns(UserWarning, match="Decoding without num_beams=4, which"):
        llm = LLM(folder, checkpoint("bart", disturb=0.01))
    expected = reference_model(folder).generate(torch.tensor([PROMPT]), num_beams=1)[0, 1:].tolist()
    result = check_against_plain(llm, SamplingParams(seed=0))
    assert (result.token_ids, result.finish_reason, len(expected)) == (expected, "length", 39)
    if no_repeat > 1:  # Otherwise the start token bans the end token, which it equals.
        eager = check_against_plain(llm, SamplingParams(seed=0, logit_bias={END: 100}))
        assert (eager.token_ids[0], eager.token_ids.index(END), eager.finish_reason) == (9, 11, "stop")


def test_the_encoder_runs_once_and_retrieval_drafts_from_the_source(pair_of, monkeypatch):
    llm, runs = pair_of("t5"), []
    encode = llm._runtime.target._encode
    monkeypatch.setattr(llm._runtime.target, "_encode", lambda state: (runs.append(state), encode(state)))
    params = [SamplingParams(seed=seed, max_tokens=3, logit_bias={7: 100}) for seed in range(4)]
    results = llm.generate_batch([[3, 7, 7, 7, *random_tokens(250, 4)]] * 4, params, Speculation("lookup", min_match=1))
    assert len(runs) == 1
    assert [(r.stats.prompt_tokens, r.stats.accepted_tokens) for r in results] == [(254, 1)] * 4


@pytest.mark.parametrize("family", ["gpt2", "opt", "bart"])
def test_learned_positions_are_used_to_the_last(pair_of, family):
    llm, params = pair_of(family), vary(max_tokens=None)
    prompt = random_tokens(300 if family == "bart" else 290)
    plain = llm.generate(prompt, params, PLAIN)
    assert (len(plain.token_ids), plain.finish_reason) == (299 if family == "bart" else 10, "length")
    assert outcome(llm.generate(prompt, params, Speculation("tree", 20, 12))) == outcome(plain)
    with pytest.raises(DrafttreeError, match=r"301 tokens.* 300"):
        llm.generate(random_tokens(301))


def test_older_checkpoints_keep_their_rules_in_the_models_config(checkpoint, tmp_path):
    folder, params = edited_copy(checkpoint("bart"), tmp_path, **RULES), SamplingParams(temperature=0, max_tokens=3)
    assert LLM(folder).generate(PROMPT, params).token_ids[0] != 9
    (folder / "generation_config.json").unlink()
    assert LLM(folder).generate(PROMPT, params).token_ids[::2] == [9, END]


def test_what_cannot_work_is_refused(checkpoint, pair_of, tmp_path):
    with pytest.raises(DrafttreeError, match="has no encoder"):
        LLM(checkpoint("t5"), checkpoint())
    with pytest.raises(DrafttreeError, match="does not predict its source"):
        pair_of("t5").generate(PROMPT, dataclasses.replace(BASE, prompt_logprobs=0))
    with pytest.raises(DrafttreeError, match=r"hidden_act='gelu'.*backend='torch'"):
        LLM(edited_copy(checkpoint("granitemoehybrid"), tmp_path, hidden_act="gelu"))


@pytest.mark.parametrize("family", ["granitemoehybrid", "t5"])
@pytest.mark.slow
def test_the_benchmarks_and_the_server_take_any_family(run, checkpoint, family):
    models = "--model", checkpoint(family), "--draft", checkpoint(family, disturb=0.01), "--max-tokens", "6", "--json"
    assert json.loads(run("bench", *models, "--load", "--clients", "3", "--requests", "3")[0])["rows"][1]["tokens"] > 3
    assert (
        json.loads(run("bench", *models, "--quality", "int8", "--every", "6")[0])["versions"]["int8"]["kl_divergence"]
        < 0.05
    )
