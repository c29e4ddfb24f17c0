"""Each family reads its config, and names its tensors to build a model from blocks."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from drafttree.formats.gguf_checkpoint import GgufMap
from drafttree.models.base import Model
from drafttree.models.config import Config, refuse
from drafttree.models.families import llama
from drafttree.models.families.bart import Bart
from drafttree.models.families.gpt2 import Gpt2
from drafttree.models.families.llama import Llama
from drafttree.models.families.mamba import Granite, Mamba2
from drafttree.models.families.opt import Opt
from drafttree.models.families.t5 import T5
from drafttree.models.loader import Loader


class Family(Protocol):
    """Made from a config alone, so that a model can be refused before its weights are fetched."""

    prefix: str  # Dropped from the start of tensors' names, since some checkpoints have it and others do not.
    ignored: str  # A pattern for the tensors that hold no weights.

    def build(self, loader: Loader) -> Model: ...


FAMILIES: dict[str, Callable[[Mapping[str, Any]], Family]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "gpt2": Gpt2,
    "opt": Opt,
    "mamba2": Mamba2,
    "granitemoehybrid": Granite,
    "t5": T5,
    "bart": Bart,
}
GGUF_ARCHITECTURES: dict[str, GgufMap] = {**llama.GGUF}  # By a file's general.architecture.


def read_family(raw: Mapping[str, Any]) -> Family:
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        refuse("model_type", name, FAMILIES)
    Config(raw, {}).require({"quantization_config": (), "auto_map": ()})
    return FAMILIES[name](raw)
