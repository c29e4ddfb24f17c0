"""DFlash, DSpark and DFlash 2. A wrong head leaves the tokens right, so most of these tests look at its logits."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from dflash_heads import Design, Head
from driving import preemptions, with_costs
from test_faults import BASE, PLAIN, PROMPT, check_each_method_once, vary
from tiny import END, as_array, outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, Speculation
from drafttree.backends.native import NativeOps

DSPARK = Design("dspark", from_anchor=True)
DFLASH2 = Design("dflash2", windows=(9, 9))
SLIDING = Design(windows=(9, 0), causal=(True, False))
SCALED = {"embedding_scale": 3.0, "logit_scale": 0.6, "softcap": 2.5}
# The format, the head, and the keys that say where it departs from the format's defaults.
FILES = {
    "z-lab": ("z-lab", Design(block=12, taps=(3, 1, 4)), {}),
    "z-lab, sliding": ("z-lab", SLIDING, {}),
    "z-lab, causal": ("z-lab", replace(SLIDING, causal=(True, True)), {"is_causal": True}),
    "z-lab, DFlash 2": ("z-lab", replace(DFLASH2, **SCALED), {"is_causal": False}),
    "SpecForge, DSpark": ("SpecForge", replace(DSPARK, block=11, interleaved=True), {}),
    "DeepSpec, DFlash": ("DeepSpec", Design(from_anchor=True, taps=(0, 2), tables="own"), {}),
    "DeepSpec, DSpark": ("DeepSpec", replace(DSPARK, tables="copies"), {}),
    "speculators, DFlash": ("speculators", replace(SLIDING, tables="reduced"), {}),
    "speculators, DSpark": ("speculators", replace(DSPARK, tables="reduced"), {}),
    "speculators, DSpark with a bonus": ("speculators", Design("dspark"), {"sample_from_anchor": False}),
    "speculators, DFlash 2": ("speculators", replace(DFLASH2, windows=(0, 9)), {}),
    "llama.cpp, DFlash": ("llama.cpp", replace(SLIDING, tables="copies"), {}),
    "llama.cpp, DeepSpec's DFlash": ("llama.cpp", Design(from_anchor=True), {"sample_from_anchor": True}),
    "llama.cpp, DSpark": ("llama.cpp", replace(DSPARK, tables="reduced"), {}),
    "llama.cpp, DFlash 2": ("llama.cpp", replace(DFLASH2, **SCALED), {"attention.causal": False}),
    "ik, DFlash": ("ik", SLIDING, {}),
    "ik, DSpark": ("ik", DSPARK, {}),
}
KINDS = ["z-lab, sliding", "SpecForge, DSpark", "z-lab, DFlash 2"]
TARGETS = {"qwen3": {"num_hidden_layers": 4}, "qwen3_5_text": {}, "gemma3_text": {"num_hidden_layers": 4}}
# Among so few tokens a random head is often right, so steps accept paths of many lengths.
FEW_TOKENS = dict.fromkeys((20, 21, 22, 140, 141, 200), 30.0) | {END: -math.inf}
PARAMS = vary(temperature=4.0, max_tokens=22, logit_bias={token: 4 * bias for token, bias in FEW_TOKENS.items()})
TREE = Speculation("tree", 24, 12, width=3)


@pytest.fixture(scope="module")
def write(checkpoint, tmp_path_factory):
    """Gives a head, its target's folder and its own path."""

    @functools.cache
    def make(file, family="qwen3"):
        format, design, changes = FILES[file]
        target = checkpoint(family, dtype="float32", **TARGETS[family])
        head = Head(design, target)
        return head, target, head.write(tmp_path_factory.mktemp("head"), format, **changes)

    return make


@pytest.fixture
def load(write, monkeypatch):
    """Gives a head in fp32, and a function that checks all logits that it has given since the last check."""
    monkeypatch.setattr(NativeOps, "formats", ())

    def make(file, family="qwen3", **options):
        head, target, path = write(file, family)
        llm = LLM(target, path, threads=1, **options)
        drafter, seen = drafter_of(llm), []
        score = drafter.score

        def recording(jobs):
            result = score(jobs)
            for job, rows in zip(jobs, result.logits, strict=True):
                shortlist, text = job.state.context.shortlist, tuple(job.state.context.text)
                allowed = shortlist and shortlist.head and shortlist.head.members | shortlist._tokens
                for node, logits in zip(job.nodes, as_array(drafter, rows), strict=True):
                    seen.append((text, job.tree.depth(node), job.tree.tokens[node], allowed, logits))
            return result

        def check():
            block = functools.cache(head.block)
            assert seen
            for text, depth, token, allowed, logits in reversed(seen):  # The target then reads each text once.
                np.testing.assert_allclose(logits, head.logits(block(text)[depth], token, allowed), atol=1e-3, rtol=0)
            assert pages_in_use(llm) == 0
            depths = {depth for _, depth, *_ in seen}
            seen.clear()
            return depths

        drafter.score = recording
        return llm, check

    return make


def drafter_of(llm):
    return llm._runtime.engine.speculator.drafter


@pytest.mark.parametrize("file", FILES)
def test_logits_equal_the_formulas_at_every_node(load, file):
    llm, check = load(file)
    design = FILES[file][1]
    chain = llm.generate(PROMPT, replace(PARAMS, max_tokens=14), Speculation("chain", 12)).stats
    tree = llm.generate(PROMPT, PARAMS, TREE).stats
    assert check() == set(range(design.block - (not design.from_anchor)))
    assert tree.draft_passes <= tree.decode_passes and chain.draft_passes <= chain.decode_passes
    assert design.kind == "dflash2" or 0 < tree.accepted_tokens < tree.drafted_tokens


@pytest.mark.parametrize("file", KINDS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_batch_with_whole_and_trimmed_heads(load, file, backend):
    llm, check = load(file, backend=backend, device="cpu")
    prompts = [random_tokens(length, length) for length in (3, 70, 30, 12)]
    speculations = [replace(TREE, trim=200), TREE, replace(TREE, trim=200), Speculation("chain", 11, trim=100)]
    llm.generate_batch(prompts, [replace(PARAMS, max_tokens=12, seed=seed) for seed in range(4)], speculations)
    check()


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("file", ["SpecForge, DSpark", "z-lab, DFlash 2"])
def test_a_second_turn_reads_nothing_again(load, file, family):
    llm, check = load(file, family)
    params, prompt = replace(PARAMS, max_tokens=6), random_tokens(70)
    answer = llm.generate(prompt, params, TREE).token_ids
    assert llm.generate(prompt, params, TREE).stats.cached_tokens == len(prompt) - 1
    assert llm.generate([*prompt, *answer, 5, 6], params, TREE).stats.cached_tokens >= len(prompt) + len(answer) - 1
    check()


def test_the_head_or_the_target_alone_has_the_prefix(load):
    llm, check = load("ik, DSpark")
    params = replace(PARAMS, max_tokens=4)
    llm.generate(PROMPT, params, PLAIN)
    assert llm.generate(PROMPT, params, TREE).stats.cached_tokens == 0
    llm._runtime.target.cache.forget()
    assert llm.generate([*PROMPT, 9, 9], params, TREE).stats.cached_tokens == 0
    check()


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize(("file", "family"), [("ik, DSpark", "qwen3"), ("speculators, DFlash 2", "qwen3_5_text")])
def test_a_crowded_batch_resumes_after_preemption(load, file, family, prefix_cache):
    footprint = load(file, family)[0]._runtime.engine.scheduler.footprint
    room = (2 * footprint.pages(60, 7) + 1) * footprint.page_bytes
    llm, check = load(file, family, cache_bytes=room, prefix_cache=prefix_cache)
    prompts = [random_tokens(20, seed) for seed in range(3)]
    params = replace(PARAMS, max_tokens=60, logprobs=1)
    batch = llm.generate_batch(prompts, params, Speculation("tree", 7, 2))
    assert preemptions(llm) > 0
    assert [outcome(result) for result in batch] == [outcome(llm.generate(each, params, PLAIN)) for each in prompts]
    check()


def test_an_idle_head_keeps_up_with_the_text(load):
    llm, check = load("ik, DFlash")
    params = replace(PARAMS, max_tokens=50)
    result = with_costs(llm, 8, draft_seconds=50.0).generate(PROMPT, params)
    assert result.stats.draft_passes == 0
    again = llm.generate(PROMPT + result.token_ids, replace(params, max_tokens=3), TREE)
    assert again.stats.cached_tokens == len(PROMPT) + 49
    check()


@pytest.mark.parametrize(("file", "family"), list(zip(KINDS, TARGETS, strict=True)))
def test_every_method_gives_the_tokens_of_plain_decoding(write, file, family):
    llm = LLM(*write(file, family)[1:], threads=1)
    check_each_method_once(llm, replace(PARAMS, repetition_penalty=1.5))
    schema = vary(response_format={"enum": ["abcdef", "abxyz"]}, logit_bias=None)
    assert outcome(llm.generate(PROMPT, schema, TREE)) == outcome(llm.generate(PROMPT, schema, PLAIN))
    for method in ("sd", "rsd-s", "dyspec"):
        assert llm.generate(PROMPT, BASE, Speculation(method)).stats.drafted_tokens > 0


def test_auto_weighs_a_pass_against_the_whole_block(write):
    """The noise decides every token, so only the head is right. A pass costs more than its first depth alone gains."""
    llm = with_costs(LLM(*write("ik, DSpark")[1:], threads=1), 8, draft_seconds=0.7)
    stats = llm.generate(PROMPT, vary(temperature=100.0, max_tokens=200)).stats
    assert stats.draft_passes > 0.9 * stats.decode_passes and stats.tokens_per_pass > 4


def test_weights_are_quantized_and_copies_are_not_loaded(write, monkeypatch):
    llm = LLM(*write("DeepSpec, DSpark")[1:])
    drafter, target = drafter_of(llm), llm._runtime.target
    assert drafter.lm_head.weight is target.lm_head.weight and drafter._embedding is target.embedding
    assert drafter.probe(2, 100) > 0 and pages_in_use(llm) == 0
    monkeypatch.setattr(NativeOps, "formats", ())
    assert drafter.pass_bytes < drafter_of(LLM(*write("DeepSpec, DSpark")[1:])).pass_bytes * 0.6


def test_taps_are_spread_evenly_where_the_config_has_none(checkpoint, tmp_path):
    target = checkpoint("qwen3", num_hidden_layers=7)
    path = Head(Design(), target).write(tmp_path, "z-lab", dflash_config={"mask_token_id": 7})
    assert drafter_of(LLM(target, path)).taps == [2, 5]


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("DeepSpec", {"hidden_size": 64}, r"head .* another model: .*qwen3.* hidden size of 48, not 64"),
        ("DeepSpec", {"vocab_size": 300}, "258 tokens, not 300"),
        ("DeepSpec", {"num_target_layers": 36}, "4 layers, not 36"),
        ("speculators", {"aux_hidden_state_layer_ids": [1, 5]}, "4 layers, where the head reads 5 deep"),
        ("DeepSpec", {"target_layer_ids": "all"}, "target_layer_ids='all'"),
        ("DeepSpec", {"mask_token_id": None}, "mask_token_id is None"),
        ("DeepSpec", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("DeepSpec", {"markov_rank": 0}, "tensor markov_head.markov_w1.weight"),
        ("DeepSpec", {"dflash_config": {"projector_type": "domino"}}, "projector_type='domino'"),
        ("DeepSpec", {"dflash_config": {"causal_head": True}}, "causal_head=True"),
        ("DeepSpec", {"shift_label": True}, "shift_label=True"),
        ("llama.cpp", {"hyper_connection.count": 4}, "dflash.hyper_connection.count=4"),
        ("ik", {"dflash.laguna": True}, "dflash.laguna=True"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(write, tmp_path, format, changes, message):
    head, target, _ = write("ik, DSpark")
    with pytest.raises(DrafttreeError, match=message):
        LLM(target, head.write(tmp_path, format, **changes))


def test_a_pickled_mask_and_a_damaged_vocabulary_are_refused(write, tmp_path):
    target = write("ik, DSpark")[1]
    head = Head(replace(DSPARK, tables="reduced"), target)
    head.ids = torch.zeros_like(head.ids)
    with pytest.raises(DrafttreeError, match=r"d2t .* distinct tokens"):
        LLM(target, head.write(tmp_path, "speculators"))
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(DrafttreeError, match=r"mask_embedding\.pt.*convert"):
        LLM(target, tmp_path)
