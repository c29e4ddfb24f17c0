"""GGUF files for tests, written by the gguf package."""

import json
import re

import gguf
import numpy as np
import torch
from tiny import TEMPLATE, reference_model

Type = gguf.GGMLQuantizationType
GRIDS = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m"]
QUANTIZED = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
QUANTIZED += ["iq4_nl", "iq4_xs", "mxfp4", "nvfp4", *GRIDS]
# The index of a block's first fp16 scale, and a size for it.
SCALES = {"q2_k": (-2, 4e-3), "q3_k": (-1, 1e-3), "iq4_nl": (0, 7e-4), "iq4_xs": (0, 4e-5), "iq3_s": (0, 3e-4)}
SCALES |= dict.fromkeys(("iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"), (0, 5e-4)) | {"iq1_s": (0, 5e-3)}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}  # For whole blocks.


def _tame(blocks, dtype, random):
    if dtype == "mxfp4":
        blocks[:, 0] = 119 + blocks[:, 0] % 4
    elif dtype == "nvfp4":  # Half of these are subnormal.
        blocks[:, :4] %= 16
    elif dtype == "iq1_m":  # Its scale is in the top nibbles of the last four fields.
        blocks[:, -1] = blocks[:, -1] & 15 | 0x10
        blocks[:, -3] |= 0xC0
    else:
        index, size = SCALES[dtype]
        for field in (index, -1) if dtype == "q2_k" else (index,):
            blocks.view(np.float16)[:, field] = size * random.uniform(0.5, 1.5, len(blocks))


def random_blocks(dtype, outputs, inputs, seed=0):
    """Random bytes, but for the fp16 scales, which are set so that the values are around 0.05."""
    values, size = gguf.GGML_QUANT_SIZES[Type[dtype.upper()]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * inputs // values, size), np.uint8)
    if dtype[0] != "q" or dtype in SCALES:
        _tame(blocks, dtype, random)
        return blocks.reshape(outputs, -1)
    levels = 2 ** int(dtype[1])
    scale = 0.15 / levels / {"q4_k": 32, "q5_k": 32, "q6_k": 64}.get(dtype, 1)
    fields = (
        {0: scale} if dtype.endswith("0") else {-1: scale} if dtype == "q6_k" else {0: scale, 1: scale * levels / 2}
    )
    for index, size in fields.items():
        sign = -1 if index == 1 and dtype.endswith("1") else 1
        blocks.view(np.float16)[:, index] = sign * size * random.uniform(0.5, 1.5, len(blocks))
    return blocks.reshape(outputs, -1)


def _encode(values, dtype, seed):
    if dtype.endswith("k") or dtype.startswith(("iq", "nv")):  # The package cannot make these.
        return random_blocks(dtype, *values.shape, seed)
    return gguf.quants.quantize(values, Type[dtype.upper()])


def _fuse(tensors, layer, part):
    separate = [tensors.pop(f"blk.{layer}.attn_{name}.{part}") for name in "qkv"]
    tensors[f"blk.{layer}.attn_qkv.{part}"] = np.concatenate([data for data, _ in separate]), separate[0][1]


def tokenizer_metadata(folder):
    tokens = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(tokens, key=tokens.get),
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }


def save_gguf(path, architecture, metadata, tensors, **writer_options):
    """`tensors` has each one's data and type. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, path, types=("bf16",), change=None, extra=None, without_biases=None, fused=(), **writer_options):
    """Converts a tiny checkpoint, whose matrices take `types` by turns. Returns it in transformers, with those values.

    `change` replaces metadata, or with None removes it. `extra` adds tensors. Biases whose names match the pattern
    `without_biases` are left out. `fused` lists what goes into attn_qkv: "weight", "bias" or both.
    """
    model = reference_model(folder)
    config, family = model.config, model.config.model_type
    metadata = {
        f"{family}.block_count": config.num_hidden_layers,
        f"{family}.context_length": config.max_position_embeddings,
        f"{family}.embedding_length": config.hidden_size,
        f"{family}.feed_forward_length": config.intermediate_size,
        f"{family}.attention.head_count": config.num_attention_heads,
        f"{family}.attention.head_count_kv": config.num_key_value_heads,
        f"{family}.attention.key_length": config.head_dim,
        f"{family}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        f"{family}.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        **tokenizer_metadata(folder),
    }

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    matrices = 0
    tensors = {}
    for key, parameter in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if without_biases and name.endswith(".bias") and re.search(without_biases, name):
            parameter.data.zero_()
            continue
        order = np.arange(len(parameter))
        if family == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            order = order.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
        dtype = types[matrices % len(types)] if parameter.ndim == 2 else "f32"
        matrices += parameter.ndim == 2
        data, kind = _encode(parameter.detach().numpy()[order], dtype, matrices), Type[dtype.upper()]
        parameter.data[order] = torch.tensor(gguf.quants.dequantize(data, kind))
        tensors[name] = data, kind
    for layer in range(config.num_hidden_layers):
        for part in fused:
            _fuse(tensors, layer, part)
    save_gguf(path, family, metadata | (change or {}), tensors | (extra or {}), **writer_options)
    return model
