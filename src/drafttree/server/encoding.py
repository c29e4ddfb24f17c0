"""JSON for the wire."""

import json
from collections.abc import Iterator
from typing import Any

SLICE = 256  # Items of a long list.


def encode(payload: Any) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if not depth or not value or not isinstance(value, dict | list):
        yield encode(value)
    elif isinstance(value, dict):
        for index, (key, inner) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from _parts(inner, depth - 1)
        yield b"}"
    else:
        for index in range(0, len(value), SLICE if depth == 1 else 1):
            yield b"," if index else b"["
            yield from [encode(value[index : index + SLICE])[1:-1]] if depth == 1 else _parts(value[index], depth - 1)
        yield b"]"


def encode_in_parts(payload: Any) -> bytes:
    """Like `encode`, for an answer with logprobs. One call of `json.dumps` would hold the GIL for all of them."""
    return b"".join(_parts(payload, depth=5))  # The lists are at answer["choices"][i]["logprobs"][name].
