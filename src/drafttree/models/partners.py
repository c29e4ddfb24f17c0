"""The usual small partner of each family, for `draft="auto"`."""

import re
from pathlib import PurePath

from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.ollama_store import hub_style

# A pattern for the target's name, and its partner. Mistral publishes no small model with its tokenizer.
# A mixture of experts goes by its active weights. Beside the 3B of Qwen3-30B-A3B, the smallest sibling costs too much.
PARTNERS = [
    (r"smollm2-(360m|1\.7b)", "HuggingFaceTB/SmolLM2-135M{instruct}"),
    (r"smollm-(360m|1\.7b)", "HuggingFaceTB/SmolLM-135M{instruct}"),
    (r"llama-3(\.[123])?-(8|70|405)b", "unsloth/Llama-3.2-1B{instruct}"),  # Meta's own copy needs a token.
    (r"llama-2-(7|13|70)b", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"),
    (r"qwen2\.5-coder-(1\.5|3|7|14|32)b", "Qwen/Qwen2.5-Coder-0.5B{instruct}"),
    (r"qwen2\.5-(1\.5|3|7|14|32|72)b", "Qwen/Qwen2.5-0.5B{instruct}"),
    (r"qwen2-(1\.5|7|72)b", "Qwen/Qwen2-0.5B{instruct}"),
    (r"qwen3-(1\.7|4|8|14|32)b", "Qwen/Qwen3-0.6B{base}"),
    (r"qwen3\.[568]-(4|9|27)b(?!-a\d)", "Qwen/Qwen3.5-0.8B{base}"),
    (r"qwen3-(235b-a22b|coder-480b-a35b)", "Qwen/Qwen3-0.6B{base}"),
    (r"qwen3\.5-(122b-a10b|397b-a17b)", "Qwen/Qwen3.5-0.8B{base}"),
    (r"granite-4\.0-h-small", "ibm-granite/granite-4.0-h-350m"),
    (r"lfm2-(1\.2|2\.6)b", "LiquidAI/LFM2-350M"),
    (r"lfm2\.5-1\.2b", "LiquidAI/LFM2.5-350M"),
    (r"^gpt2(-medium|-large|-xl)?$", "distilbert/distilgpt2"),
    (r"^flan-t5-(base|large|xl|xxl)$", "google/flan-t5-small"),
    (r"^t5-(base|large|3b|11b)$", "google-t5/t5-small"),
]

# GGUF files are often renamed, so they are also matched by (model type, pre-tokenizer). Each entry names the family's
# smallest model that has a partner, and the number of weights that a target needs to be at least as large.
RELATIVES = {
    ("llama", "smollm"): ("smollm2-360m", 3e8),
    ("llama", "llama-bpe"): ("llama-3.1-8b", 7e9),
    ("qwen2", "qwen2"): ("qwen2.5-1.5b", 1.4e9),
    ("qwen3", "qwen2"): ("qwen3-1.7b", 1.6e9),
}


def usual_partner(model: str) -> str | None:
    """The partner for a hub name or path, by its last part."""
    name = PurePath(model).name.lower()
    for pattern, partner in PARTNERS:
        if re.search(pattern, name):
            instruct = "-Instruct" if "instruct" in name else ""
            base = "-Base" if "base" in name else ""
            return partner.format(instruct=instruct, base=base)
    return None


def find_partner(target: Checkpoint) -> str | None:
    partner = usual_partner(hub_style(target.name))
    vocabulary = target.vocabulary
    if partner or not vocabulary:
        return partner
    relative, weights = RELATIVES.get((target.config["model_type"], vocabulary.splitter), ("", 0))
    if sum(tensor.count for tensor in target.tensors.values()) < weights:
        return None
    return usual_partner(relative + ("-instruct" if vocabulary.template else "-base"))
