"""Reads a model from Ollama's store: its GGUF file, with the settings that Ollama keeps beside it."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from drafttree.errors import DamagedFile, DrafttreeError
from drafttree.formats.checkpoint import CONTROL, Checkpoint, Vocabulary, read_json, read_text
from drafttree.formats.gguf_checkpoint import GgufMap, read_gguf_checkpoint
from drafttree.formats.ollama_store import PREFIX, OllamaModel, find_model
from drafttree.params import SamplingParams

# Ollama's parameters, and their names in SamplingParams.
SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
    "seed": "seed",
    "stop": "stop",
}
# Parameters that we do not apply, with the value at which they do nothing.
IDLE = {"typical_p": 1, "tfs_z": 1, "mirostat": 0, "presence_penalty": 0, "frequency_penalty": 0}

# Ollama's files of Gemma 3 have only a Go template. The model knows no system role: that text opens the user's turn.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}{{ '\\n' }}{% endif %}"
    "{{ turn.content | trim }}{{ '\\n\\n' if turn.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)

FROM_THE_HUB = "use a GGUF file of the model from the hub, as in owner/model-GGUF:Q4_K_M"


def _is_remote(model: OllamaModel) -> bool:
    with suppress(DrafttreeError):
        return "config" in model.layers and bool(read_json(model.blob("config")).get("remote_host"))
    return False


def _require_plain_gguf(name: str, model: OllamaModel) -> None:
    if "model" not in model.layers:
        if "tensor" in model.layers:
            raise DrafttreeError(f"{name} is stored as separate tensors, not as GGUF; {FROM_THE_HUB}.")
        if _is_remote(model):
            raise DrafttreeError(f"{name} is a cloud model, with no weights on this machine; pull a tag that has them.")
        raise DrafttreeError(f"The manifest of {name} names no weights; {model.remedy}.")
    if "adapter" in model.layers:
        raise DrafttreeError(
            f"{name} has a LoRA adapter, which is not supported; merge it into the weights, "
            f"or run the model without it by giving the path {model.layers['model']}."
        )


def _sampling(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Ollama's parameters that are fields of SamplingParams."""
    fields = {field: params[key] for key, field in SAMPLING.items() if params.get(key) is not None}
    for field, unlimited in (("max_tokens", None), ("top_k", 0)):
        if isinstance(fields.get(field), int) and fields[field] <= 0:
            fields[field] = unlimited
    try:
        checked = SamplingParams(**fields)
    except DrafttreeError as error:
        raise DrafttreeError(f"In the parameters of {name}: {error}") from error
    return {field: getattr(checked, field) for field in fields}


def _with_sampling(checkpoint: Checkpoint, vocabulary: Vocabulary, sampling: dict[str, Any]) -> Checkpoint:
    """A stop that spells a control token becomes an end token, since such tokens are left out of the text."""
    stops = sampling.get("stop", ())
    ends = {text: id for id, text in enumerate(vocabulary.tokens) if text in stops and vocabulary.kinds[id] == CONTROL}
    generation = {**checkpoint.generation_config, "eos_token_id": sorted({*vocabulary.end_tokens, *ends.values()})}
    texts = tuple(stop for stop in stops if stop not in ends)
    return replace(checkpoint, generation_config=generation, sampling={**sampling, "stop": texts or None})


def _warn_of_unapplied(name: str, model: OllamaModel, params: Mapping[str, Any], template: str | None) -> None:
    def warn(message: str) -> None:
        warnings.warn(message, stacklevel=3)

    if others := [f"{key}={value}" for key, value in params.items() if key not in SAMPLING and value != IDLE.get(key)]:
        warn(f"Decoding without {', '.join(others)}, which {name} asks for.")
    if not template:
        warn(f"{name} has no Jinja chat template, so it only continues raw text; to chat, {FROM_THE_HUB}.")
    system = read_text(model.blob("system")).strip() if "system" in model.layers else ""
    if system not in (template or ""):  # Often it repeats the template's own default.
        shown = system if len(system) <= 200 else f"{system:.200}..."
        warn(f"The system message of {name} is not applied; to use it, send it in your chat: {shown!r}")
    if "messages" in model.layers:
        warn(f"The example messages of {name} are not applied; to use them, send those in {model.layers['messages']}.")


def read_ollama_checkpoint(given: str, architectures: Mapping[str, GgufMap]) -> Checkpoint:
    model = find_model(given)
    name = PREFIX + model.name
    _require_plain_gguf(name, model)
    try:
        params = read_json(model.blob("params")) if "params" in model.layers else {}
        sampling = _sampling(name, params)
        checkpoint = read_gguf_checkpoint(name, model.blob("model"), architectures)
        assert checkpoint.vocabulary
        vocabulary = checkpoint.vocabulary
        if not vocabulary.template and checkpoint.config["model_type"] == "gemma3_text":
            vocabulary = replace(vocabulary, template=GEMMA3_TEMPLATE)
        _warn_of_unapplied(name, model, params, vocabulary.template)
    except DamagedFile as damage:
        raise DrafttreeError(
            f"{damage.problem}; run `ollama rm {model.name}`, and pull or create it again."
        ) from damage
    return _with_sampling(replace(checkpoint, vocabulary=vocabulary), vocabulary, sampling)
