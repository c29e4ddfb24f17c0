"""Other engines' names and values for the fields of a request.

A field that cannot change the answer is accepted. One that would, and that we lack, is refused by name.
"""

import math
from collections.abc import Iterator
from typing import Any

from drafttree.server.failure import Failure

# Our names, with those of llama.cpp, Ollama, vLLM, KoboldCpp, Mistral and text-generation-webui.
SYNONYMS = {
    "max_tokens": ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "stop": ("stop_sequences", "stop_sequence", "stopping_strings"),
    "seed": ("random_seed", "sampler_seed"),
    "ignore_eos": ("ban_eos_token",),
    "n": ("n_cmpl",),
    "enable_thinking": ("think",),
}
OUR_NAMES = {synonym: name for name, synonyms in SYNONYMS.items() for synonym in synonyms}
WHOLE_NUMBERS = ("max_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed", "n", "logprobs", "top_logprobs")

IGNORED = {
    # Labels and hints.
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "chat_id", "session_id"),
    # How another engine would run the request, and what it would report.
    *("keep_alive", "num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "n_keep", "use_mmap", "use_mlock"),
    *("id_slot", "slot_id", "timings_per_token", "return_progress", "truncation_length", "max_context_length"),
    *("speculative.n_min", "speculative.n_max", "speculative.p_min", "spaces_between_special_tokens"),
    # Settings of samplers that must be off.
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "smoothing_curve", "length_penalty", "early_stopping"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "negative_prompt"),
    *("dynatemp_exponent", "dynatemp_low", "dynatemp_high"),
}
# What we lack, with the values at which it does nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "dry_multiplier", "xtc_probability", "min_length"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "n_probs", "nsigma", "skew"), (0,)),
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs", "num_beams", "best_of", "guidance_scale"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "rep_pen_slope", "n"), (1,)),
    **dict.fromkeys(("dynamic_temperature", "temperature_last", "use_beam_search", "echo", "return_tokens"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "continue_final_message", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("do_sample", "add_bos_token", "penalize_nl", "include_reasoning"), (True,)),
    **dict.fromkeys(("grammar", "grammar_string", "suffix", "custom_token_bans"), ("",)),
    **dict.fromkeys(("bad_words", "banned_strings", "lora", "documents", "functions", "tools"), ([],)),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
}
# How many of the last tokens the penalties see, with the value that means all of them.
PENALTY_WINDOWS = {"repeat_last_n": -1, "repetition_penalty_range": 0, "rep_pen_range": 0}
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
BARE_FORMATS = ({"type": "text"}, {"type": "json_object"})  # A schema in another field takes their place.


def _schema(schema: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _respelled(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """One field, as ours. It may stand for several, or for none."""
    match name := OUR_NAMES.get(name, name), value:
        case _, None:
            pass
        case "options", dict():  # Ollama's.
            for inner in value.items():
                yield from _respelled(*inner)
        case "json_schema" | "guided_json" | "format", dict():
            yield "response_format", _schema(value)
        case "structured_outputs", {"json": dict() as schema, **rest} if not any(rest.values()):
            yield "response_format", _schema(schema)
        case "format", "json":
            yield "response_format", {"type": "json_object"}
        case "reasoning", {"effort": effort, **rest} if not rest:
            yield "reasoning_effort", effort
        case "do_sample", False:
            pass  # `respell` sets the temperature.
        case "top_k", -1:
            yield name, 0
        case "stop", str() | list():
            yield name, [stop for stop in ([value] if isinstance(value, str) else value) if stop != ""]
        case "logit_bias", list() if all(isinstance(pair, list) and len(pair) == 2 for pair in value):  # llama.cpp's.
            yield name, {str(token): -math.inf if bias is False else bias for token, bias in value}
        case _, float() if name in WHOLE_NUMBERS and value.is_integer():
            yield name, int(value)
        case _:
            yield name, value


def respell(given: dict[str, Any]) -> dict[str, Any]:
    """A body in our own names. Nulls are left out."""
    fields: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for source, given_value in given.items():
        for name, value in _respelled(source, given_value):
            if name == "response_format" and name in fields and value in BARE_FORMATS:
                continue
            if name == "response_format" and fields.get(name) in BARE_FORMATS:
                del fields[name]
            if name in fields and fields[name] != value:
                raise Failure(400, f"{sources[name]} and {source} both set {name}, and differ; send one of them.", name)
            fields[name], sources[name] = value, source
    if given.get("do_sample") is False:
        fields["temperature"] = 0
    return fields


def check_unused(name: str, value: Any, fields: dict[str, Any]) -> None:
    """Refuses a field that we do not apply, unless the answer would be the same if we did."""
    neutral = NEUTRAL.get(name, ())
    if name in PENALTY_WINDOWS:
        penalizes = any(fields.get(penalty, off) != off for penalty, off in NO_PENALTIES.items())
        neutral = (PENALTY_WINDOWS[name],) if penalizes else (value,)
    if name in IGNORED or value in neutral:
        return
    if neutral:
        raise Failure(
            400, f"{name} is {value!r:.80}, which is not supported; give {neutral[0]!r}, or leave it out.", name
        )
    raise Failure(400, f"The field {name!r:.80} is not supported; leave it out.", name[:80])
