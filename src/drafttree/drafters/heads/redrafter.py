"""ReDrafter: a small recurrent network on the hidden state that produced the last token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from drafttree.backends.ops import Matrix, Ops, Weight
from drafttree.drafters.base import DrafterStatus, Job, apply_head
from drafttree.drafters.heads.base import Follower, Shape, TrainedHead
from drafttree.drafters.trim import Shortlist
from drafttree.formats.drafter import HeadConfig
from drafttree.params import MAX_DEPTH
from drafttree.tree import ROOT


@dataclass
class Recurrence:
    """The network, for training and drafting alike."""

    ops: Ops
    weights: Mapping[str, Weight]
    layers: int

    def begin(self, features: Matrix) -> Matrix:
        """What stays the same for a whole draft."""
        return self.ops.linear(features, self.weights["hidden"])

    def advance(self, state: Matrix | None, embedded: Matrix) -> Matrix:
        """The state after one more token. Before the first, it is None."""
        ops, weights = self.ops, self.weights
        token = ops.linear(embedded, weights["token"])
        if state is None:
            return ops.linear(token, weights["first"], activation="silu")
        return ops.linear(ops.concat([token, state], 1), weights["next"], activation="silu")

    def predict(self, hidden: Matrix, state: Matrix) -> Matrix:
        ops, x = self.ops, self.ops.concat([hidden, state], 1)
        for layer in range(self.layers):
            x = ops.linear(x, self.weights[f"block.{layer}"], None, x, "silu")
        return ops.linear(x, self.weights["output"])


@dataclass(eq=False)
class ReDrafterState(Follower):
    hidden: Any = None
    states: dict[int, Matrix] = field(default_factory=dict)  # Of the nodes that were scored in this step.


class ReDrafter(TrainedHead):
    kind = "redrafter"

    @staticmethod
    def shapes(head_config: HeadConfig) -> dict[str, Shape]:
        width, embedding = head_config.target.width, head_config.target.embedding_width
        return {
            "hidden": Shape(width, width, fixed=True),
            "token": Shape(embedding, embedding, fixed=True),
            "first": Shape(width, embedding),
            "next": Shape(width, embedding + width),
            **{f"block.{layer}": Shape(2 * width, 2 * width) for layer in range(head_config.layers)},
            "output": Shape(width, 2 * width),
        }

    @cached_property
    def _network(self) -> Recurrence:
        return Recurrence(self.ops, self.weights, self.head_config.layers)

    def open(
        self, shortlist: Shortlist | None, text: Sequence[int], prompt: Sequence[int], window: int | None
    ) -> ReDrafterState:
        return ReDrafterState(self.target, shortlist, len(self._reusable(text, prompt)))

    def view(self, draft_state: ReDrafterState, length: int, window: int | None) -> DrafterStatus:
        return DrafterStatus(reach=MAX_DEPTH)

    def _advance(self, jobs: Sequence[Job]) -> None:
        """A pass may hold a node with its parent, so this goes by generations. Roots have the first to themselves."""
        ops, network = self.ops, self._network
        waiting = [(draft_state, draft.tree, node) for draft_state, draft, nodes in jobs for node in nodes]
        while waiting:
            if ready := [(draft_state, tree, node) for draft_state, tree, node in waiting if node == ROOT]:
                before, hidden = (
                    None,
                    network.begin(ops.concat([draft_state.features for draft_state, _, _ in ready], 0)),
                )
                for row, (draft_state, _, _) in enumerate(ready):
                    draft_state.hidden = ops.take(hidden, [row])
            else:
                ready = [(f, tree, node) for f, tree, node in waiting if tree.parents[node] in f.states]
                before = ops.concat([draft_state.states[tree.parents[node]] for draft_state, tree, node in ready], 0)
            tokens = [tree.tokens[node] for _, tree, node in ready]
            states = network.advance(before, ops.embed(self.target.embedding, tokens))
            for row, (draft_state, _, node) in enumerate(ready):
                draft_state.states[node] = ops.take(states, [row])
            waiting = [
                (draft_state, tree, node) for draft_state, tree, node in waiting if node not in draft_state.states
            ]

    def score(self, jobs: Sequence[Job]) -> int:
        self._advance(jobs)
        hidden = self.ops.concat([draft_state.hidden for draft_state, _, nodes in jobs for _ in nodes], 0)
        states = self.ops.concat([draft_state.states[node] for draft_state, _, nodes in jobs for node in nodes], 0)
        shortlists, counts = [draft_state.shortlist for draft_state, _, _ in jobs], [len(nodes) for _, _, nodes in jobs]
        logits = apply_head(self, self._network.predict(hidden, states), shortlists, counts)
        for (_, draft, nodes), rows in zip(jobs, logits, strict=True):
            draft.scored(nodes, rows)
        return sum(counts)

    def keep(self, draft_state: ReDrafterState, path: Sequence[int]) -> None:
        draft_state.states.clear()

    def _dummy_pass(self, features: Matrix, rows: int, context: int) -> Matrix:
        state = self._network.advance(features, self.ops.embed(self.target.embedding, [0] * rows))
        return self._network.predict(features, state)
