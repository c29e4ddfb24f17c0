"""The public protocol for drafters from outside this package. docs/adding-a-drafter.md has an example."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class DrafterSetup:
    """What a drafter is told of the target. Later releases may add fields."""

    vocab_size: int
    encode: Callable[[str], list[int]]  # Adds no special tokens.
    decode: Callable[[Sequence[int]], str]


class Drafter(Protocol):
    """Guesses tokens for one request. Name such a class as "module:Class", and each request makes one.

    A wrong guess costs only time: the output is that of plain decoding whatever it guesses.
    """

    def __init__(self, setup: DrafterSetup) -> None: ...

    def guess(self, text: Sequence[int], path: Sequence[int]) -> Mapping[int, float]:
        """The tokens that may come next, each with the probability that it does. It may be empty.

        `text` is the prompt and the output so far. It only ever grows, and must not be changed. `path` is the guessed
        tokens that follow it in this branch of the tree.
        """
