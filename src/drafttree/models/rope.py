"""Rotary positions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafttree.backends.ops import Floats, RopeAngles
from drafttree.models.config import refuse
from drafttree.params import check_number

ORIGINAL = "original_max_position_embeddings"
KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL, "llama_4_scaling_beta"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("divisors", "amplitude"),  # Our own, for what GGUF files hold.
    # These change nothing for text, or in transformers.
    *("mrope_section", "mrope_interleaved", "max_position_embeddings", "finetuned", "attn_factor"),
}


@dataclass(frozen=True, eq=False)
class Rope:
    """An attention layer's rotary embedding. A pass computes the angles once for all layers that hold this object."""

    usual: RopeAngles
    long: RopeAngles | None = None  # LongRoPE's, for contexts beyond the original one.
    original_context: float = 0

    def angles(self, max_context: int) -> RopeAngles:
        """LongRoPE's choice goes by the limit, and not by a text's length, so that a token has one rotation."""
        return self.long if self.long and max_context > self.original_context else self.usual


class _Parameters:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def number(self, key: str, default: float | None = None, least: float = 1e-3) -> float:
        return check_number(f"The config's RoPE parameter {key}", self.values.get(key, default), least, 1e15)

    def numbers(self, key: str, count: int) -> Floats:
        given = self.values.get(key)
        if not isinstance(given, list) or len(given) != count:
            refuse(f"the RoPE parameter {key}", given, [f"{count} numbers"])
        return np.array([check_number(f"A number in RoPE's {key}", item, 1e-3, 1e38) for item in given], np.float32)


def _llama3(rope: _Parameters, frequencies: Floats) -> Floats:
    """Waves that turned often within the original context stay, slow ones are stretched, and those between blend."""
    factor, low, high, original = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL))
    turns = original * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / factor), np.float32)


def _yarn(rope: _Parameters, frequencies: Floats, factor: float) -> Floats:
    """The same idea, with a blend that is linear in the wave's index."""
    pairs = len(frequencies)

    def index_at(turns: float) -> float:
        return (
            pairs
            * math.log(rope.number(ORIGINAL) / (2 * math.pi * turns))
            / math.log(rope.number("rope_theta", least=1.001))
        )

    low, high = index_at(rope.number("beta_fast", 32)), index_at(rope.number("beta_slow", 1))
    if rope.values.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
    return np.asarray(frequencies * (1 - stretched + stretched / factor), np.float32)


def _yarn_amplitude(rope: _Parameters, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.number(key, 0, least=0) for key in ("mscale", "mscale_all_dim"))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _read_parameters(raw: Mapping[str, Any]) -> _Parameters:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        refuse("rope_scaling", given)
    if raw.get("rope_interleaved"):
        refuse("rope_interleaved", raw["rope_interleaved"])
    values = {"rope_theta": 10000.0, ORIGINAL: raw.get("max_position_embeddings")}
    for source, keys in ((raw, ["rope_theta", "partial_rotary_factor"]), (given, given), (raw, [ORIGINAL])):
        values |= {key: source[key] for key in keys if source.get(key) is not None}  # The last wins.
    for key in values.keys() - KNOWN_KEYS:  # The keys of another kind are harmless leftovers.
        refuse(f"the RoPE parameter {key}", values[key])
    return _Parameters(values)


def read_rope(raw: Mapping[str, Any], head_size: int) -> Rope:
    """Reads a config's `rope_parameters`, or its older `rope_theta` and `rope_scaling`."""
    rope = _read_parameters(raw)
    kind = rope.values.get("rope_type") or rope.values.get("type") or "default"
    if not isinstance(kind, str) or kind not in KINDS:
        refuse("rope_type", kind, KINDS)
    turning = int(head_size * rope.number("partial_rotary_factor", 1))
    # "proportional" pairs dimensions across the whole head, and leaves the slow pairs still.
    width = head_size if kind == "proportional" else turning
    if head_size % 2:
        refuse("head_dim", head_size, ["the even numbers"])
    if width % 2 or not 0 < turning <= head_size:
        refuse("partial_rotary_factor", rope.values["partial_rotary_factor"], ["those that turn whole pairs"])
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    frequencies = np.asarray(1 / np.float32(rope.number("rope_theta")) ** exponents, np.float32)
    frequencies[turning // 2 :] = 0
    if "divisors" in rope.values:
        frequencies /= rope.numbers("divisors", len(frequencies))

    amplitude = 1.0
    long = None
    if kind in ("linear", "proportional"):
        frequencies /= rope.number("factor", None if kind == "linear" else 1)
    elif kind == "llama3":
        frequencies = _llama3(rope, frequencies)
    elif kind in ("yarn", "longrope"):
        original = rope.number(ORIGINAL, least=2)
        factor = rope.number("factor", raw["max_position_embeddings"] / original)
        if kind == "yarn":
            frequencies, amplitude = _yarn(rope, frequencies, factor), _yarn_amplitude(rope, factor)
        else:
            frequencies, long = (frequencies / rope.numbers(key, width // 2) for key in ("short_factor", "long_factor"))
            amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
        amplitude = rope.number("attention_factor", amplitude)

    angles = RopeAngles(tuple(frequencies.tolist()), amplitude * rope.number("amplitude", 1))
    if growth := rope.number("llama_4_scaling_beta", 0, least=0):
        angles = angles._replace(query_growth=growth, growth_period=min(int(rope.number(ORIGINAL, least=1)), 2**30))
    if long is None:
        return Rope(angles)
    return Rope(angles, angles._replace(frequencies=tuple(long.tolist())), rope.number(ORIGINAL))


def read_rope_of(
    raw: Mapping[str, Any], layer_type: str, head_size: int, default: Mapping[str, Any], default_kind: str = "default"
) -> Rope:
    """Reads the RoPE of one type of layer, from a config whose `rope_parameters` has an entry for each."""
    by_type = raw.get("rope_parameters") or {}
    if not isinstance(by_type, dict) or not isinstance(by_type.get(layer_type) or {}, dict):
        refuse("rope_parameters", by_type)
    parameters = {"rope_theta": default["rope_theta"], **(by_type.get(layer_type) or default)}
    if parameters.get("rope_type") == "default":
        parameters["rope_type"] = default_kind
    return read_rope(
        {"rope_parameters": parameters, "max_position_embeddings": raw["max_position_embeddings"]}, head_size
    )
