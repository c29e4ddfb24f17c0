"""ReDrafter: a small recurrent network on the hidden state that produced the last token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from drafttree.backends.ops import Matrix, Ops, Weight
from drafttree.drafters.base import DrafterContext, DrafterStatus, DraftPass, ScoreJob, apply_head
from drafttree.drafters.heads.base import HeadState, Shape, TrainedHead
from drafttree.drafters.hidden import HiddenStates
from drafttree.formats.drafter import HeadConfig
from drafttree.models.decoder import Decoder
from drafttree.params import MAX_DEPTH
from drafttree.tree import ROOT, Tree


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


class ReDrafterState(HeadState):
    def __init__(self, target: Decoder, context: DrafterContext) -> None:
        super().__init__(target, context)
        self.hidden: Matrix  # The projection of `features`, which is made with the root and serves the whole draft.
        self.rnn_states: dict[int, Matrix] = {}  # After each node that was scored in this step.

    def status(self) -> DrafterStatus:
        return DrafterStatus(max_scored_depth=MAX_DEPTH)

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        super().commit(path, hidden)
        self.rnn_states.clear()


class _Node(NamedTuple):
    """A node of one request's tree."""

    state: ReDrafterState
    tree: Tree
    number: int

    @property
    def parent(self) -> int:
        return self.tree.parents[self.number]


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

    def open(self, context: DrafterContext) -> ReDrafterState:
        return ReDrafterState(self.target, context)

    def _advance(self, waiting: list[_Node]) -> None:
        """Runs the RNN over these nodes. A pass may hold a node with its parent, so it goes a generation at a time."""
        ops, network = self.ops, self._network
        while waiting:
            if ready := [node for node in waiting if node.number == ROOT]:
                before = None
                hidden = network.begin(ops.concat([node.state.features for node in ready], 0))
                for row, node in enumerate(ready):
                    node.state.hidden = ops.take(hidden, [row])
            else:
                ready = [node for node in waiting if node.parent in node.state.rnn_states]
                before = ops.concat([node.state.rnn_states[node.parent] for node in ready], 0)
            tokens = [node.tree.tokens[node.number] for node in ready]
            after = network.advance(before, ops.embed(self.target.embedding, tokens))
            for row, node in enumerate(ready):
                node.state.rnn_states[node.number] = ops.take(after, [row])
            waiting = [node for node in waiting if node.number not in node.state.rnn_states]

    def score(self, jobs: Sequence[ScoreJob[ReDrafterState]]) -> DraftPass:
        nodes = [_Node(job.state, job.tree, number) for job in jobs for number in job.nodes]
        self._advance(nodes)
        hidden = self.ops.concat([node.state.hidden for node in nodes], 0)
        states = self.ops.concat([node.state.rnn_states[node.number] for node in nodes], 0)
        shortlists = [job.state.context.shortlist for job in jobs]
        logits = apply_head(self, self._network.predict(hidden, states), shortlists, [len(job.nodes) for job in jobs])
        return DraftPass(logits, rows=len(nodes))

    def _dummy_pass(self, features: Matrix, rows: int, context: int) -> Matrix:
        state = self._network.advance(features, self.ops.embed(self.target.embedding, [0] * rows))
        return self._network.predict(features, state)
