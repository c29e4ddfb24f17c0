"""The engine on the Triton kernels. On a GPU, `make check-gpu` also runs all of tests/test_faults.py on them.

The interpreter takes a good part of a second for one pass, so the faults are sought here in short answers.
"""

import dataclasses
import functools
import math

import pytest
import torch
from driving import preemptions, with_costs
from scripted import run_scripted, scripted
from test_faults import BASE, OPTIONS, PLAIN
from test_models import VARIANTS, errors_against_transformers
from tiny import END, outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.backends import choose_backend, open_backend
from drafttree.backends.triton.ops import TritonOps
from drafttree.backends.triton.pending import Moment

ON_GPU = torch.cuda.is_available()
PROMPT = random_tokens(28)  # The answers cross into another page.
PARAMS = dataclasses.replace(BASE, max_tokens=8)
SMALL = {} if ON_GPU else {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2}
DENSE = ["llama", "qwen3", "smollm3", "phi3", "ministral3", "gemma3_text", "gemma4_text", "gpt2", "opt", "t5", "bart"]


@pytest.fixture(scope="module")
def pair(checkpoint):
    @functools.cache
    def load(family="llama", **options):
        models = checkpoint(family, **SMALL), checkpoint(family, disturb=0.015, **SMALL)
        return with_costs(LLM(*models, backend="triton", **options), 8, draft_seconds=0.1)

    return load


@pytest.mark.parametrize("variant", VARIANTS if ON_GPU else ["llama 3"])
def test_fp32_matches_transformers(checkpoint, monkeypatch, variant):
    family, options = VARIANTS[variant]
    monkeypatch.setattr(
        "test_models.open_backend", lambda backend, device, threads: open_backend(backend, "auto", None)
    )
    assert errors_against_transformers(checkpoint(family, dtype="float32", **options), "triton").max() < 1e-3


@pytest.mark.parametrize("option", OPTIONS if ON_GPU else ["greedy", "presence", "top_k and top_p"])
def test_no_draft_changes_a_token_or_a_logprob(pair, option):
    llm, params = pair(), dataclasses.replace(PARAMS, **OPTIONS[option])
    plain = llm.generate(PROMPT, params, PLAIN)
    for kind in ("second child", "wrong at 2"):
        result, _ = run_scripted(llm, PROMPT, params, scripted(kind, plain.token_ids, depth=3))
        assert outcome(result) == outcome(plain), kind
    auto = llm.generate(PROMPT, params)
    assert outcome(auto) == outcome(plain) and auto.stats.draft_passes
    assert pages_in_use(llm) == 0


def test_a_stop_inside_an_accepted_run(pair):
    llm = pair()
    answer = llm.generate(PROMPT, PARAMS, Speculation("chain", 3)).token_ids
    params = dataclasses.replace(PARAMS, stop_token_ids=[answer[3]])
    result, _ = run_scripted(llm, PROMPT, params, scripted("oracle", answer))
    assert (result.token_ids, result.finish_reason) == (answer[: answer.index(answer[3]) + 1], "stop")


@pytest.mark.parametrize("family", DENSE if ON_GPU else DENSE[:1])
def test_a_request_is_the_same_alone_and_in_a_crowded_batch(pair, family):
    llm, tokens = pair(family), 60 if ON_GPU else 5
    prompts = [random_tokens(length, length) for length in ((1, 230, 29, 64, 7, 30) if ON_GPU else (29, 30))]
    params = [dataclasses.replace(PARAMS, seed=seed, max_tokens=tokens) for seed in range(len(prompts))]
    alone = [outcome(llm.generate(*own, PLAIN)) for own in zip(prompts, params, strict=True)]
    llm.reset()
    batch = llm.generate_batch(prompts, params, [Speculation(), Speculation("tree", 5)] * (len(prompts) // 2))
    assert [outcome(result) for result in batch] == alone
    assert pages_in_use(llm) == 0


def test_a_tree_on_the_device_guesses_the_samples_and_leaves_the_true_text_cached(checkpoint, monkeypatch):
    """Tokens stay right even if the drafter's noise or placeholders are wrong. Only acceptance shows it."""
    twins = with_costs(LLM(*[checkpoint(**SMALL)] * 2, backend="triton", weights="int8"), 8, draft_seconds=0.1)
    waits = []
    for owner, name in ((TritonOps, "ranks"), (Moment, "wait")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, run=original: (waits.append(name), run(*a))[1])
    params = SamplingParams(temperature=0.9, top_k=30, seed=3, max_tokens=13, logit_bias={END: -math.inf})
    result = twins.generate(PROMPT, params)
    stats = result.stats
    assert stats.accepted_tokens == stats.draft_passes > 2 * stats.decode_passes
    # A step reads its tree while the device runs the target, and then waits for the samples.
    assert waits.count("ranks") == 1 + stats.decode_passes and waits.count("wait") <= stats.decode_passes
    text = PROMPT + result.token_ids
    for network in twins._runtime.engine.networks:
        assert network.cache.cached(text) >= len(text) - 3


def test_the_cache_is_allocated_once_and_passes_are_replayed(pair, monkeypatch):
    llm = pair(cache_bytes=60_000 if ON_GPU else 40_000)
    store = llm._runtime.target.cache.store
    address, params = store.layer(0).data_ptr(), dataclasses.replace(PARAMS, max_tokens=40 if ON_GPU else 7)
    results = llm.generate_batch([random_tokens(28, seed) for seed in range(3)], params, PLAIN)
    assert store.layer(0).data_ptr() == address
    if ON_GPU:
        assert preemptions(llm)
        monkeypatch.setattr("drafttree.models.stack.Layers.run", None)
        assert outcome(llm.generate(random_tokens(28), params, PLAIN)) == outcome(results[0])
        monkeypatch.undo()

    llm._runtime.ops.grow(store, 2 * store.pages)  # As a model with sliding windows may. The graphs are then stale.
    llm.reset()
    assert outcome(llm.generate(random_tokens(28, 1), params, PLAIN)) == outcome(results[1])


def test_the_kernels_are_opt_in(monkeypatch):
    monkeypatch.setattr("drafttree.backends._has_cuda", lambda: True)
    assert [choose_backend(backend, "auto") for backend in ("auto", "triton")] == ["torch", "triton"]


def test_a_machine_that_cannot_launch_a_kernel_is_told_the_remedy(checkpoint, monkeypatch):
    monkeypatch.setattr("drafttree.backends.triton.rows.normalize", None)
    with pytest.raises(DrafttreeError, match="install a C compiler"):
        LLM(checkpoint(**SMALL), None, backend="triton")
