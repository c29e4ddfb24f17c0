"""Tiny random checkpoints, written by transformers, and ways to look at them."""

import copy
import json
import os
import shutil
import zlib

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file
from scipy.stats import chisquare

from drafttree.models.base import Feed, chain

FUZZ = int(os.environ.get("DRAFTTREE_FUZZ", "1"))  # Random tests run this many times their usual examples.
END = 0
VOCABULARY = 258  # The end token, a start token and one token per byte.
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}{{ speaker | default('assistant') }}:{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": END,
}
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END, "pad_token_id": 1}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA = SHAPE | {"sliding_window": 9, "pad_token_id": 1, "tie_word_embeddings": False}  # Tied, it only repeats itself.
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
SHAPES = {
    "gpt2": COMMON | {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 300, "initializer_range": 0.15},
    "opt": COMMON
    | {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "ffn_dim": 72,
        "init_std": 0.15,
        "max_position_embeddings": 300,
    },
    "mamba2": COMMON
    | {
        "hidden_size": 40,
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 20,
        "state_size": 9,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "granitemoehybrid": {key: value for key, value in SHAPE.items() if key != "head_dim"}
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 72,
        "mamba_n_heads": 6,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.4,
        "logits_scaling": 0.8,
    },
    "smollm3": SHAPE | {"num_hidden_layers": 4, "pad_token_id": 1},
    "phi3": SHAPE | {"pad_token_id": 1, "original_max_position_embeddings": 512},
    "ministral3": SHAPE
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "qwen3_5_text": SHAPE
    | {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 20,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [1, 1, 0],
            "mrope_interleaved": True,
        },
    },
    "gemma3_text": GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12},
    "gemma4_text": GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "global_head_dim": 24,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_unified_text": GEMMA
    | {
        "layer_types": [SLIDING, FULL],
        "global_head_dim": 24,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "lfm2": SHAPE | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32, "pad_token_id": 1},
    "lfm3": SHAPE
    | {"num_hidden_layers": 4, "layer_types": ["conv", FULL, SLIDING, "conv"], "sliding_window": 9, "pad_token_id": 1},
    "t5": COMMON
    | {
        "d_model": 48,
        "d_kv": 10,
        "d_ff": 72,
        "num_layers": 2,
        "num_decoder_layers": 3,
        "num_heads": 4,
        "decoder_start_token_id": 1,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 20,
    },
    "bart": COMMON
    | {
        "d_model": 48,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 72,
        "max_position_embeddings": 300,
        "init_std": 0.15,
        "decoder_start_token_id": END,
        "forced_eos_token_id": None,
    },
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
SHAPES |= {
    "mixtral": SHAPE | {"num_local_experts": 5},
    "qwen3_moe": SHAPE | EXPERTS | {"num_experts": 7, "norm_topk_prob": True},
    "qwen3_5_moe_text": SHAPES["qwen3_5_text"] | EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 24},
    "gpt_oss": SHAPE
    | {
        "hidden_size": 64,  # For whole blocks of MXFP4. Its experts are square, as in the real ones.
        "intermediate_size": 64,
        "num_local_experts": 6,
        "sliding_window": 9,
        "rope_parameters": YARN | {"truncate": False},
    },
    "lfm2_moe": SHAPE
    | EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1, "num_experts": 7},
    "granitemoe": {
        key: value
        for key, value in SHAPES["granitemoehybrid"].items()
        if not key.startswith(("mamba", "layer", "shared"))
    }
    | {"num_hidden_layers": 2, "num_local_experts": 5},
    "nemotron_h": {key: value for key, value in SHAPE.items() if key != "num_hidden_layers"}
    | EXPERTS
    | {
        "hybrid_override_pattern": "ME*ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 14,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "n_routed_experts": 7,
        "moe_shared_expert_intermediate_size": 24,
        "routed_scaling_factor": 2.5,
    },
}

transformers.logging.disable_progress_bar()


def byte_tokenizer(reverse=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["</s>", "<s>", *alphabet])}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["</s>", "<s>"])
    return core


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def make_checkpoint(
    folder,
    family,
    dtype="bfloat16",
    seed=0,
    disturb=0.0,
    shard="1GB",
    reverse=False,
    template=TEMPLATE,
    markers=(),
    **config,
):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPES.get(family, SHAPE) | config))
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        if family == "bart":
            model.final_logits_bias.normal_(0, 0.3)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide a mix-up.
                parameter += 0.15 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.4)
            if name.endswith(("expert_bias", "e_score_correction_bias")):
                buffer.normal_(0, 0.15)
        for name, parameter in model.named_parameters():
            if name.endswith("linear_attn.A_log"):  # From a head that forgets nothing to one that forgets at once.
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
            if name.endswith("_proj_bias"):  # Of gpt-oss's experts. Some activations must pass their limit of 7.
                parameter.normal_(0, 4 if "gate_up" in name else 0.3)
        for parameter in model.parameters():
            parameter += disturb * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    core = byte_tokenizer(reverse)
    core.add_special_tokens(list(markers))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder


def edited_copy(folder, target, /, file="config.json", **changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def fixed_target(checkpoint, folder, family):
    """A narrow model whose weights follow a formula, so that stored samples suit it for ever."""
    source = checkpoint(family, dtype="float32", **{"d_model" if family == "t5" else "hidden_size": 8})
    path = edited_copy(source, folder) / "model.safetensors"
    weights = load_file(path)
    for name, values in weights.items():
        steps = np.arange(values.size).reshape(values.shape) + zlib.crc32(name.encode()) % 1000
        weights[name] = np.float32(0.4 * np.sin(steps**2 % 997) + (values.ndim == 1))
    save_file(weights, path)
    return folder


def reference_model(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def reference_logprobs(model, tokens, source=0):
    """For an encoder-decoder, the first `source` tokens are the encoder's, and have no rows."""
    ids = torch.tensor([list(tokens)])
    inputs = {"input_ids": ids[:, :source], "decoder_input_ids": ids[:, source:]} if source else {"input_ids": ids}
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


def log_softmax(logits):
    return torch.tensor(logits).log_softmax(-1).numpy()


def as_array(model, rows):
    return np.stack([model.ops.to_numpy(row.logits)[row.number] for row in rows])


def read_text(model, state, tokens, source=0):
    """Feeds and commits a run of tokens, and returns the logits of those after the source."""
    (rows,) = model.forward([Feed(state, tokens, chain(len(tokens)), len(tokens) - source)]).logits
    model.commit(state, range(len(tokens)))
    return as_array(model, rows)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).tolist()


def outcome(result):
    """Everything about a result that speculation must not change."""
    counts = result.stats.prompt_tokens, result.stats.decode_tokens
    logprobs = result.logprobs, result.top_logprobs, result.prompt_logprobs, result.prompt_top_logprobs
    return result.text, result.token_ids, logprobs, result.message, result.finish_reason, counts


def pages_in_use(llm):
    caches = [model.cache for model in llm._runtime.engine.networks]
    return sum(
        cache.pages_in_use for cache in [*caches, *(getattr(cache, "windows", None) for cache in caches)] if cache
    )


def p_value(counts, probabilities):
    """Pools the cells that are too rare for the test."""
    counts, expected = np.array(counts), np.array(probabilities, np.float64)
    expected *= counts.sum() / expected.sum()
    rare = expected < 5
    if rare.any():
        counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    return chisquare(counts, expected).pvalue
