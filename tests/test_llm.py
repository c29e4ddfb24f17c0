"""The library as a program uses it."""

import itertools
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import VOCABULARY, edited_copy, outcome, pages_in_use

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.models.partners import usual_partner

PARAMS = SamplingParams(seed=3, max_tokens=40, ignore_eos=True)


def test_the_three_kinds_of_prompt_agree(llm):
    chat = llm.generate([{"role": "user", "content": "Hi"}], PARAMS, chat_template_kwargs={"speaker": "owl"})
    text = "<s>user: Hi</s><s>owl:"
    assert chat.token_ids == llm.generate(text, PARAMS).token_ids == llm.generate(llm.encode(text), PARAMS).token_ids


def test_times_add_up_to_the_call(llm, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock) * 1e-4)
    start = time.perf_counter()
    stats = llm.generate("Hi", PARAMS, Speculation("tree")).stats
    assert stats.prefill_seconds + stats.decode_seconds == pytest.approx(time.perf_counter() - start, abs=2.5e-4)
    assert 0 < stats.draft_seconds + stats.verify_seconds <= stats.decode_seconds
    assert stats.tokens_per_pass == 39 / stats.decode_passes


def test_unset_fields_come_from_the_generation_config(llm, checkpoint, tmp_path):
    config = {"do_sample": True, "temperature": 0.3, "top_k": 4, "max_new_tokens": 11, "num_beams": 4}
    with pytest.warns(UserWarning, match="num_beams=4"):
        own = LLM(edited_copy(checkpoint(), tmp_path, "generation_config.json", **config))
    for changes in ({}, {"top_k": 0, "max_tokens": 15}):
        explicit = SamplingParams(**{"temperature": 0.3, "top_k": 4, "max_tokens": 11, "seed": 1} | changes)
        assert outcome(own.generate("Hi", SamplingParams(seed=1, **changes))) == outcome(llm.generate("Hi", explicit))


@pytest.mark.parametrize("op", ["attend", "rank", "copy_slots", "gated"])
def test_ctrl_c_anywhere_leaves_the_llm_usable(llm, monkeypatch, op):
    if op in ("attend", "gated"):  # Only a pass that is not replayed can be stopped between its ops.
        monkeypatch.setattr("drafttree.models.stack.MOST_REPLAYED_ROWS", 0)
    tree = Speculation("tree")
    expected, original = llm.generate("Hi", PARAMS, tree), getattr(llm._runtime.ops, op)
    for delay in range(4):
        calls = itertools.count()

        def interrupt(*args, calls=calls, delay=delay):
            if next(calls) == delay:
                raise KeyboardInterrupt
            return original(*args)

        monkeypatch.setattr(llm._runtime.ops, op, interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate_batch(["Hi", "Ho"], PARAMS, tree)
        assert pages_in_use(llm) == 0
        assert outcome(llm.generate("Hi", PARAMS, tree)) == outcome(expected)


def test_leaving_a_stream_frees_its_cache(llm):
    stream = llm.stream("Hi", PARAMS)
    next(stream)
    assert pages_in_use(llm) > 0
    del stream
    assert pages_in_use(llm) == 0


def test_streams_and_threads_share_one_llm(llm):
    prompts = [f"Prompt {number}" for number in range(6)]
    expected = [llm.generate(prompt, PARAMS).text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert [result.text for result in pool.map(lambda prompt: llm.generate(prompt, PARAMS), prompts)] == expected
    turns = list(itertools.zip_longest(*(llm.stream(prompt, PARAMS) for prompt in prompts)))
    assert ["".join(chunk.text for chunk in own if chunk) for own in zip(*turns, strict=True)] == expected


def test_a_request_that_fails_harms_no_other(llm):
    expected, stream = llm.generate("Hi", PARAMS), llm.stream("Hi", PARAMS)
    next(stream)
    with pytest.raises(DrafttreeError, match="No token is possible"):
        llm.generate("Hi", SamplingParams(logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf)))
    assert outcome(list(stream)[-1].result) == outcome(expected)


def test_the_cpu_path_imports_neither_torch_nor_transformers(checkpoint):
    program = f"""
import sys
import drafttree.cli
assert not {{"numpy", "drafttree.engine"}} & set(sys.modules), "--help must not load the engine"
from drafttree import LLM, SamplingParams
llm = LLM({str(checkpoint())!r}, {str(checkpoint())!r}, device="cpu")
assert llm.generate([{{"role": "user", "content": "Hi"}}], SamplingParams(max_tokens=5)).token_ids
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("model", "partner"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("models/SmolLM2-360M/", "HuggingFaceTB/SmolLM2-135M"),
        ("meta-llama/Llama-3.1-8B-Instruct", "unsloth/Llama-3.2-1B-Instruct"),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-235B-A22B", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-30B-A3B", None),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("google/flan-t5-base", "google/flan-t5-small"),
        ("distilbert/distilgpt2", None),
        ("Qwen/Qwen3-0.6B", None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    ],
)
def test_usual_partners(model, partner):
    assert usual_partner(model) == partner


def test_an_unusable_automatic_partner_is_only_a_warning(checkpoint, monkeypatch):
    monkeypatch.setattr("drafttree.drafters.choice.find_partner", lambda name: checkpoint("t5"))
    with pytest.warns(UserWarning, match="without a draft model"):
        assert LLM(checkpoint()).generate("Hi", PARAMS).token_ids
