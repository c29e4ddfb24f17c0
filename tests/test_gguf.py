"""Whole GGUF models: against transformers, as drafters, from the hub, and damaged."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_files import QUANTIZED, WIDE, Type, write_gguf
from tiny import log_softmax, outcome, random_tokens, read_text, reference_logprobs

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.backends.native import NativeOps
from drafttree.backends.torch.ops import TorchOps
from drafttree.formats.gguf import TENSOR_TYPES
from drafttree.formats.tensors import BLOCKS
from drafttree.models import load_model, open_checkpoint, partners
from drafttree.text.loading import load_tokenizer

CHAT = [{"role": "user", "content": "Héllo, wörld 123!"}]
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=30, logprobs=2, ignore_eos=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def distance(path, reference, ops):
    model, tokens = load_model(open_checkpoint(path), ops), random_tokens(40)
    return np.abs(log_softmax(read_text(model, model.open(), tokens)) - reference_logprobs(reference, tokens)).mean()


def test_type_numbers_and_sizes_are_ggufs():
    assert all(TENSOR_TYPES[kind] == kind.name.lower() for kind in Type if kind < len(TENSOR_TYPES))
    assert all(gguf.GGML_QUANT_SIZES[Type[name.upper()]] == block for name, block in BLOCKS.items() if name != "q6_0")


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("llama", {"attention_bias": True, "tie_word_embeddings": True}), ("qwen2", {}), ("qwen3", {})],
)
def test_families_match_transformers(checkpoint, path, family, config):
    assert distance(path, write_gguf(checkpoint(family, **config), path, ["f32", "f16"]), NativeOps(2)) < 1e-4


@pytest.mark.parametrize(("ops", "bound"), [(NativeOps, 0.03), (lambda: TorchOps("cpu"), 1e-4)])
def test_a_mix_of_all_types_matches_transformers(checkpoint, path, ops, bound):
    assert distance(path, write_gguf(checkpoint(**WIDE), path, [*QUANTIZED, "f16", "bf16"]), ops()) < bound


def test_rope_scaling(checkpoint, path):
    linear = checkpoint(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0})
    for options in (
        {"change": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
        {"change": {"llama.rope.scale_linear": 4.0}},
        {"extra": {"rope_freqs.weight": (np.full(6, 4, np.float32), Type.F32)}},
    ):
        assert distance(path, write_gguf(linear, path, ["f32"], **options), NativeOps(2)) < 1e-4


def test_a_file_says_what_its_checkpoint_says(checkpoint, path, llm):
    write_gguf(checkpoint(), path)
    expected = outcome(llm.generate(CHAT, PARAMS))
    assert outcome(LLM(path).generate(CHAT, PARAMS)) == expected
    drafted = LLM(checkpoint(), path).generate(CHAT, PARAMS, Speculation("chain"))
    assert outcome(drafted) == expected
    assert drafted.stats.tokens_per_pass > 3


def test_speculation_changes_nothing_on_quantized_files(checkpoint, path):
    write_gguf(checkpoint(**WIDE), path, QUANTIZED)
    llm = LLM(path, path)
    plain = outcome(llm.generate(CHAT, PARAMS, Speculation("plain")))
    assert all(outcome(llm.generate(CHAT, PARAMS, Speculation(method))) == plain for method in ("auto", "tree", "rasd"))


def test_generation_settings_come_from_the_file(checkpoint, path):
    change = {"general.sampling.temp": 0.5, "tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.add_bos_token": True}
    write_gguf(checkpoint(), path, change=change)
    llm = LLM(path)
    assert (llm._runtime.intake.defaults.fields["temperature"], llm._runtime.intake.defaults.end_tokens) == (
        0.5,
        {0, 7},
    )
    assert llm.encode("a")[0] == 1
    assert llm.encode(CHAT)[:2] != [1, 1]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(checkpoint, path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁ab": -1}
    tokens = ["<unk>", "<s>", "</s>", *pieces, *(f"<0x{byte:02X}>" for byte in range(247))]
    change = {"model": "llama", "tokens": tokens, "scores": [0.0] * 3 + [*map(float, pieces.values())] + [0.0] * 247}
    change["token_type"] = [2, 3, 3] + [1] * len(pieces) + [6] * 247
    write_gguf(checkpoint(), path, change={f"tokenizer.ggml.{key}": value for key, value in change.items()})
    tokenizer = load_tokenizer(open_checkpoint(path))
    ids = tokenizer.encode("abc abé")
    assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc abé"


@pytest.mark.parametrize(
    ("splitter", "words"),
    [
        ("gpt-2", "I|'|M|ĠMcCoy|Ġ12345|!|Ċ"),
        ("smollm", "I|'|M|ĠMcCoy|Ġ|1|2|3|4|5|!|Ċ"),
        ("llama-bpe", "I|'M|ĠMcCoy|Ġ|123|45|!Ċ"),
        ("qwen2", "I|'M|ĠMcCoy|Ġ|1|2|3|4|5|!Ċ"),
        ("tekken", "I|'M|ĠMc|Coy|Ġ|1|2|3|4|5|!Ċ"),
    ],
)
def test_splitters(checkpoint, path, splitter, words):
    write_gguf(checkpoint(), path, change={"tokenizer.ggml.pre": splitter})
    found = load_tokenizer(open_checkpoint(path))._core.pre_tokenizer.pre_tokenize_str("I'M McCoy 12345!\n")
    assert "|".join(word for word, _ in found) == words


def test_a_renamed_file_finds_its_partner_by_its_tokenizer(checkpoint, path, monkeypatch):
    write_gguf(checkpoint(), path, change={"tokenizer.ggml.pre": "smollm"})
    assert partners.find_partner(open_checkpoint(path)) is None  # It is too small to have one.
    monkeypatch.setitem(partners.RELATIVES, ("llama", "smollm"), ("smollm2-360m", 1000))
    assert partners.find_partner(open_checkpoint(path)) == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_split_files_load_from_the_hub(checkpoint, tmp_path, hub, llm):
    local = tmp_path / "local"
    (local / "q").mkdir(parents=True)
    write_gguf(checkpoint(), local / "q/model.gguf", split_max_tensors=12)
    hub.publish("owner/tiny-GGUF", local)
    name = "owner/tiny-GGUF:q/model-00001-of-00002.gguf"
    assert outcome(LLM(name).generate(CHAT, PARAMS)) == outcome(llm.generate(CHAT, PARAMS))
    for wrong, message in [
        ("owner/tiny-GGUF:other.gguf", "has no file other.gguf"),
        ("owner/tiny-GGUF:Q4_K_M", "no GGUF file with the tag Q4_K_M"),
        (local / "q", "name one of them"),
        ("absent.gguf", "no folder or file"),
    ]:
        with pytest.raises(DrafttreeError, match=message):
            LLM(wrong)
    with pytest.raises(DrafttreeError, match="one of 2 parts"):
        LLM((local / "q/model-00001-of-00002.gguf").rename(local / "alone.gguf"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": {"odd.weight": (np.zeros((1, 54), np.uint8), Type.TQ1_0)}}, "TQ1_0"),
        ({"extra": {"blk.0.ssm_a": (np.zeros(4, np.float32), Type.F32)}}, "blk.0.ssm_a"),
        ({"change": {"general.architecture": "olmo2"}}, "olmo2"),
        ({"change": {"llama.expert_count": 8, "llama.expert_group_count": 2}}, "expert_group_count=2"),
        ({"change": {"llama.rope.dimension_count": 6}}, "dimension_count=6"),
        ({"change": {"llama.rope.scaling.type": "dynamic"}}, "dynamic"),
        ({"change": {"tokenizer.ggml.model": "t5"}}, "t5"),
        ({"change": {"tokenizer.ggml.pre": "falcon"}}, "falcon"),
        ({"change": {"tokenizer.ggml.merges": ["no such"]}}, "merge"),
        ({"change": {"tokenizer.ggml.token_type": [1, 1]}}, "token_type has 2 items"),
        ({"change": {"llama.block_count": None}}, "no llama.block_count"),
        ({"change": {"llama.block_count": "two"}}, "block_count is 'two'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(checkpoint, path, options, message):
    write_gguf(checkpoint(), path, **options)
    with pytest.raises(DrafttreeError, match=message):
        LLM(path)


def test_truncated_files_are_refused(checkpoint, path):
    write_gguf(checkpoint(), path)
    whole = path.read_bytes()
    for size in [*range(30), *range(30, 7000, 97), len(whole) // 2, len(whole) - 33]:
        path.write_bytes(whole[:size])
        with pytest.raises(DrafttreeError, match="truncated or damaged"):
            LLM(path)


def test_a_huge_count_in_a_huge_file_costs_little_memory(checkpoint, path):
    write_gguf(checkpoint(), path)
    whole, key = path.read_bytes(), b"tokenizer.ggml.tokens"
    for at in (8, 16, 24, whole.index(key) + len(key) + 8):
        with path.open("wb") as file:
            file.write(whole[:at] + struct.pack("<Q", 1 << 28) + whole[at + 8 :])
            file.truncate(1 << 33)
        tracemalloc.start()
        with pytest.raises(DrafttreeError, match="268435456"):
            open_checkpoint(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


def test_a_damaged_header_loads_or_gets_a_clear_error(checkpoint, path):
    write_gguf(checkpoint(), path)
    whole, size = path.read_bytes(), gguf.GGUFReader(path).data_offset
    chance, ops, refused = random.Random(0), NativeOps(1), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[chance.randrange(size)] = chance.choice([0, 1, 9, 255, chance.randrange(256)])
        path.write_bytes(damaged)
        try:
            found = open_checkpoint(path)
            load_tokenizer(found)
            load_model(found, ops)
        except DrafttreeError:
            refused += 1
    assert 200 < refused < 500
