"""Reads a model's config, and refuses by name what we do not implement."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from drafttree.backends.ops import Activation
from drafttree.errors import DrafttreeError
from drafttree.params import check_integer, check_number

ACTIVATIONS: dict[str, Activation] = {
    **{"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"},
    **{"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
}

FULL, SLIDING = "full_attention", "sliding_attention"  # Types of layer.


class Unsupported(DrafttreeError):
    """A valid model that none of our families can run."""


def refuse(key: str, value: Any, supported: Collection[Any] = ()) -> NoReturn:
    remedy = f"with one of: {', '.join(map(str, supported))}" if supported else "without it"
    raise Unsupported(f"The model's config has {key}={value!r:.80}, which is not supported; use a model {remedy}.")


class Config:
    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """`defaults` are transformers', for the keys that a config leaves out."""
        self.raw = {**defaults, **raw}

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.raw.get(key) is None else self.raw[key]

    def size(self, key: str, default: int | None = None, most: int = 2**24) -> int:
        return check_integer(f"The config's {key}", self.get(key, default), 1, most)

    def number(self, key: str, default: float | None = None) -> float:
        return check_number(f"The config's {key}", self.get(key, default), 0, 1e9)

    def divisor(self, key: str, of: int, default: int | None = None) -> int:
        value = self.size(key, default, most=2**12)
        if of % value:
            refuse(key, value, [f"the divisors of {of}"])
        return value

    def activation(self, key: str) -> Activation:
        self.require({key: tuple(ACTIVATIONS)})
        return ACTIVATIONS[self.get(key, "relu")]

    def require(self, supported: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses any of these keys whose value is not among those given. A missing key or null is accepted."""
        for key, values in supported.items():
            if self.get(key) is not None and self.raw[key] not in values:
                refuse(key, self.raw[key], values)

    def layer_types(self, supported: Collection[str], default: Callable[[int], str]) -> list[str]:
        """The type of each layer. Where the config has no list, layer i has the type `default(i)`."""
        layers = self.size("num_hidden_layers", most=2**14)
        kinds = self.get("layer_types") or [default(index) for index in range(layers)]
        if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in tuple(supported) for kind in kinds):
            refuse("layer_types", kinds, supported)
        return kinds

    def require_class(self, ending: str) -> None:
        if self.get("architectures") and ending not in str(self.raw["architectures"]):
            refuse("architectures", self.raw["architectures"], [f"a class that ends in {ending}"])
