"""Reads a Gemma 4 assistant from safetensors or GGUF, and points its layers at the target's cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from drafttree.backends.ops import Ids, Norm, Weight
from drafttree.drafters.published.base import Target
from drafttree.drafters.published.clusters import ClusteredHead
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models.blocks import Attention, Block
from drafttree.models.config import FULL, SLIDING, Config, refuse
from drafttree.models.families import gemma4, read_family
from drafttree.models.lm_head import LmHead
from drafttree.models.loader import Loader

DEFAULTS = {"backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
UNIFIED_DEFAULTS = DEFAULTS | {"backbone_hidden_size": 3840}
ORDERING = "masked_embedding.token_ordering"
INTEGERS = {"i32": np.int32, "i64": np.int64}


class AssistantParts(NamedTuple):
    pre_projection: Weight  # From [embedding; parent's state], each as wide as the target.
    blocks: Sequence[Block]
    norm: Norm
    post_projection: Weight
    head: LmHead | ClusteredHead
    bytes: int  # The memory that its matrices take.


class _Layers(gemma4.Gemma4):
    """Gemma 4's layers, all of which read keys and values that are cached elsewhere."""

    def __init__(self, config: Config) -> None:
        if not isinstance(text := config.get("text_config"), dict):
            refuse("text_config", text, ["the settings of the assistant's layers"])
        own = Config(text, {})
        own.require({"model_type": ("gemma4_text", "gemma4_unified_text")})
        own.require(
            {"hidden_size_per_layer_input": (0,), "use_double_wide_mlp": (False,), "enable_moe_block": (False,)}
        )
        own.require({"num_kv_shared_layers": (0, own.get("num_hidden_layers"))})
        model_type = own.get("model_type", config.raw["model_type"].replace("assistant", "text"))
        super().__init__(text | {"model_type": model_type, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
        self.first_shared = 0
        if self.window:
            self.window += 1  # transformers lets it see this far back from the last cached token, and that token too.


def _refuse_target(checkpoint: Checkpoint, target: Target, wanted: object, found: object) -> NoReturn:
    raise DrafttreeError(
        f"The drafter {checkpoint.name} is an assistant for a model with {wanted}, and {target.checkpoint.name} has "
        f"{found}; use the assistant that was made for this model."
    )


def _find_sources(checkpoint: Checkpoint, target: Target, layers: _Layers, width: int) -> dict[str, Attention]:
    """The target's last attention block of each type. A target of another family or size is refused."""
    family = read_family(target.checkpoint.config)
    if not isinstance(family, gemma4.Gemma4):
        _refuse_target(checkpoint, target, "the type gemma4", f"the type {target.checkpoint.config['model_type']}")
    if width != family.hidden_size:
        _refuse_target(checkpoint, target, f"a hidden size of {width}", family.hidden_size)
    if layers.vocab_size != family.vocab_size:
        _refuse_target(checkpoint, target, f"a vocabulary of {layers.vocab_size}", family.vocab_size)
    attentions = [
        block for layer in target.model.parts.layers for block in layer.blocks if isinstance(block, Attention)
    ]
    sources = dict(zip(family.kinds, attentions, strict=True))
    for kind in (FULL, SLIDING):
        if kind in layers.kinds and kind not in sources:
            _refuse_target(checkpoint, target, f"a layer of {kind}", "none")
    return sources


def _read_members(checkpoint: Checkpoint, clusters: int, vocab_size: int) -> Ids:
    """The tokens of each cluster."""
    tensor = checkpoint.tensors.get(ORDERING)
    ordering = (
        tensor.raw().view(INTEGERS[tensor.dtype]) if tensor and tensor.count and tensor.dtype in INTEGERS else None
    )
    if ordering is None or not np.array_equal(np.sort(ordering), np.arange(vocab_size)):
        raise DrafttreeError(
            f"The config of {checkpoint.name} has use_ordered_embeddings, which calls for a tensor {ORDERING} that "
            f"lists each of {vocab_size} tokens once; use the config and weights of one checkpoint."
        )
    return np.array(ordering, np.int32).reshape(clusters, -1)


def _read_head(checkpoint: Checkpoint, config: Config, layers: _Layers, loader: Loader) -> LmHead | ClusteredHead:
    """The assistant's own embedding serves only as its head. Its logits have no softcap, whatever the config says."""
    name = "model.embed_tokens"
    if "lm_head.weight" in loader.unused or not config.get("tie_word_embeddings", True):
        loader.skip(name)
        name = "lm_head"
    weight = loader.linear(name, layers.vocab_size, layers.hidden_size)
    if not config.get("use_ordered_embeddings"):
        return LmHead(loader.ops, weight)
    clusters = config.size("num_centroids")
    if layers.vocab_size % clusters:
        refuse("num_centroids", clusters, [f"the divisors of {layers.vocab_size}"])
    return ClusteredHead(
        loader.ops,
        weight,
        loader.linear("masked_embedding.centroids", clusters, layers.hidden_size),
        _read_members(checkpoint, clusters, layers.vocab_size),
        picked=config.size("centroid_intermediate_top_k", most=clusters),
    )


def read_assistant(checkpoint: Checkpoint, target: Target, format: str | None) -> AssistantParts:
    config = Config(checkpoint.config, UNIFIED_DEFAULTS if "unified" in checkpoint.config["model_type"] else DEFAULTS)
    config.require({"quantization_config": (), "auto_map": ()})
    layers, width = _Layers(config), config.size("backbone_hidden_size")
    sources = _find_sources(checkpoint, target, layers, width)

    ops = target.model.ops
    ignored = f"^{ORDERING}$" if config.get("use_ordered_embeddings") else "^$"
    loader = Loader(checkpoint, ops, format, "", ignored, None)
    size = sum(ops.weight_bytes(tensor, format) for tensor in loader.unused.values() if len(tensor.shape) == 2)
    blocks: list[Block] = []
    for index, kind in enumerate(layers.kinds):
        attention, mlp = layers.layer(loader, index)
        assert isinstance(attention, Attention)
        if attention.kv_shape != sources[kind].kv_shape:
            wanted, found = (f"{heads} of size {size}" for heads, size in (attention.kv_shape, sources[kind].kv_shape))
            _refuse_target(checkpoint, target, f"{kind} whose key heads are {wanted}", found)
        attention.place = sources[kind].place
        blocks += [attention, mlp]
    parts = AssistantParts(
        loader.linear("pre_projection", layers.hidden_size, 2 * width),
        blocks,
        layers.norm(loader, layers.final_norm),
        loader.linear("post_projection", width, layers.hidden_size),
        _read_head(checkpoint, config, layers, loader),
        size,
    )
    loader.finish()
    return parts


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """llama.cpp's converter drops the clusters. Where a file has them, it lacks their number to pick, so they go."""
    for name in [name for name in tensors if name.startswith("masked_embd_")]:
        del tensors[name]
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": metadata.hparam("embedding_length_out", int),
        "text_config": gemma4.GGUF["gemma4"].read_config(metadata, tensors),
    }


def _unchanged(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    return tensors


GGUF_NAMES = gemma4.GGUF_NAMES | {"nextn.pre_projection": "pre_projection", "nextn.post_projection": "post_projection"}
GGUF = GgufMap(_gguf_config, _unchanged, GGUF_NAMES)
