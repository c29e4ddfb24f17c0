"""Rotary positions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafttree.models.config import refuse
from drafttree.params import check_number

# Settings that we lack, with the values at which they do nothing.
IDLE = {"partial_rotary_factor": (1,), "rope_interleaved": (False,)}
ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
}


@dataclass(frozen=True, eq=False)
class Rope:
    """An attention layer's rotary embedding. A pass computes the angles once for all layers that hold this object."""

    frequencies: tuple[float, ...]  # The angle per position of each pair of dimensions (i, i + head_size / 2).


def read_rope(raw: Mapping[str, Any], head_size: int) -> Rope:
    """Reads a config's `rope_parameters`, or its older `rope_theta` and `rope_scaling`."""
    if head_size % 2:
        refuse("head_dim", head_size, ["the even numbers"])
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        refuse("rope_scaling", given)
    rope = {"rope_theta": 10000.0, ORIGINAL: raw.get("max_position_embeddings")}
    for source, keys in ((raw, ["rope_theta"]), (given, given), (raw, [ORIGINAL])):  # The last wins.
        rope |= {key: source[key] for key in keys if source.get(key) is not None}
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    if not isinstance(kind, str) or kind not in ROPE_KEYS:
        refuse("rope_type", kind, ROPE_KEYS)
    for key, value in rope.items():  # Keys of a known kind other than `kind` are harmless leftovers.
        if key not in ("rope_theta", "type", *ROPE_KEYS["llama3"]) and value not in (None, *IDLE.get(key, ())):
            refuse(f"the RoPE parameter {key}", value)
    theta, *scaling = (
        check_number(f"The config's RoPE parameter {key}", rope.get(key), 1e-3, 1e15)
        for key in ("rope_theta", *ROPE_KEYS[kind])
    )
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size))
    if kind == "linear":
        frequencies /= scaling[0]
    elif kind == "llama3":
        # Waves that turned often within the original context stay, slow ones are stretched, and those between blend.
        factor, low, high, original_context = scaling
        turns = original_context * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    if (divisors := raw.get("rope_divisors")) is not None:  # From a GGUF file's rope_freqs.
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            refuse("rope_freqs", divisors, [f"{len(frequencies)} numbers"])
        frequencies /= np.array([check_number("A RoPE divisor", divisor, 1e-3, 1e15) for divisor in divisors])
    return Rope(tuple(frequencies.tolist()))
