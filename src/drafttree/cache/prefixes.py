"""Finds cached pages by the tokens that they hold. It compares tokens, never hashes, so a hit cannot be wrong."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(eq=False)
class Page:
    """A node of the prefix tree. The path from the root spells a text, so only a full page has children."""

    number: int = -1
    users: int = 0
    tokens: tuple[int, ...] = ()
    parent: "Page | None" = None  # None while it is outside the tree.
    children: list["Page"] = field(default_factory=list)  # In the order of their tokens.

    def nearest(self, tokens: tuple[int, ...]) -> tuple["Page", int]:
        """The child that starts with the most of these tokens, and how many. It is a neighbour in sorted order."""
        at = bisect_left(self.children, tokens, key=_tokens)
        matches = [(child, common_length(child.tokens, tokens)) for child in self.children[max(0, at - 1) : at + 1]]
        return max(matches, key=lambda match: match[1], default=(self, 0))

    def attach(self, parent: "Page", tokens: tuple[int, ...]) -> None:
        self.parent = parent
        self.tokens = tokens
        insort(parent.children, self, key=_tokens)

    def detach(self) -> None:
        if self.parent:
            siblings = self.parent.children
            del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_tokens))]
        self.parent = None
        self.tokens = ()


def _tokens(page: Page) -> tuple[int, ...]:
    return page.tokens
