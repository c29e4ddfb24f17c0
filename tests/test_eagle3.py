"""EAGLE-3 in each of its formats, against a torch model that is written from the formulas."""

import json
import re
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
import pytest
import torch
from autoregressive import (
    FEW,
    PARAMS,
    check_crowded_batch,
    check_every_method,
    check_later_turns,
    error_in_trees,
    head_of,
    load_exact,
    watching,
)
from gguf_files import save_gguf
from safetensors.torch import save_file
from tiny import VOCABULARY, reference_model
from torch.nn.functional import rms_norm, silu

from drafttree import LLM, DrafttreeError, Speculation

LAYERS, TARGET_WIDTH, HEADS, KV_HEADS, HEAD_SIZE, INNER, EPSILON = 8, 48, 4, 2, 16, 56, 1e-5
DRAFT_TOKENS = list(range(1, VOCABULARY, 3))
LAYER_CONFIG = {
    "model_type": "llama",
    "hidden_size": TARGET_WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": EPSILON,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 16,  # No limit: heads are trained on short texts, and serve long ones.
}
ORIGINAL = LAYER_CONFIG | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(DRAFT_TOKENS)}
SPECFORGE = ORIGINAL | {"architectures": ["LlamaForCausalLMEagle3"]}
TAPS = "eagle_aux_hidden_state_layer_ids"


def speculators(layer_config=(), **keys):
    nested = LAYER_CONFIG | dict(layer_config)
    own = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
    return own | {"transformer_layer_config": nested, "draft_vocab_size": len(DRAFT_TOKENS), **keys}


@dataclass
class Format:
    """A config, and what it means."""

    config: dict
    taps: tuple = (2, 4, 5)  # The layers whose inputs are read.
    layer_name: str = "midlayer"
    tokens: list | None = field(default_factory=lambda: DRAFT_TOKENS)
    theta: float = 10000.0
    window: int = 0
    width: int = TARGET_WIDTH
    has: str = ""  # Its optional parts.


FORMATS = {
    "original": Format(ORIGINAL),
    "narrow, with its own embedding": Format(
        ORIGINAL | {"hidden_size": 32, "target_hidden_size": TARGET_WIDTH}, width=32, has="own_embedding"
    ),
    "specforge": Format(SPECFORGE | {"rope_theta": 50.0, "sliding_window": 4}, theta=50.0),
    "specforge 3.1": Format(
        SPECFORGE | {"eagle_config": {TAPS: [0, 2, 5], "use_aux_hidden_state": True}, "fc_norm": 1, "norm_output": 1},
        taps=(1, 3, 6),
        has="fc_norm norm_output",
    ),
    "speculators": Format(
        speculators(
            {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
            norm_before_residual=True,
            norm_before_fc=True,
            **{TAPS: [0, 3, 6]},
        ),
        taps=(0, 3, 6),
        layer_name="layers.0",
        tokens=DRAFT_TOKENS[::-1],
        theta=300.0,
        has="norm_before_residual norm_before_fc copied_embedding",
    ),
    "speculators, sliding": Format(
        speculators(
            {"model_type": "qwen3", "layer_types": ["sliding_attention"], "sliding_window": 6}, **{TAPS: [1, LAYERS]}
        ),
        taps=(1, LAYERS),
        layer_name="layers.0",
        window=6,
        has="qk_norms targets_head",
    ),
    "deepspec": Format(
        LAYER_CONFIG
        | {"architectures": ["Qwen3Eagle3Model"], "model_type": "qwen3", "layer_types": ["full_attention"]}
        | {"target_layer_ids": [0, 1, 3, 4, 6], "num_target_layers": LAYERS},
        taps=(1, 2, 4, 5, 7),
        layer_name="layers.0",
        tokens=None,
        has="qk_norms copied_embedding copied_head",
    ),
}


class Reference:
    def __init__(self, format, target_folder):
        torch.manual_seed(2)
        self.format, self.has, self.target = format, format.has.split(), reference_model(target_folder)
        width, joined = format.width, len(format.taps) * TARGET_WIDTH
        shapes = {
            "fc": (width, joined),
            "norm": (width,),
            "lm_head": (len(format.tokens or range(VOCABULARY)), width),
            **{f"L.{name}": (width,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
            "L.self_attn.q_proj": (HEADS * HEAD_SIZE, 2 * width),
            **{f"L.self_attn.{part}_proj": (KV_HEADS * HEAD_SIZE, 2 * width) for part in "kv"},
            "L.self_attn.o_proj": (width, HEADS * HEAD_SIZE),
            **{f"L.mlp.{part}_proj": (INNER, width) for part in ("gate", "up")},
            "L.mlp.down_proj": (width, INNER),
        }
        optional = {
            "own_embedding": {"embed_tokens": (VOCABULARY, width)},
            "norm_before_fc": {"input_norm": (joined,)},
            "fc_norm": {f"fc_norm.{index}": (TARGET_WIDTH,) for index in range(len(format.taps))},
            "qk_norms": {f"L.self_attn.{part}_norm": (HEAD_SIZE,) for part in "qk"},
        }
        for part in self.has:
            shapes |= optional.get(part, {})
        self.weights = {name: 0.2 * torch.randn(shape) + (len(shape) == 1) for name, shape in shapes.items()}
        self.embedding = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight.data)
        if "copied_embedding" in self.has:
            self.weights["embed_tokens"] = self.embedding.bfloat16()
        if "copied_head" in self.has or "targets_head" in self.has:
            self.weights["lm_head"] = self.target.lm_head.weight.data[format.tokens or slice(None)]

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[name], EPSILON) if name in self.weights else x

    def features(self, tokens):
        streams, model = [], self.target.model
        entered = [*model.layers, model.norm]
        hooks = [module.register_forward_pre_hook(lambda _, args: streams.append(args[0][0])) for module in entered]
        model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        taps = [self.norm(streams[layer], f"fc_norm.{index}") for index, layer in enumerate(self.format.taps)]
        return self.norm(torch.cat(taps, 1), "input_norm") @ self.weights["fc"].T

    def _attention(self, x):
        count = len(x)
        q, k, v = ((x @ self.weights[f"L.self_attn.{part}_proj"].T).view(count, -1, HEAD_SIZE) for part in "qkv")
        angles = torch.arange(count)[:, None, None] * self.format.theta ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)

        def rotated(heads, name):
            turned = torch.complex(*self.norm(heads, name).chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([turned.real, turned.imag], -1)

        q, k = rotated(q, "L.self_attn.q_norm"), rotated(k, "L.self_attn.k_norm")
        k, v = (heads.repeat_interleave(HEADS // KV_HEADS, 1) for heads in (k, v))
        distance = torch.arange(count)[:, None] - torch.arange(count)
        hidden = (distance < 0) | (distance >= (self.format.window or count))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) / HEAD_SIZE**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1) @ self.weights["L.self_attn.o_proj"].T

    def layer(self, previous, tokens):
        normed = self.norm(previous, "L.hidden_norm")
        x = normed if "norm_before_residual" in self.has else previous
        x = x + self._attention(torch.cat([self.norm(self.embedding[tokens], "L.input_layernorm"), normed], 1))
        gate, up, down = (self.weights[f"L.mlp.{part}_proj"].T for part in ("gate", "up", "down"))
        inner = self.norm(x, "L.post_attention_layernorm")
        x = x + (silu(inner @ gate) * (inner @ up)) @ down
        return self.norm(x, "norm") if "norm_output" in self.has else x

    def logits(self, output):
        logits = torch.full((1, VOCABULARY), -torch.inf)
        normed = output if "norm_output" in self.has else self.norm(output, "norm")
        logits[:, self.format.tokens or slice(None)] = normed @ self.weights["lm_head"].T
        return logits

    def tensors(self):
        tensors = {f"{name}.weight".replace("L", self.format.layer_name): it for name, it in self.weights.items()}
        if "targets_head" in self.has:
            del tensors["lm_head.weight"]
        if tokens := self.format.tokens:
            tensors["d2t"] = torch.tensor(tokens) - torch.arange(len(tokens))
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), torch.tensor(tokens))
        return tensors

    def save(self, folder, config=(), tensors=()):
        """A tensor that is given as None is left out."""
        (folder / "config.json").write_text(json.dumps(self.format.config | dict(config)))
        kept = {name: values for name, values in (self.tensors() | dict(tensors)).items() if values is not None}
        save_file(kept, folder / "model.safetensors")
        return folder

    def save_gguf(self, path):
        """As llama.cpp's converter does."""
        keys = {
            "block_count": 1,
            "context_length": 16,
            "vocab_size": VOCABULARY,
            "embedding_length": self.format.width,
            "feed_forward_length": INNER,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD_SIZE,
            "attention.layer_norm_rms_epsilon": EPSILON,
            "rope.freq_base": self.format.theta,
            "target_layers": list(self.format.taps),
            "target_hidden_size": TARGET_WIDTH,
            **{flag: flag in self.has for flag in ("norm_before_residual", "norm_before_fc")},
        }
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
        special = {"fc": "fc", "input_norm": "enc.output_norm", "L.hidden_norm": "blk.0.attn_norm_2"}
        tensors = {"d2t": (np.int64(self.format.tokens), None)}
        for name, values in self.weights.items():
            if name.endswith(("q_proj", "k_proj")):
                values = values.unflatten(0, (-1, 2, HEAD_SIZE // 2)).transpose(1, 2).flatten(0, 2)
            stored = special.get(name) or names.get_name(name.replace("L", "model.layers.0"))
            tensors[f"{stored}.weight"] = values.float().numpy(), None
        save_gguf(path, "eagle3", {f"eagle3.{key}": value for key, value in keys.items()}, tensors)
        return path


@pytest.fixture(scope="module")
def target(checkpoint):
    return checkpoint(dtype="float32", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def original(target):
    return Reference(FORMATS["original"], target)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches(target, tmp_path, name):
    reference = Reference(FORMATS[name], target)
    assert error_in_trees(load_exact(target, reference.save(tmp_path)), reference) < 1e-3


@pytest.mark.parametrize("name", ["specforge 3.1", "speculators"])
def test_the_torch_back_end_matches(target, tmp_path, name):
    reference = Reference(FORMATS[name], target)
    assert error_in_trees(load_exact(target, reference.save(tmp_path), backend="torch", device="cpu"), reference) < 1e-3


@pytest.mark.parametrize("name", ["original", "narrow, with its own embedding", "speculators"])
def test_gguf_matches(target, tmp_path, name):
    reference = Reference(FORMATS[name], target)
    assert error_in_trees(load_exact(target, reference.save_gguf(tmp_path / "eagle3-model.gguf")), reference) < 1e-3


def test_frozen_copies_are_not_loaded(target, tmp_path):
    reference = Reference(FORMATS["deepspec"], target)
    llm = LLM(target, reference.save(tmp_path))
    assert head_of(llm).lm_head.weight is llm._runtime.target.lm_head.weight
    assert head_of(llm)._parts.embedding is llm._runtime.target.embedding
    assert 1e-3 < error_in_trees(llm, reference) < 0.5

    reference.weights["lm_head"] = reference.weights["lm_head"] + 0.01 * torch.randn(VOCABULARY, TARGET_WIDTH)
    assert error_in_trees(load_exact(target, reference.save(tmp_path)), reference) < 1e-3


def test_a_reduced_vocabulary_can_be_trimmed_further(target, original, tmp_path):
    llm, roots = load_exact(target, original.save(tmp_path)), {}
    for trim in (None, False, 1, 50):
        with watching(llm) as seen:
            llm.generate([100, 101], PARAMS, Speculation("chain", trim=trim))
        roots[trim] = seen[0].logits
    assert np.flatnonzero(np.isfinite(roots[None])).tolist() == DRAFT_TOKENS
    assert np.array_equal(roots[None], roots[False])
    kept = np.flatnonzero(np.isfinite(roots[50]))
    assert {1, 49, 100} <= set(kept) < set(DRAFT_TOKENS)
    assert np.allclose(roots[50][kept], roots[None][kept], atol=1e-5)
    assert head_of(llm).probe(2, 100) > 0


def test_every_method_gives_the_tokens_of_plain(target, original, tmp_path):
    assert set(FEW) < set(DRAFT_TOKENS)
    check_every_method(LLM(target, original.save(tmp_path)))


def test_a_crowded_batch(target, original, tmp_path):
    check_crowded_batch(load_exact(target, original.save(tmp_path), cache_bytes=520_000), original)


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [("llama", {}, "speculators, sliding"), ("mistral", {"sliding_window": 5}, "original")],
)
def test_later_turns_go_on_from_the_cache(checkpoint, tmp_path, family, options, name):
    target = checkpoint(family, dtype="float32", num_hidden_layers=LAYERS, **options)
    reference = Reference(FORMATS[name], target)
    check_later_turns(load_exact(target, reference.save(tmp_path)), LLM(target, None), reference)


def test_a_hybrid_target(checkpoint, tmp_path):
    target = checkpoint("qwen3_5_text", dtype="float32")
    reference = Reference(replace(FORMATS["original"], config=ORIGINAL | {TAPS: [0, 1, 3]}, taps=(0, 1, 3)), target)
    assert error_in_trees(load_exact(target, reference.save(tmp_path)), reference) < 1e-3


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"target_hidden_size": 64}, {}, "HEAD is for a model with a hidden size of 64, and TARGET has 48"),
        ({"vocab_size": 300}, {}, "HEAD is for a model with 300 tokens, and TARGET has 258"),
        ({"num_target_layers": 36}, {}, "HEAD is for a model with 36 layers, and TARGET has 8"),
        ({TAPS: [2, 18, 33]}, {}, "HEAD is for a model with at least 33 layers, and TARGET has 8"),
        ({TAPS: [4, 2, 5]}, {}, "rising lists of layers"),
        ({"target_layer_ids": "all"}, {}, "rising lists of layers"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers=2"),
        ({"hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ({"logit_scale": 0.5}, {}, "logit_scale=0.5"),
        ({"speculators_model_type": "peagle"}, {}, "speculators_model_type='peagle'"),
        ({"architectures": ["Gemma4Eagle3Model"]}, {}, "Gemma4Eagle3Model"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state=False"),
        ({"eagle_config": {"layers": [1]}}, {}, "eagle_config.layers"),
        ({"fc_norm": True}, {}, "fc_norm.0.weight"),
        ({}, {"input_norm.weight": torch.ones(144)}, "has the tensor input_norm.weight"),
        ({}, {"d2t": torch.full((86,), 200)}, "d2t of HEAD does not name distinct tokens below 258"),
        ({}, {"d2t": -torch.arange(86)}, "does not name distinct tokens"),
        ({}, {"d2t": None}, "lm_head.weight of shape"),
    ],
)
def test_what_does_not_fit_is_refused(target, original, tmp_path, config, tensors, message):
    message = message.replace("HEAD", str(tmp_path)).replace("TARGET", str(target))
    with pytest.raises(DrafttreeError, match=re.escape(message)):
        LLM(target, original.save(tmp_path, config, tensors))


def test_a_target_too_shallow_for_the_default_layers_is_refused(checkpoint, original, tmp_path):
    with pytest.raises(DrafttreeError, match=r"at least 7 layers, and .* has 2"):
        LLM(checkpoint(), original.save(tmp_path))


def test_a_pickle_is_refused_with_a_command_that_converts_it(target, original, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL))
    torch.save(original.tensors(), tmp_path / "pytorch_model.bin")
    with pytest.raises(DrafttreeError, match="never loads pickles") as refusal:
        LLM(target, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r'python -c "(.*)"', str(refusal.value))[1], {})
    assert error_in_trees(load_exact(target, tmp_path), original) < 1e-3
