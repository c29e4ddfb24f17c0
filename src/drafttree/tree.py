"""The token tree."""

from collections.abc import Iterable, Sequence

ROOT = 0


class Tree:
    """Guesses at what follows the root, which is the last token of the text.

    Parents come before children, and siblings hold different tokens. With parents [-1, 0, 0, 1], node 3 continues
    node 1, and node 2 is an alternative to node 1.
    """

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [-1]
        self.paths: list[tuple[int, ...]] = [()]  # The tokens after the root, the node's own included.
        self.children: list[dict[int, int]] = [{}]  # Token to node, in the order added.

    def __len__(self) -> int:
        return len(self.tokens)

    def depth(self, node: int) -> int:
        return len(self.paths[node])

    def add(self, parent: int, token: int) -> int:
        """The child of `parent` that holds `token`, made if there is none."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.paths.append((*self.paths[parent], token))
            self.children.append({})
        return node

    def fill_in(self, tokens: Sequence[int]) -> None:
        """Replaces the nodes' placeholders by these tokens. A node whose token is -1 can no longer be reached.

        Nor can a node that had a known token, if a sibling's placeholder turns out to be the same.
        """
        for node in range(1, len(self)):
            parent, token = self.parents[node], tokens[node]
            if self.tokens[node] < 0:
                del self.children[parent][self.tokens[node]]
                if token >= 0:
                    self.children[parent][token] = node
                self.tokens[node] = max(0, token)
            self.paths[node] = (*self.paths[parent], self.tokens[node])

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The nodes that spell `tokens`, from the root on, for as far as the tree has them."""
        nodes = [ROOT]
        for token in tokens:
            if token not in self.children[nodes[-1]]:
                break
            nodes.append(self.children[nodes[-1]][token])
        return nodes

    def pack(self, nodes: Sequence[int], places: dict[int, int], start: int) -> list[int]:
        """Gives `nodes` places from `start` on, in `places`, and returns the places of their parents.

        A root's parent is the place just before `start`.
        """
        places.update(zip(nodes, range(start, start + len(nodes)), strict=True))
        return [start - 1 if node == ROOT else places[self.parents[node]] for node in nodes]
