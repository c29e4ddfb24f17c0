"""What a checkpoint says about how to generate."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.base import Model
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
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


# The settings above that we do apply for an encoder-decoder. Old checkpoints keep them in config.json.
ANSWER_KEYS = ("no_repeat_ngram_size", "min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id")


class AnswerRules(NamedTuple):
    """What an encoder-decoder's checkpoint demands of the decoder's text."""

    start_token: int
    first_token: int | None  # Forced after the start token.
    last_token: int | None  # Forced where the answer reaches its limit.
    min_length: int  # Counts the start token.
    no_repeat: int  # No run of this many tokens comes twice; 0 allows any.


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    fields: dict[str, Any]
    answer: AnswerRules | None = None  # For an encoder-decoder.
    suppressed_tokens: tuple[int, ...] = ()

    def fill_unset(self, params: SamplingParams) -> SamplingParams:
        """`params` with the checkpoint's value in each unset field."""
        unset = {name: value for name, value in self.fields.items() if getattr(params, name) is None}
        if unset.get("max_tokens"):
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return dataclasses.replace(params, **unset)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """What a request runs with: `fill_unset`, and a bias of minus infinity on each suppressed token."""
        if self.suppressed_tokens:
            banned = dict.fromkeys(self.suppressed_tokens, -math.inf)
            params = dataclasses.replace(params, logit_bias={**(params.logit_bias or {}), **banned})
        return self.fill_unset(params)


def _suppressed_tokens(given: Any, vocabulary: int) -> tuple[int, ...]:
    """The ids in `suppress_tokens`. Those outside the vocabulary are dropped, as in transformers and llama.cpp."""
    if not isinstance(given, list) or not all(isinstance(token, int) for token in given):
        raise DrafttreeError(f"suppress_tokens is {given!r:.80}; give a list of token ids.")
    return tuple(token for token in given if 0 <= token < vocabulary)


def _answer_rules(config: dict[str, Any], vocabulary: int) -> AnswerRules:
    def token(key: str) -> int:
        return check_integer(key, config[key], 0, vocabulary - 1)

    def count(key: str) -> int:
        return check_integer(key, config.get(key, 0), 0)

    first, last = (token(key) if key in config else None for key in ("forced_bos_token_id", "forced_eos_token_id"))
    least = max(count("min_length"), count("min_new_tokens") + 1)
    start = token("bos_token_id" if config["decoder_start_token_id"] is None else "decoder_start_token_id")
    return AnswerRules(start, first, last, least, count("no_repeat_ngram_size"))


def read_defaults(checkpoint: Checkpoint, tokenizer_end: int | None, model: Model) -> GenerationDefaults:
    settings = checkpoint.generation_config or (checkpoint.config if model.max_source else {})
    config = {key: value for key, value in settings.items() if value is not None}
    starts = {key: checkpoint.config.get(key) for key in ("decoder_start_token_id", "bos_token_id")}
    unapplied = {key: idle for key, idle in NOT_APPLIED.items() if not (model.max_source and key in ANSWER_KEYS)}
    if ignored := [f"{key}={config[key]}" for key, idle in unapplied.items() if config.get(key, idle) != idle]:
        warnings.warn(f"Decoding without {', '.join(ignored)}, which {checkpoint.name} asks for.", stacklevel=2)
    fields: dict[str, Any] = {name: config.get(name, default) for name, default in PLAIN_SAMPLING.items()}
    fields["max_tokens"] = config.get("max_new_tokens")
    searches = model.max_source and config.get("num_beams", 1) != 1  # Greedy decoding is a beam of one.
    if config.get("do_sample", not searches) is False:
        fields["temperature"] = 0.0
    if fields["top_k"] == -1:
        fields["top_k"] = 0
    fields.update(checkpoint.sampling)
    given = config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    ends = [*(given if isinstance(given, list) else [given]), tokenizer_end]
    try:
        if model.max_source and "max_length" in config:
            fields["max_tokens"] = fields["max_tokens"] or check_integer("max_length", config["max_length"], 2) - 1
        SamplingParams(**fields)
        answer = _answer_rules({**starts, **config}, model.vocab_size) if model.max_source else None
        end_tokens = frozenset(check_integer("eos_token_id", end, 0) for end in ends if end is not None)
        suppressed = _suppressed_tokens(config.get("suppress_tokens", []), model.vocab_size)
    except DrafttreeError as error:
        raise DrafttreeError(f"In the generation config of {checkpoint.name}: {error}") from error
    return GenerationDefaults(end_tokens, fields, answer, suppressed)
