"""What a checkpoint says about how to generate."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.params import SamplingParams, check_integer

PLAIN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

# Settings that we do not apply, with the value at which they do nothing.
NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    fields: dict[str, Any]

    def fill(self, params: SamplingParams) -> SamplingParams:
        unset = {name: value for name, value in self.fields.items() if getattr(params, name) is None}
        if unset.get("max_tokens"):
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return dataclasses.replace(params, **unset)


def read_defaults(checkpoint: Checkpoint, tokenizer_end: int | None) -> GenerationDefaults:
    config = {key: value for key, value in checkpoint.generation_config.items() if value is not None}
    if ignored := [f"{key}={config[key]}" for key, idle in NOT_APPLIED.items() if config.get(key, idle) != idle]:
        warnings.warn(f"Decoding without {', '.join(ignored)}, which {checkpoint.name} asks for.", stacklevel=2)
    fields: dict[str, Any] = {name: config.get(name, default) for name, default in PLAIN_SAMPLING.items()}
    fields["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        fields["temperature"] = 0.0
    if fields["top_k"] == -1:
        fields["top_k"] = 0
    given = config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    ends = [*(given if isinstance(given, list) else [given]), tokenizer_end]
    try:
        SamplingParams(**fields)
        end_tokens = frozenset(check_integer("eos_token_id", end, 0) for end in ends if end is not None)
    except DrafttreeError as error:
        raise DrafttreeError(f"In the generation config of {checkpoint.name}: {error}") from error
    return GenerationDefaults(end_tokens, fields)
