"""Faults that speculative decoders are known for. Drafts must never change anything that a user can see."""

import dataclasses
import functools
import json
import math

import pytest
from driving import preemptions, with_costs
from scripted import COUPLED, KINDS, SAMPLED, TRAINED, run_scripted, scripted
from tiny import END, VOCABULARY, edited_copy, outcome, pages_in_use, random_tokens
from training import load_student

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.drafters.foreign import ForeignDrafter
from drafttree.formats.drafter import write_drafter

PLAIN = Speculation("plain")
PROMPT = random_tokens(25)
BASE = SamplingParams(temperature=0.9, seed=5, max_tokens=30, logprobs=2, logit_bias={END: -math.inf})
SPECULATIONS = [Speculation(name) for name in COUPLED] + [Speculation("tree", 40, 12), Speculation("chain", 1)]
SPECULATIONS += [Speculation(draft_model=False), Speculation("rasd", trim=100), Speculation("staged", width=1)]
SPECULATIONS += [Speculation(name, verifier="match") for name in SAMPLED]
REJECTING = [Speculation(name) for name in SAMPLED]
REJECTING += [Speculation("dyspec", threshold=0.05, trim=100), Speculation("rsd-s", verifier="traversal")]
OPTIONS = {
    "greedy": {"temperature": 0},
    "repetition": {"temperature": 0, "repetition_penalty": 1.8},
    "rewarded repetition": {"repetition_penalty": 0.4},
    "presence": {"presence_penalty": -2.5},
    "frequency": {"temperature": 0, "frequency_penalty": -0.7},
    "logit_bias": {"logit_bias": {7: 4.0, 9: 3.5}},
    "min_p": {"min_p": 0.4},
    "top_k and top_p": {"top_k": 20, "top_p": 0.5},
    "min_tokens": {"min_tokens": 9, "logit_bias": {END: 50.0}},
    "ignore_eos": {"ignore_eos": True, "logit_bias": {END: 4.0}},
}


@functools.cache
def _load(*models, **options):
    return with_costs(LLM(*models, **options), 12, draft_seconds=0.01)


def vary(**changes):
    return dataclasses.replace(BASE, **changes)


def speculations_for(llm):
    """Those that verify by matching, and those that reject."""
    kind = llm._runtime.engine.speculator.drafter.kind
    if kind not in TRAINED:
        return SPECULATIONS, REJECTING
    return [Speculation(kind), Speculation(kind, 60, 4, width=20), Speculation()], [Speculation("rsd-s")]


@pytest.fixture(params=["model", *(pytest.param(kind, marks=pytest.mark.thorough(every=5)) for kind in TRAINED)])
def drafter(request, checkpoint, trained):
    """Gives the drafter of each kind for a family."""
    kind = request.param
    return lambda family="llama": trained(kind, family)[0] if kind in TRAINED else checkpoint(family, disturb=0.015)


@pytest.fixture
def pair(checkpoint, drafter):
    return lambda **options: _load(checkpoint(), drafter(), **options)


@pytest.fixture
def llm(pair):
    return pair()


def check_against_plain(llm, params, answer=None, prompt=PROMPT):
    """Runs every scripted drafter and every method, and returns plain decoding's result."""
    coupled, rejecting = speculations_for(llm)
    with_costs(llm, 12, draft_seconds=0.01)
    plain = llm.generate(prompt, params, PLAIN)
    for kind in KINDS if coupled is SPECULATIONS else ():  # They use no drafter, so once is enough.
        result, pieces = run_scripted(llm, prompt, params, scripted(kind, answer or plain.token_ids))
        assert outcome(result) == outcome(plain), kind
        assert "".join(pieces) == plain.text
        assert result.stats.accepted_tokens + result.stats.decode_passes == len(plain.token_ids) - 1
        if kind in ("oracle", "second child"):
            assert result.stats.decode_passes == math.ceil((len(plain.token_ids) - 1) / 7)
    for speculation in coupled + rejecting * (params.temperature == 0):
        chunks = list(llm.stream(prompt, params, speculation))
        assert outcome(chunks[-1].result) == outcome(plain), speculation
        assert "".join(chunk.text for chunk in chunks) == plain.text
        assert [token for chunk in chunks for token in chunk.token_ids] == plain.token_ids
        if speculation.method == "auto" and len(plain.token_ids) > 2:
            assert chunks[-1].result.stats.drafted_tokens > 0, speculation
    assert pages_in_use(llm) == 0
    return plain


def check_each_method_once(llm, params):
    """The methods that match repeat plain decoding's samples, and those that reject repeat its greedy text.

    That is enough for a further family or drafter, since this file crosses every method with every option.
    """
    assert params.temperature > 0
    check_against_plain(llm, params)
    greedy = dataclasses.replace(params, temperature=0)
    plain = outcome(llm.generate(PROMPT, greedy, PLAIN))
    for speculation in [Speculation(), *speculations_for(llm)[1]]:
        assert outcome(llm.generate(PROMPT, greedy, speculation)) == plain, speculation
    assert pages_in_use(llm) == 0


def test_an_end_token_at_every_offset_of_an_accepted_run(llm, monkeypatch):
    params = vary(presence_penalty=100.0)  # No token comes twice.
    answer = llm.generate(PROMPT, params, PLAIN).token_ids
    for offset in range(16):
        monkeypatch.setattr(
            llm._runtime.intake,
            "defaults",
            dataclasses.replace(llm._runtime.intake.defaults, end_tokens={answer[offset]}),
        )
        plain = check_against_plain(llm, params, answer)
        assert (plain.token_ids, plain.finish_reason) == (answer[: offset + 1], "stop")
        assert plain.text == llm._runtime.tokenizer.decode(answer[:offset])
        for limit, reason in ((offset, "length"), (offset + 1, "stop"), (offset + 2, "stop"))[offset == 0 :]:
            limited = dataclasses.replace(params, max_tokens=limit)
            assert run_scripted(llm, PROMPT, limited, scripted("oracle", answer))[0].finish_reason == reason


def test_max_tokens_is_exact(llm):
    answer = llm.generate(PROMPT, BASE, PLAIN).token_ids
    for limit in range(1, 21):
        plain = check_against_plain(llm, vary(max_tokens=limit), answer)
        assert (plain.token_ids, plain.finish_reason) == (answer[:limit], "length")


def test_stop_strings_across_tokens_and_steps(llm):
    letters = dict.fromkeys(llm.encode("abcdefghijklmnopqrstuvwxyz"), 40.0)
    whole = llm.generate(PROMPT, vary(logit_bias=letters), PLAIN)
    for start in range(14):
        stop = whole.text[start : start + 4]
        plain = check_against_plain(llm, vary(logit_bias=letters, stop=[stop, whole.text[:2] + "!"]), whole.token_ids)
        assert (plain.text, plain.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")


def test_the_stream_equals_one_whole_decode(llm):
    plain = check_against_plain(
        llm, vary(logit_bias=dict.fromkeys(llm.encode("éü€"), 30.0), max_tokens=60), prompt="Hi"
    )
    assert plain.text == llm._runtime.tokenizer.decode(plain.token_ids)
    assert set(plain.text) & set("éü")


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_holds_at_every_node(llm, option):
    plain = check_against_plain(llm, vary(**OPTIONS[option]))
    assert plain.token_ids != llm.generate(PROMPT, BASE, PLAIN).token_ids
    assert all(logprob < 0 for logprob in plain.logprobs)
    if option == "min_tokens":
        assert plain.token_ids.index(END) == 9
    if option == "ignore_eos":
        assert END in plain.token_ids[:-1]


@pytest.mark.parametrize("option", ["greedy", "presence", "top_k and top_p"])
@pytest.mark.slow
@pytest.mark.thorough(every=5)
def test_the_torch_back_end_speculates_exactly(pair, option):
    params = vary(**OPTIONS[option], logprobs=None)
    check_against_plain(pair(backend="torch", device="cpu"), params)


def test_a_drafter_equal_to_the_target_guesses_every_sample(checkpoint):
    """Tokens stay right even if the drafter's noise, penalties or cache are wrong. Only acceptance shows it."""
    twins = LLM(checkpoint(), checkpoint(), weights="int8")
    for changes in OPTIONS.values():
        for speculation in (Speculation("chain", 4), Speculation("tree", 200, 2)):
            result = twins.generate(PROMPT, vary(**changes), speculation)
            assert result.stats.decode_passes == math.ceil((len(result.token_ids) - 1) / ((speculation.depth or 4) + 1))


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3}, {"cache_bytes": 220_000}], ids=str)
def test_a_request_is_the_same_alone_and_in_a_batch(llm, pair, options):
    prompts = [random_tokens(length, length) for length in (1, 230, 7, 33, 64, 2, 90, 15, 31, 5)]
    params = [vary(**changes, seed=seed, max_tokens=20 + 9 * seed) for seed, changes in enumerate(OPTIONS.values())]
    speculations = (speculations_for(llm)[0] * len(prompts))[: len(prompts)]
    batch = pair(**options).generate_batch(prompts, params, speculations)
    assert [outcome(r) for r in batch] == [
        outcome(llm.generate(*own, PLAIN)) for own in zip(prompts, params, strict=True)
    ]
    assert sum(result.stats.accepted_tokens > 0 for result in batch) >= 4
    assert pages_in_use(pair(**options)) == 0


def test_preempted_requests_resume_with_the_same_tokens(llm, pair):
    small = pair(cache_bytes=220_000)
    before = preemptions(small)
    params = [vary(seed=seed, max_tokens=200) for seed in range(4)]
    batch = small.generate_batch([PROMPT] * 4, params, Speculation("tree", 7))
    assert preemptions(small) > before
    assert [outcome(result) for result in batch] == [outcome(llm.generate(PROMPT, own, PLAIN)) for own in params]


@pytest.mark.parametrize(("target", "draft"), [(VOCABULARY, 400), (400, VOCABULARY)])
def test_differently_padded_vocabularies_pair_up(checkpoint, target, draft):
    llm = LLM(checkpoint(vocab_size=target), checkpoint(vocab_size=draft))
    plain = check_against_plain(llm, vary(temperature=2.0, repetition_penalty=1.2))
    assert (max(plain.token_ids) >= VOCABULARY) == (target > VOCABULARY)


def test_another_tokenizer_of_the_same_size_is_translated_or_refused(checkpoint):
    assert isinstance(LLM(checkpoint(), checkpoint(reverse=True))._runtime.resources.drafter, ForeignDrafter)
    with pytest.raises(DrafttreeError, match=r"another tokenizer.*token 2 is '!'"):
        LLM(checkpoint("t5"), checkpoint("t5", reverse=True))


@pytest.mark.parametrize("limit", [10, 26, 27, 40])
def test_a_request_outgrows_the_drafters_context(checkpoint, tmp_path, limit):
    llm = LLM(checkpoint(), edited_copy(checkpoint(), tmp_path, max_position_embeddings=limit))
    assert len(check_against_plain(llm, BASE).token_ids) == 30


def test_a_tree_stops_at_the_end_of_the_targets_context(llm, pair):
    short, answer = pair(max_context=40), llm.generate(PROMPT, BASE, PLAIN).token_ids
    with pytest.raises(DrafttreeError, match=r"40 tokens.*max_context allows 40"):
        short.generate(random_tokens(40))
    plain = check_against_plain(short, vary(max_tokens=None), answer)
    assert (plain.token_ids, plain.finish_reason) == (answer[:15], "length")
    assert len(short.generate(random_tokens(39), BASE).token_ids) == 1


def test_a_tree_larger_than_the_sliding_window(checkpoint, drafter, tmp_path):
    """Mistral is Llama with a window, so the same drafters suit it."""

    def windowed(folder, name):
        is_model = (folder / "tokenizer.json").exists()
        return edited_copy(folder, tmp_path / name, model_type="mistral", sliding_window=4) if is_model else folder

    llm = LLM(windowed(checkpoint(), "target"), windowed(drafter(), "drafter"))
    assert llm._runtime.target.parts.layers[0].blocks[0].options.window == 4
    assert len(check_against_plain(llm, vary(max_tokens=70)).token_ids) == 70


@pytest.mark.parametrize("kind", TRAINED)
def test_rejected_guesses_of_a_trained_drafter_leave_no_trace_in_a_recurrent_state(checkpoint, tmp_path, kind):
    student, _ = load_student(checkpoint("mamba2"), kind, tmp_path)
    write_drafter(tmp_path, student.head_config, student.export())
    llm, params = LLM(checkpoint("mamba2"), tmp_path), vary(temperature=2.0)
    check_against_plain(llm, params)
    stats = llm.generate(PROMPT, params, Speculation(kind, 12)).stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.cached_tokens == len(PROMPT) - 1


def test_a_schema_holds_inside_accepted_runs(llm):
    schema = {"type": "array", "prefixItems": [{"enum": ["abc", "abd", "x"]}, {"type": "boolean"}], "maxItems": 2}
    for seed in range(3):
        params = vary(response_format=schema | {"minItems": 2}, seed=seed, logit_bias=None, max_tokens=60)
        plain = llm.generate(PROMPT, params, PLAIN)
        assert json.loads(plain.text)[0] in ("abc", "abd", "x")
        results = [llm.generate(PROMPT, params, speculation) for speculation in speculations_for(llm)[0]]
        assert all(outcome(result) == outcome(plain) for result in results)
        assert max(result.stats.tokens_per_pass for result in results) > 2


@pytest.mark.parametrize("kind", TRAINED)
def test_auto_leaves_a_trained_drafter_idle_until_it_pays(checkpoint, trained, kind):
    params, rates = vary(temperature=0.5, max_tokens=200), []
    for draft_seconds in (0.01, 2.0):
        llm = with_costs(LLM(checkpoint(), trained(kind)[0]), 8, draft_seconds)
        stats = llm.generate(PROMPT, params).stats
        rates.append(stats.draft_passes / stats.decode_passes)
    assert rates[0] > 0.8 and rates[1] < 0.05
