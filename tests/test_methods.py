"""The methods in the engine: their shapes, their settings, and what each is meant to gain."""

import dataclasses
import math

import pytest
from driving import chunks_of, make_request, preemptions, with_costs
from scripted import SAMPLED, UNTRAINED
from tiny import END, outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.speculation import shapes
from drafttree.speculation.methods import METHODS

PROMPT = random_tokens(20)
PARAMS = SamplingParams(temperature=0.7, seed=2, max_tokens=60, ignore_eos=True)
GREEDY = dataclasses.replace(PARAMS, temperature=0)
LOOPING = dataclasses.replace(GREEDY, max_tokens=150, logit_bias=dict.fromkeys(range(40, 44), 30.0))


@pytest.mark.parametrize("method", [name for name in UNTRAINED if name != "plain"])
@pytest.mark.parametrize(("budget", "depth"), [(None, None), (1, None), (7, None), (None, 3), (9, 2), (2, 5)])
@pytest.mark.thorough(every=4)
def test_budget_and_depth_alone_pick_a_shape_within_them(llm, method, budget, depth):
    with_costs(llm, 12, draft_seconds=0.01)
    chunks = list(llm.stream(PROMPT, dataclasses.replace(LOOPING, max_tokens=40), Speculation(method, budget, depth)))
    stats = chunks[-1].result.stats
    assert stats.drafted_tokens <= (budget or math.inf) * stats.decode_passes
    assert max(len(chunk.token_ids) for chunk in chunks) <= 1 + (depth or math.inf)
    assert stats.accepted_tokens > 0


def test_default_shapes():
    assert [shapes.branching(Speculation(budget=n)) for n in (1, 6, 10, 14, 30)] == [
        [1],
        [2, 2],
        [2, 2, 1],
        [2] * 3,
        [2] * 4,
    ]
    assert shapes.branching(Speculation(depth=3)) == [2, 2, 2]
    assert [shapes.rectangle(Speculation(budget=n)) for n in (1, 6, 10, 21)] == [(1, 1), (2, 3), (2, 5), (3, 7)]
    assert shapes.rectangle(Speculation(budget=12, depth=3)) == (4, 3)


@pytest.mark.parametrize(
    ("speculation", "pattern"),
    [
        (Speculation("tree", verifier="rrs"), "would bias.*drawn at random"),
        (Speculation("lookup", verifier="traversal"), "would bias"),
        (Speculation("auto", verifier="kseq"), "would bias"),
        (Speculation("rsd-s", verifier="kseq"), "would bias.*drawn independently"),
        (Speculation("sd", verifier="vote"), "'vote'"),
        (Speculation("tree", threshold=0.1), "no setting threshold.*dyspec"),
        (Speculation("rsd-c", 5, branching=[2, 2]), "6 nodes.*budget is 5"),
        (Speculation("rsd-c", branching=[100, 100]), "10100 nodes"),
        (Speculation("spectr", 4, width=5), "width 5"),
    ],
)
def test_bad_pairings_and_settings_are_refused(llm, speculation, pattern):
    with pytest.raises(DrafttreeError, match=pattern):
        llm.generate(PROMPT, PARAMS, speculation)


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 220_000}], ids=["roomy", "preempted"])
def test_a_seed_repeats_a_sampled_run_alone_and_in_a_batch(llm, pair, options):
    speculations = [Speculation(name, trim=trim) for name in SAMPLED for trim in (None, 200)]
    params = [dataclasses.replace(PARAMS, seed=seed, max_tokens=120, logprobs=1) for seed in range(len(speculations))]
    before = preemptions(pair(**options))
    batch = pair(**options).generate_batch([PROMPT] * len(params), params, speculations)
    assert (preemptions(pair(**options)) > before) == bool(options)
    alone = [llm.generate(PROMPT, *own) for own in zip(params, speculations, strict=True)]
    assert list(map(outcome, batch)) == list(map(outcome, alone))
    assert pages_in_use(pair(**options)) == 0


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("method", SAMPLED)
def test_sampled_methods_apply_the_options_on_each_path(pair, method, backend):
    allowed = {**dict.fromkeys(range(40, 52), 40.0), END: 70.0}
    params = SamplingParams(seed=1, presence_penalty=100.0, logit_bias=allowed, min_tokens=12, top_k=5, top_p=0.95)
    for verifier in METHODS[method].verifiers:
        result = pair(backend=backend, device="cpu").generate(PROMPT, params, Speculation(method, verifier=verifier))
        assert (sorted(result.token_ids[:-1]), result.token_ids[-1]) == (list(range(40, 52)), END)
        assert result.stats.accepted_tokens > 0


@pytest.mark.parametrize("method", ["sd", "spectr", "rsd-c"])
def test_draws_from_the_targets_own_distribution_are_always_accepted(checkpoint, method):
    twins = LLM(checkpoint(), checkpoint(), weights="int8")
    params = dataclasses.replace(PARAMS, max_tokens=61, repetition_penalty=1.5, top_p=0.9)
    assert twins.generate(PROMPT, params, Speculation(method, depth=3)).stats.decode_passes == 15


def test_dyspecs_threshold_needs_one_pass_per_layer(llm):
    sharp = dataclasses.replace(PARAMS, temperature=0.25)
    serial, layered = (
        llm.generate(PROMPT, sharp, Speculation("dyspec", 30, 3, threshold=t)).stats for t in (None, 0.02)
    )
    assert layered.draft_passes <= 3 * layered.decode_passes
    assert serial.draft_passes > 3 * serial.decode_passes


def test_a_second_stage_saves_passes_and_leaves_a_chain_as_it_is(llm):
    chain, staged = (
        llm.generate(PROMPT, LOOPING, own).stats for own in (Speculation("chain", 5), Speculation("staged", 5, width=1))
    )
    assert (staged.drafted_tokens, staged.accepted_tokens) == (chain.drafted_tokens, chain.accepted_tokens)
    assert staged.draft_passes < 0.9 * chain.draft_passes


def test_retrieval_sees_another_requests_text_only_if_both_share(checkpoint):
    llm = LLM(checkpoint(), None)

    def tokens_per_pass(**options):
        return llm.generate(PROMPT, PARAMS, Speculation("lookup", **options)).stats.tokens_per_pass

    assert max(tokens_per_pass(), tokens_per_pass(), tokens_per_pass(share=True), tokens_per_pass()) < 1.1
    assert tokens_per_pass(share=True) > 5
    llm.reset()
    assert tokens_per_pass(share=True) < 1.1


def test_lookup_and_rasd_draft_from_a_corpus(checkpoint, llm, tmp_path):
    params = dataclasses.replace(PARAMS, logit_bias=dict.fromkeys(llm.encode("abcdefghijklmnopqrstuvwxyz"), 40.0))
    plain = llm.generate(PROMPT, params, Speculation("plain"))
    (tmp_path / "notes.txt").write_text(f"Something else.\n{plain.text}\n")
    (tmp_path / "notes.jsonl").write_text(f'{{"text": "{plain.text}"}}\n')
    for corpus in (tmp_path / "notes.txt", [tmp_path / "notes.jsonl"]):
        reader = LLM(checkpoint(), checkpoint(disturb=0.015), corpus=corpus)
        tree, rasd, lookup = (
            reader.generate(PROMPT, params, Speculation(name, 9)) for name in ("tree", "rasd", "lookup")
        )
        assert outcome(rasd) == outcome(lookup) == outcome(plain)
        assert min(rasd.stats.tokens_per_pass, lookup.stats.tokens_per_pass) > 1.3 * tree.stats.tokens_per_pass


def test_rasd_prunes_by_the_drafters_top_tokens(checkpoint):
    llm = LLM(checkpoint(), checkpoint(seed=9))
    llm.generate(PROMPT, PARAMS, Speculation("lookup", share=True))
    strict, lax = (llm.generate(PROMPT, PARAMS, Speculation("rasd", prune=k, share=True)).stats for k in (1, 258))
    assert lax.tokens_per_pass > 2 * strict.tokens_per_pass


def test_trimming_only_a_token_that_cannot_come_changes_nothing(llm):
    params = dataclasses.replace(PARAMS, logit_bias={257: -math.inf})
    assert llm._runtime.resources.heads.shortlist(257).head.kept.tolist() == list(range(257))
    whole, trimmed = (llm.generate(PROMPT, params, Speculation("rsd-s", trim=trim)) for trim in (False, 257))
    assert (outcome(whole), whole.stats.accepted_tokens) == (outcome(trimmed), trimmed.stats.accepted_tokens)


def test_nodes_set_aside_for_retrieval_only_add_to_the_drafters_tree(llm):
    def first_tree(speculation):
        request = make_request(
            llm, [40, 41, 42, 43, 41, 40, 43, 42, 42, 40, 40, 42, 41, 41, 43, 43] * 2, LOOPING, speculation, None
        )
        chunks_of(llm, request)
        paths = []
        for node in request.drafting.steps[1].nodes:
            paths.append((*paths[node.parent], node.token) if paths else ())
        return set(paths)

    tree, fused = first_tree(Speculation("tree", 6)), first_tree(Speculation("rasd", 10, retrieved=4, min_match=1))
    assert tree < fused
    assert len(fused) == 11
