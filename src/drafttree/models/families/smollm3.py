"""SmolLM3: a Llama without RoPE in every fourth layer."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafttree.formats.gguf_checkpoint import GgufMap
from drafttree.models import gguf_config
from drafttree.models.config import FULL, SLIDING, refuse
from drafttree.models.families.llama import Llama
from drafttree.models.rope import Rope

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


class SmolLm3(Llama):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(raw, DEFAULTS)

    def _rotating_layers(self) -> list[int]:
        """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
        layers, interval = (
            self.config.size("num_hidden_layers", most=2**14),
            self.config.size("no_rope_layer_interval", 4),
        )
        flags = self.config.get("no_rope_layers") or [(index + 1) % interval for index in range(layers)]
        if not isinstance(flags, list) or len(flags) < layers:
            refuse("no_rope_layers", flags, [f"lists of {layers} flags"])
        return flags

    def read_layer_types(self) -> list[str]:
        rotates = self._rotating_layers()
        return self.config.layer_types((FULL, SLIDING), lambda index: FULL if rotates[index] else SLIDING)

    def read_ropes(self) -> Sequence[Rope | None]:
        pairs = zip(super().read_ropes(), self._rotating_layers(), strict=False)
        return [rope if rotates else None for rope, rotates in pairs]


GGUF = {"smollm3": GgufMap(gguf_config.read_permuted_config, gguf_config.split_and_unpermute, gguf_config.NAMES)}
