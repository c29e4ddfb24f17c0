"""Writes random weights in the shapes of Llama-3.1-8B and Llama-3.2-1B, with the drafter's acceptance scripted in them.

The embedding outweighs what the layers add, and those of the first `SCRIPTED` tokens are orthogonal. So the output head
alone decides what follows such a token. The target counts upwards. The drafter ranks eight tokens, among which the
right one has a rank that was drawn for each token. Its confidence is always the same, and tells nothing.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, SCRIPTED = 128256, 2048
# How often the drafter's guess of each rank is right, in the first half of the scripted tokens and in the second.
WITH_RUNNERS_UP = (0.75, 0.11, 0.045, 0.025, 0.015, 0.01, 0.007, 0.005)
FIRST_ONLY = (0.75, 0, 0, 0, 0, 0, 0, 0)
EMBEDDING_SCALE, TOP_LOGIT, LOGIT_GAP = 32, 30, 2


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    head_dim: int


TARGET, DRAFTER = Shape(4096, 14336, 32, 128), Shape(2048, 8192, 16, 64)


def _normal(*shape: int, deviation: float = 0.02) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * deviation).bfloat16()


def _layer(shape: Shape) -> dict[str, torch.Tensor]:
    width, inner, _, head = shape
    matrices = {
        **{f"self_attn.{part}_proj": (width, width) for part in "qo"},
        **{f"self_attn.{part}_proj": (8 * head, width) for part in "kv"},
        **{f"mlp.{part}_proj": (inner, width) for part in ("gate", "up")},
        "mlp.down_proj": (width, inner),
    }
    norms = {name: 1 + _normal(width) for name in ("input_layernorm", "post_attention_layernorm")}
    return {name: _normal(*size) for name, size in matrices.items()} | norms


def _ranks(shares: Sequence[float], count: int) -> torch.Tensor:
    """The right token's rank after each of `count` tokens, with exactly these shares. It may be past the last."""
    return torch.bucketize((torch.randperm(count) + 0.5) / count, torch.tensor(shares).cumsum(0))


def _script(is_drafter: bool) -> torch.Tensor:
    """[next token, token]: the logits."""
    tokens, logits = torch.arange(SCRIPTED), torch.zeros(SCRIPTED, SCRIPTED)
    right = torch.cat([_ranks(shares, SCRIPTED // 2) for shares in (WITH_RUNNERS_UP, FIRST_ONLY)]) * is_drafter
    for rank in range(len(FIRST_ONLY) if is_drafter else 1):
        guesses = torch.where(right == rank, tokens + 1, tokens + 200 * (rank + 1)) % SCRIPTED
        logits[guesses, tokens] = TOP_LOGIT - LOGIT_GAP * rank
    return logits.cuda()


def _ends(width: int, is_drafter: bool) -> dict[str, torch.Tensor]:
    embedding, head = _normal(VOCABULARY, width, deviation=EMBEDDING_SCALE), _normal(VOCABULARY, width)
    basis = torch.linalg.qr(torch.randn(width, SCRIPTED, device="cuda")).Q.T
    embedding[:SCRIPTED] = basis * EMBEDDING_SCALE * width**0.5
    head[:SCRIPTED] = _script(is_drafter) @ basis / width**0.5
    return {"model.embed_tokens": embedding, "model.norm": 1 + _normal(width), "lm_head": head}


def _tokenizer() -> Tokenizer:
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"t{token}" for token in range(256, VOCABULARY))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def write(folder: Path, shape: Shape) -> Path:
    """Keeps a checkpoint that is there already."""
    if (folder / "config.json").exists():
        return folder
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for index in range(-1, shape.num_hidden_layers):
        prefix, part = (
            (f"model.layers.{index}.", _layer(shape)) if index >= 0 else ("", _ends(shape[0], shape == DRAFTER))
        )
        tensors, file = (
            {f"{prefix}{name}.weight": value for name, value in part.items()},
            f"model-{index + 1}.safetensors",
        )
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    _tokenizer().save(str(folder / "tokenizer.json"))
    config = {
        **{"model_type": "llama", "vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1, "dtype": "bfloat16"},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        **{"rope_theta": 500000.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": False},
    }
    (folder / "config.json").write_text(json.dumps(config | shape._asdict()))
    return folder
