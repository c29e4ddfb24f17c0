"""Writes a GGUF file with random weights in the shapes of a published sparse model, for `benchmarks/sparse.py`.

    python benchmarks/sparse_shapes.py qwen3.6-35b-a3b|gpt-oss-20b FILE [--layers N]

The types are those of Qwen's Q4_K_M and of gpt-oss's MXFP4 file. llama.cpp opens the result too.
With fewer layers, the vocabulary shrinks in proportion, so that the experts keep their part of a pass.

The embedding outweighs what the layers add, so it decides the routing. Each token's embedding resembles that of the one
before it, just enough that the two share 38% of their experts. The output head answers token t with t + 1.
That holds with Qwen's 8 layers and gpt-oss's 6. All 40 of Qwen's outweigh the embedding.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gguf_files import random_blocks

OVERLAP = 0.38
RELATED_TOKENS = 8192  # The first this many. The others only give the output head its size.
RANDOM = np.random.default_rng(0)


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], NDArray[Any]]  # Called as it is written, so that only one is in memory.


def floats(*shape: int, value: float | None = None) -> Tensor:
    values = RANDOM.normal(0, 0.02, shape) if value is None else np.full(shape, value)
    return Tensor("f32", shape, lambda: values.astype(np.float32))


@functools.cache
def _some_rows(dtype: str, inputs: int) -> NDArray[np.uint8]:
    return random_blocks(dtype, 1021, inputs)


def matrix(dtype: str, *shape: int) -> Tensor:
    rows = _some_rows(dtype, shape[-1])
    return Tensor(dtype, shape, lambda: np.resize(rows, (*shape[:-1], rows.shape[1])))


def correlation_for(experts: int, active: int) -> float:
    """That of two rows of router logits whose top experts overlap by `OVERLAP`."""
    first, other = RANDOM.standard_normal((2, 1000, experts))

    def overlap(correlation: float) -> float:
        second = correlation * first + (1 - correlation**2) ** 0.5 * other
        is_chosen = [logits >= np.sort(logits)[:, -active, None] for logits in (first, second)]
        return float(np.logical_and(*is_chosen).sum(1).mean() / active)

    return min(np.arange(0, 1, 0.01), key=lambda correlation: abs(overlap(correlation) - OVERLAP))


def embeddings(dtype: str, tokens: int, width: int, correlation: float) -> dict[str, Tensor]:
    tokens = max(2 * RELATED_TOKENS, tokens // 64 * 64)
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype.upper()]]
    related = RANDOM.integers(0, 256, (RELATED_TOKENS, width // values, size), np.uint8)
    for token in range(1, RELATED_TOKENS):
        np.copyto(related[token], related[token - 1], where=RANDOM.random(related.shape[1:]) < correlation)
    if dtype == "q6_k":  # All blocks get one scale, which makes the values about 5.
        related[..., 192:208] = 1
        related.view(np.float16)[..., -1] = 0.25
    else:
        related.view(np.float16)[..., 0] = 0.06

    def table(shift: int) -> NDArray[np.uint8]:
        whole = matrix(dtype, tokens, width).make()
        whole[shift : shift + RELATED_TOKENS] = related.reshape(RELATED_TOKENS, -1)
        return whole

    return {
        "token_embd.weight": Tensor(dtype, (tokens, width), lambda: table(0)),
        "output.weight": Tensor(dtype, (tokens, width), lambda: table(1)),
        "output_norm.weight": floats(width, value=0.01),
    }


def qwen(layers: int = 40) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    width, experts, inner = 2048, 256, 512
    tensors = embeddings("q6_k", 248320 * layers // 40, width, correlation_for(experts, 8))
    for index in range(layers):
        finer = "q6_k" if index % 2 else "q4_k"  # Q4_K_M gives half of the layers more bits.
        layer = {
            "attn_norm.weight": floats(width, value=0.1),
            "post_attention_norm.weight": floats(width, value=0.1),
            "ffn_gate_inp.weight": floats(experts, width),
            "ffn_gate_exps.weight": matrix("q4_k", experts, inner, width),
            "ffn_up_exps.weight": matrix("q4_k", experts, inner, width),
            "ffn_down_exps.weight": matrix(finer, experts, width, inner),
            "ffn_gate_inp_shexp.weight": floats(width),
            "ffn_gate_shexp.weight": matrix("q4_k", inner, width),
            "ffn_up_shexp.weight": matrix("q4_k", inner, width),
            "ffn_down_shexp.weight": matrix(finer, width, inner),
        }
        if (index + 1) % 4:
            layer |= {
                "attn_qkv.weight": matrix(finer, 8192, width),
                "attn_gate.weight": matrix("q4_k", 4096, width),
                "ssm_alpha.weight": matrix("q4_k", 32, width),
                "ssm_beta.weight": matrix("q4_k", 32, width),
                "ssm_conv1d.weight": floats(8192, 4),
                "ssm_a": floats(32, value=-0.05),
                "ssm_dt.bias": floats(32),
                "ssm_norm.weight": floats(128, value=0.1),
                "ssm_out.weight": matrix("q4_k", width, 4096),
            }
        else:
            layer |= {
                "attn_q.weight": matrix("q4_k", 8192, width),
                "attn_k.weight": matrix("q4_k", 512, width),
                "attn_v.weight": matrix(finer, 512, width),
                "attn_output.weight": matrix("q4_k", width, 4096),
                "attn_q_norm.weight": floats(256, value=1),
                "attn_k_norm.weight": floats(256, value=1),
            }
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    settings = {
        **{"block_count": layers, "context_length": 262144, "embedding_length": width},
        **{"attention.head_count": 16, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6},
        **{"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4},
        **{"rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16},
        **{"ssm.time_step_rank": 32, "ssm.inner_size": 4096, "expert_count": experts, "expert_used_count": 8},
        **{"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner},
    }
    return "qwen35moe", settings, tensors


def gpt_oss(layers: int = 24) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    width, experts = 2880, 32
    tensors = embeddings("q8_0", 201088 * layers // 24, width, correlation_for(experts, 4))
    for index in range(layers):
        modules = {
            "attn_q": matrix("q8_0", 4096, width),
            "attn_k": matrix("q8_0", 512, width),
            "attn_v": matrix("q8_0", 512, width),
            "attn_output": matrix("q8_0", width, 4096),
            "ffn_gate_inp": floats(experts, width),
            **{f"ffn_{part}_exps": matrix("mxfp4", experts, width, width) for part in ("gate", "up", "down")},
        }
        for name, weight in modules.items():
            tensors[f"blk.{index}.{name}.weight"] = weight
            tensors[f"blk.{index}.{name}.bias"] = floats(*weight.shape[:-1], value=0)
        tensors[f"blk.{index}.attn_norm.weight"] = floats(width, value=0.02)
        tensors[f"blk.{index}.post_attention_norm.weight"] = floats(width, value=0.05)
        tensors[f"blk.{index}.attn_sinks.weight"] = floats(64)
    settings = {
        **{"block_count": layers, "context_length": 131072, "embedding_length": width, "feed_forward_length": width},
        **{"attention.head_count": 64, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5},
        **{"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128},
        **{"rope.freq_base": 150000.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0},
        **{"rope.scaling.original_context_length": 4096},
        **{"expert_count": experts, "expert_used_count": 4, "expert_feed_forward_length": width},
    }
    return "gpt-oss", settings, tensors


def write(path: str, architecture: str, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    size = tensors["token_embd.weight"].shape[0]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), "ab", *(f"t{token}" for token in range(257, size))])
    writer.add_token_types([1] * (size - 1) + [3])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(size - 1)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.dtype.upper()]
        size_bytes = int(np.prod(gguf.quants.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.make())
    writer.close()


if __name__ == "__main__":
    shapes = {"qwen3.6-35b-a3b": qwen, "gpt-oss-20b": gpt_oss}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=shapes)
    parser.add_argument("file")
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    write(given.file, *(shapes[given.shape](given.layers) if given.layers else shapes[given.shape]()))
