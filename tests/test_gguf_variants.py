"""Forms of GGUF file that llama.cpp accepts beside the usual one."""

import json
import re

import numpy as np
import pytest
import torch
from gguf_files import WIDE, Type, write_gguf
from tiny import VOCABULARY, log_softmax, random_tokens, read_text, reference_logprobs

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.backends.native import NativeOps
from drafttree.backends.torch.ops import TorchOps
from drafttree.models import load_model, open_checkpoint
from drafttree.text.loading import load_tokenizer

TOKENS = random_tokens(40)
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
ALL_BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def logprobs(path, ops=None):
    model = load_model(open_checkpoint(path), ops or NativeOps(2))
    return log_softmax(read_text(model, model.open(), TOKENS))


@pytest.mark.parametrize(
    ("family", "config", "left_out"),
    [
        ("llama", ALL_BIASES, r"attn_output|ffn"),
        ("llama", ALL_BIASES, r"attn_[qkv]|ffn_down"),
        ("llama", ALL_BIASES, r"attn_k|ffn_gate"),
        ("llama", ALL_BIASES, r"attn_q|ffn_up"),
        ("llama", ALL_BIASES, r"blk\.0\."),
        ("qwen2", {}, r"attn"),
        ("qwen3", {"attention_bias": True}, r"attn_output"),
    ],
)
def test_any_bias_may_be_absent(checkpoint, path, family, config, left_out):
    reference = write_gguf(checkpoint(family, **config), path, ["f32"], without_biases=left_out)
    assert np.abs(logprobs(path) - reference_logprobs(reference, TOKENS)).mean() < 1e-4


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("ops", [NativeOps, lambda: TorchOps("cpu")])
def test_a_bias_on_the_output_head(checkpoint, path, tied, ops):
    bias = np.random.default_rng(0).normal(size=VOCABULARY).astype(np.float32)
    folder = checkpoint("qwen2", tie_word_embeddings=tied)
    reference = write_gguf(folder, path, ["f32"], extra={"output.bias": (bias, Type.F32)})
    reference.lm_head.bias = torch.nn.Parameter(torch.tensor(bias))
    assert np.abs(logprobs(path, ops()) - reference_logprobs(reference, TOKENS)).mean() < 1e-4


@pytest.mark.parametrize(
    ("family", "config", "dtype", "fused"),
    [
        ("llama", {}, "f32", ["weight"]),
        ("llama", ALL_BIASES, "f16", ["weight", "bias"]),
        ("llama", ALL_BIASES, "f16", ["weight"]),
        ("llama", WIDE, "q4_k", ["weight"]),
        ("llama", WIDE, "q8_0", ["weight"]),
        ("qwen2", {}, "bf16", ["weight", "bias"]),
        ("qwen3", {}, "f32", ["weight"]),
    ],
)
def test_fused_qkv_gives_the_logits_of_separate_tensors(checkpoint, path, family, config, dtype, fused):
    separate = path.with_name("separate.gguf")
    write_gguf(checkpoint(family, **config), separate, [dtype])
    write_gguf(checkpoint(family, **config), path, [dtype], fused=fused)
    assert b"attn_qkv.weight" in path.read_bytes()
    assert np.array_equal(logprobs(path), logprobs(separate))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fused": ["weight"], "change": {"llama.attention.head_count_kv": 4}}, "attn_qkv.weight has 96 rows"),
        ({"extra": {"blk.0.attn_qkv.weight": (np.zeros((96, 48), np.float32), Type.F32)}}, "both"),
    ],
)
def test_a_fused_tensor_that_does_not_fit_is_refused(checkpoint, path, options, message):
    write_gguf(checkpoint(), path, **options)
    with pytest.raises(DrafttreeError, match=message):
        LLM(path)


@pytest.mark.parametrize("spare", [0, 3])
def test_scores_may_be_integers_and_outnumber_the_tokens(checkpoint, path, spare):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2}
    tokens = ["<unk>", "<s>", "</s>", *scores]
    change = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0, 0, 0, *scores.values()] + [0] * spare,
        "tokenizer.ggml.token_type": [2, 3, 3] + [NORMAL] * (len(scores) + spare),
    }
    write_gguf(checkpoint(), path, change=change)
    ids = load_tokenizer(open_checkpoint(path)).encode("abc")
    assert [tokens[id] for id in ids] == ["<s>", "▁", "a", "bc"]


def with_tokens(checkpoint, path, pieces, kind=NORMAL, **ids):
    """Loads a file whose vocabulary goes on with `pieces`. Its own end token is <eod>."""
    vocabulary = json.loads((checkpoint() / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = ["<eod>", *sorted(vocabulary, key=vocabulary.get)[1:], *pieces]
    change = {f"tokenizer.ggml.{key}_token_id": id for key, id in ids.items()}
    change["tokenizer.ggml.tokens"] = tokens
    change["tokenizer.ggml.token_type"] = [CONTROL] * 2 + [NORMAL] * 256 + [kind] * len(pieces)
    write_gguf(checkpoint(vocab_size=300), path, change=change)
    return LLM(path)


def stopping(llm, pieces):
    """Those of the pieces at which generation ends, with no text."""
    results = [
        llm.generate("Hi", SamplingParams(max_tokens=2, logit_bias={id: 99}))
        for id in range(VOCABULARY, VOCABULARY + len(pieces))
    ]
    ended = [(result.finish_reason, result.text) == ("stop", "") for result in results]
    return [piece for piece, stops in zip(pieces, ended, strict=True) if stops]


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED, UNUSED])
def test_end_tokens_are_found_by_their_text_whatever_their_type(checkpoint, path, kind):
    ends = ["<|im_end|>", "</s>", "</s>", "<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<end_of_turn>", "<|end|>"]
    ends += ["<EOT>", "<|eot|>", "<｜end▁of▁sentence｜>"]
    pieces = [*ends, "<|im_start|>", "<|fim_prefix|>"]
    llm = with_tokens(checkpoint, path, pieces, kind)
    assert stopping(llm, pieces) == ends
    assert llm.encode("<|im_end|>") == [VOCABULARY]


@pytest.mark.parametrize(
    ("pieces", "ids", "ends"),
    [
        (["<a>", "<b>", "<c>", "<d>"], {"fim_pad": 258, "fim_rep": 259, "fim_sep": 260}, ["<a>", "<b>", "<c>"]),
        (["<a>", "<|fim_pad|>"], {"fim_pad": 258}, ["<a>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot": 258}, ["<|return|>", "<|call|>"]),
        (["<|end|>", "<|flush|>", "<|calls|>"], {}, ["<|flush|>", "<|calls|>"]),
        (["<|end|>", "<|return|>"], {}, ["<|end|>", "<|return|>"]),
        (["</s>", "<|tool_response>"], {}, ["<|tool_response>"]),
    ],
)
def test_named_end_tokens_and_llama_cpps_exceptions(checkpoint, path, pieces, ids, ends):
    assert stopping(with_tokens(checkpoint, path, pieces, CONTROL, **ids), pieces) == ends


def test_an_end_token_of_the_normal_type_keeps_the_fingerprint_and_cannot_cut_json_short(checkpoint, path):
    llm = with_tokens(checkpoint, path, ["</s>"])
    released = "0649429b43ae7e6d41c100fcd6ccb010118ff5d496080e2cf6c31d46ea8f5a84"
    assert llm._runtime.tokenizer.fingerprint() == released
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string", "maxLength": 8}}}
    result = llm.generate("Hi", SamplingParams(seed=0, response_format=schema, logit_bias={VOCABULARY: 99}))
    assert re.fullmatch(r'\s*".*"\s*', result.text, re.DOTALL)


def test_suppressed_tokens_are_never_generated(checkpoint, path):
    allowed = {40, 41, 42}
    suppressed = [-1, *(set(range(VOCABULARY)) - allowed), 9999]  # llama.cpp drops ids that are out of range.
    write_gguf(checkpoint(), path, change={"tokenizer.ggml.suppress_tokens": suppressed})
    llm = LLM(path, path)
    for bias in (None, {7: 100}):
        for method in ("plain", "tree"):
            result = llm.generate("Hi", SamplingParams(seed=0, max_tokens=20, logit_bias=bias), Speculation(method))
            assert set(result.token_ids) <= allowed
