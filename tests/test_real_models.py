"""The promises, on SmolLM2. These tests download about 1 GB once; `-m "not real"` skips them."""

import json

import numpy as np
import pytest
import transformers
from gguf_files import write_gguf
from scripted import UNTRAINED
from tiny import log_softmax, outcome, read_text, reference_logprobs, reference_model

from drafttree import LLM, SamplingParams, Speculation
from drafttree.bench.quality import divergence
from drafttree.models import open_checkpoint

pytestmark = pytest.mark.real

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string.", "Übersetze: 日本語 🙂 12345.67"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def small():
    return LLM(SMALL, device="cpu")


def test_token_ids_equal_transformers(small):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    long = [
        {"role": "system", "content": "Be brief."},
        *CHATS[0],
        {"role": "assistant", "content": " So.\n"},
        *CHATS[1],
    ]
    for chat in [*CHATS, long]:
        assert small.encode(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    for text in [*QUESTIONS, "  two  spaces\t\r\n<|im_end|> 1,000"]:
        assert small.encode(text) == tokenizer.encode(text)
    # For this model, AutoTokenizer in transformers 5 drops tokenizer.json's splitting of digits. We follow the file.
    as_published, text = transformers.PreTrainedTokenizerFast.from_pretrained(SMALL), "Steps:\n\n1. Add   42"
    assert small.encode(text) == as_published.encode(text)


def test_logprobs_match_transformers(small):
    tokens = small.encode(CHATS[0]) + small.generate(CHATS[0], SamplingParams(seed=0, max_tokens=60)).token_ids
    model = small._runtime.target
    found = log_softmax(read_text(model, model.open(), tokens))
    assert np.abs(found - reference_logprobs(reference_model(SMALL), tokens)).mean() < 0.03


@pytest.mark.slow
def test_a_q8_0_file_has_the_same_tokenizer_and_nearly_the_same_logprobs(small, tmp_path):
    folder = open_checkpoint(SMALL).folder
    source = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"] for token in source["added_tokens"]}
    change = {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.merges": source["model"]["merges"],
        "tokenizer.ggml.token_type": [3 if id in added else 1 for id in range(len(source["model"]["vocab"]))],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }
    reference = write_gguf(folder, tmp_path / "small.gguf", ["q8_0"], change)
    llm = LLM(tmp_path / "small.gguf", device="cpu")
    assert llm._runtime.tokenizer.fingerprint() == small._runtime.tokenizer.fingerprint()
    assert all(llm.encode(prompt) == small.encode(prompt) for prompt in [*CHATS, "Steps:\n\n1. Add   42<|im_end|>"])
    tokens = llm.encode(CHATS[0]) + llm.generate(CHATS[0], SamplingParams(seed=0, max_tokens=40)).token_ids
    model = llm._runtime.target
    # Our kernels also round activations to bytes. That measures 0.0031 to 0.0046, by kernels and by sampled text.
    assert divergence(reference_logprobs(reference, tokens), read_text(model, model.open(), tokens)).mean() < 0.007


@pytest.fixture(scope="module")
def medium():
    return {threads: LLM(MEDIUM, threads=threads, device="cpu") for threads in (1, 2)}


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.slow
def test_every_method_gives_plain_decodings_tokens_and_logprobs(medium, temperature):
    params = SamplingParams(temperature=temperature, seed=11, max_tokens=10, logprobs=2)
    expected = [outcome(medium[2].generate(chat, params, Speculation("plain"))) for chat in CHATS[:2]]
    speculations = [Speculation(name, verifier="match") for name in UNTRAINED]
    speculations += [Speculation("chain", 1), Speculation("tree", 3), Speculation("tree", 31)]
    alone, batched = medium[1 if temperature else 2], medium[2 if temperature else 1]
    own = speculations[
        bool(temperature) :: 2
    ]  # Each method runs alone at one temperature, and in a batch at the other.
    for speculation in own:
        result = alone.generate(CHATS[0], params, speculation)
        assert outcome(result) == expected[0], speculation
        assert speculation.method not in ("chain", "tree") or result.stats.tokens_per_pass > 1.3
    others = speculations[not temperature :: 2]
    batch = batched.generate_batch([CHATS[i % 2] for i in range(len(others))], params, others)
    assert [outcome(result) for result in batch] == [expected[i % 2] for i in range(len(others))]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("distilbert/distilgpt2", "The old town hall"), ("google-t5/t5-small", "translate English to German: It rains.")],
)
def test_other_families_equal_transformers(name, prompt):
    llm, reference = LLM(name, device="cpu"), reference_model(name)
    tokens = llm.encode(prompt)
    assert tokens == transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    result = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=16, logprobs=0))
    text, source = (
        llm._runtime.intake.with_start(tokens) + result.token_ids,
        len(tokens) * reference.config.is_encoder_decoder,
    )
    expected = reference_logprobs(reference, text[:-1], source)[-len(result.token_ids) :]
    assert result.token_ids == expected.argmax(1).tolist()
    assert np.abs(result.logprobs - expected.max(1)).mean() < 0.03
