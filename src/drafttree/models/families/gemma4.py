"""Gemma 4: Gemma 3 with wider global heads. Some sizes add shared caches and per-layer embeddings, or experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from drafttree.backends.ops import AttentionOptions
from drafttree.formats.gguf_checkpoint import GgufMap, Metadata, Tensors
from drafttree.models import gguf_config
from drafttree.models.blocks import Attention, Block, DenseAndSparseMlp, Mlp, PerLayerInput
from drafttree.models.config import FULL, SLIDING, Config, refuse
from drafttree.models.decoder import Parts
from drafttree.models.experts import Mixture, read_mixture
from drafttree.models.families import gemma3
from drafttree.models.families.llama import GroupedHeads
from drafttree.models.loader import Loader
from drafttree.models.rope import Rope, read_rope_of
from drafttree.params import check_integer

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "query_pre_attn_scalar": 1,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class Gemma4(gemma3.Gemma3):
    plus_one = False

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, UNIFIED_DEFAULTS if "unified" in raw["model_type"] else DEFAULTS)
        config = self.config
        layers = len(self.kinds)
        self.first_shared = layers - check_integer(
            "The config's num_kv_shared_layers", config.get("num_kv_shared_layers", 0), 0, layers
        )
        # A layer from there on reads the cache of the last unshared layer of its type.
        self.last_unshared = {kind: index for index, kind in enumerate(self.kinds[: self.first_shared])}
        if len(self.last_unshared) < len(set(self.kinds)):
            refuse("num_kv_shared_layers", layers - self.first_shared, ["those that leave a layer of each type"])
        self.per_layer_size = check_integer(
            "The config's hidden_size_per_layer_input", config.get("hidden_size_per_layer_input", 0), 0, 2**14
        )
        if self.per_layer_size:
            config.require({"vocab_size_per_layer_input": (self.vocab_size,)})
        self.mixture = None
        if config.get("enable_moe_block"):
            size_key = "expert_intermediate_size" if config.get("expert_intermediate_size") else "moe_intermediate_size"
            self.mixture = replace(read_mixture(config, size_key, "top_k_experts"), activation=self.activation)

    def read_layer_types(self) -> list[str]:
        return [*super().read_layer_types()[:-1], FULL]  # As in transformers.

    def _heads_of(self, index: int) -> GroupedHeads:
        """Newer configs list each layer's changes. Older ones have keys for the global layers."""
        config = self.config
        changes: dict[str, Any] = {}
        if (listed := config.get("per_layer_config")) is not None:
            if not isinstance(listed, dict) or not all(isinstance(item, dict) for item in listed.values()):
                refuse("per_layer_config", listed)
            changes = next((item for key, item in listed.items() if key.lstrip("0") == str(index).lstrip("0")), {})
            if changes.keys() - {"head_dim", "num_key_value_heads"}:
                refuse("per_layer_config", changes)
        elif self.kinds[index] == FULL:
            changes = {"head_dim": config.get("global_head_dim")}
            if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
                changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
        return GroupedHeads(Config(changes, config.raw))

    def read_ropes(self) -> Sequence[Rope | None]:
        shapes = [(kind, self._heads_of(index).head_size) for index, kind in enumerate(self.kinds)]
        ropes = {(kind, size): read_rope_of(self.config.raw, kind, size, ROPES[kind]) for kind, size in set(shapes)}
        return [ropes[shape] for shape in shapes]

    def attention(self, loader: Loader, index: int) -> Attention:
        name, kind, heads = f"model.layers.{index}.self_attn", self.kinds[index], self._heads_of(index)
        is_shared = index >= self.first_shared
        source = self.last_unshared[kind] if is_shared else index
        if heads.kv_shape != self._heads_of(source).kv_shape:
            refuse("per_layer_config", self.config.get("per_layer_config"), ["one shape for layers that share a cache"])
        options = AttentionOptions(
            self.score_scale,
            self.window if kind == SLIDING else 0,
            query_norm=self.norm(loader, f"{name}.q_norm", heads.head_size),
        )
        if is_shared:
            parts = ["q_proj"]
            loader.skip(f"{name}.k_proj", f"{name}.v_proj", f"{name}.k_norm")
        else:
            keys_are_values = kind == FULL and self.config.get("attention_k_eq_v")
            parts = ["q_proj", "k_proj"] if keys_are_values else ["q_proj", "k_proj", "v_proj"]
            options = options._replace(
                key_norm=self.norm(loader, f"{name}.k_norm", heads.head_size),
                value_norm=loader.ops.norm(np.ones(heads.head_size, np.float32), self.epsilon),
            )
        return Attention(
            norm=self.norm(loader, f"model.layers.{index}.input_layernorm"),
            projections=heads.projections(loader, name, self.qkv_bias, parts),
            output=heads.output(loader, name, self.output_bias),
            output_norm=self.norm(loader, f"model.layers.{index}.post_attention_layernorm"),
            layer=source,
            kv_shape=heads.kv_shape,
            options=options,
            rope=self.ropes[index],
        )

    def _layer_scalar(self, loader: Loader, index: int) -> float:
        """It multiplies a layer's whole output."""
        return float(loader.floats(f"model.layers.{index}.layer_scalar", 1)[0])

    def _per_layer_input(self, loader: Loader, index: int) -> PerLayerInput:
        name, size = f"model.layers.{index}", self.per_layer_size
        return PerLayerInput(
            gate=loader.linear(f"{name}.per_layer_input_gate", size, self.hidden_size),
            activation=self.activation,
            projection=self._load_projection(index),
            embedding_norm=self._embedding_norm,
            columns=(index * size, size),
            output=loader.linear(f"{name}.per_layer_projection", self.hidden_size, size),
            output_norm=self.norm(loader, f"{name}.post_per_layer_input_norm"),
        )

    def _with_experts(self, loader: Loader, index: int, dense: Mlp, mixture: Mixture) -> DenseAndSparseMlp:
        name, width = f"model.layers.{index}", self.hidden_size
        scales = f"{name}.router.per_expert_scale"
        is_folded = loader.is_gguf and scales not in loader.unused  # Into the scales of the down projections.
        assert dense.output_norm is not None
        return DenseAndSparseMlp(
            dense=replace(dense, output_norm=None),
            dense_output_norm=self.norm(loader, f"{name}.post_feedforward_layernorm_1"),
            router_norm=loader.ops.norm(loader.floats(f"{name}.router.scale", width) * width**-0.5, self.epsilon),
            router=mixture.router(loader, f"{name}.router.proj"),
            sparse_norm=self.norm(loader, f"{name}.pre_feedforward_layernorm_2"),
            experts=mixture.experts(loader, name, scales=1.0 if is_folded else loader.floats(scales, mixture.count)),
            sparse_output_norm=self.norm(loader, f"{name}.post_feedforward_layernorm_2"),
            output_norm=dense.output_norm,
        )

    def layer(self, loader: Loader, index: int) -> Sequence[Block]:
        is_wide = index >= self.first_shared and self.config.get("use_double_wide_mlp")
        mlp = self.mlp(loader, index, size=self.intermediate_size * (2 if is_wide else 1))
        blocks: list[Attention | Mlp | DenseAndSparseMlp | PerLayerInput] = [
            self.attention(loader, index),
            self._with_experts(loader, index, mlp, self.mixture) if self.mixture else mlp,
        ]
        if self.per_layer_size:
            blocks.append(self._per_layer_input(loader, index))
        blocks[-1].sum_scale = self._layer_scalar(loader, index)
        return blocks

    def parts(self, loader: Loader) -> Parts:
        size, layers, width = self.per_layer_size, len(self.kinds), self.hidden_size
        if not size:
            return super().parts(loader)
        self._embedding_norm = self.norm(loader, "model.per_layer_projection_norm", size)
        self._load_projection = loader.linear_by_layer(
            "model.per_layer_model_projection", layers, size, width, width**-0.5
        )
        table = loader.mapped("model.embed_tokens_per_layer", self.vocab_size, layers * size, size**0.5)
        return replace(super().parts(loader), per_layer_table=table)


def _gguf_config(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    """A file's plain keys describe the global layers, and those that end in _swa the local ones."""
    hparam = metadata.hparam
    config = gguf_config.read_config(metadata, tensors, sparse=True)
    layers = config["num_hidden_layers"]
    kinds = gguf_config.read_layer_types(metadata, layers, period=6)
    head_sizes = {FULL: config["head_dim"], SLIDING: hparam("attention.key_length_swa", int)}
    kv_heads = metadata.by_layer("attention.head_count_kv", int, layers)
    mlp_sizes = metadata.by_layer("feed_forward_length", int, layers)
    first_global = f"blk.{[*kinds, FULL].index(FULL)}"
    return config | {
        "model_type": "gemma4_text",
        "enable_moe_block": "num_local_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
        "layer_types": kinds,
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "sliding_window": hparam("attention.sliding_window", int),
        "rope_parameters": {
            FULL: config["rope_parameters"],
            SLIDING: {"rope_theta": hparam("rope.freq_base_swa", float, 1e4)},
        },
        "attention_k_eq_v": f"{first_global}.attn_k.weight" in tensors
        and f"{first_global}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": hparam("attention.shared_kv_layers", int, 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": hparam("embedding_length_per_layer_input", int, 0),
        "final_logit_softcapping": hparam("final_logit_softcapping", float, 0),
    }


def _split_qkv(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    rows = {
        int(index): (config["num_attention_heads"] * own["head_dim"], own["num_key_value_heads"] * own["head_dim"])
        for index, own in config["per_layer_config"].items()
    }
    return gguf_config.split_qkv(tensors, rows)


GGUF_NAMES = {
    **gemma3.GGUF_NAMES,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **gguf_config.expert_names("experts", router="router.proj"),
    **gguf_config.in_layers(
        {
            "ffn_gate_inp.scale": "router.scale",
            "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # In Ollama's own files.
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
        }
    ),
}
GGUF = {"gemma4": GgufMap(_gguf_config, _split_qkv, GGUF_NAMES)}
