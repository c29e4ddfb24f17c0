"""The settings that a record of a prompt file may carry: the fields of `SamplingParams`."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from drafttree.params import SamplingParams

# Data sets have columns of this name for other ends. So it stays a column: it is copied to results, is never refused
# for its type, and is in no fingerprint.
PREDICTION = "prediction"
FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams)) - {PREDICTION}
FRACTIONAL = frozenset(field.name for field in dataclasses.fields(SamplingParams) if "float" in str(field.type))

# What other engines and data sets call them.
ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "system_prompt": "system",
}


def setting_name(key: str) -> str:
    """The name that a key stands for: `Max Tokens` and `max_new_tokens` are both `max_tokens`."""
    name = key.strip().lower().replace(" ", "_").replace("-", "_")
    return ALIASES.get(name, name)


def read_setting(name: str, value: Any, is_cell: bool) -> Any:
    """A setting as Python spells it. What cannot be parsed stays as it is, for `SamplingParams` to refuse."""
    if name == "stop":
        is_list = is_cell and isinstance(_parsed(value), list)
        return _parsed(value) if is_list else value
    if isinstance(value, str):
        if name not in FRACTIONAL and re.fullmatch(r"\d+\.\d{3}", value.strip()):  # 2.000 may be two thousand.
            return value
        value = _parsed(value)
    if isinstance(value, float) and value.is_integer():  # pandas writes 40.0 in a column that has gaps.
        return int(value)
    if name == "logit_bias" and isinstance(value, Mapping):
        return {int(token) if token.isdecimal() else token: bias for token, bias in value.items()}
    if name == "tools" and isinstance(value, list):
        return [_as_tool(tool) for tool in value]
    return value


def _parsed(text: str) -> Any:
    """The JSON value in a text. Spreadsheets also write TRUE, and 0,5 for a half."""
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    if re.fullmatch(r"-?\d+,\d\d?", text.strip()):
        return float(text.replace(",", "."))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _as_tool(tool: Any) -> Any:
    """Data sets often list bare functions."""
    is_bare = isinstance(tool, dict) and "name" in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
