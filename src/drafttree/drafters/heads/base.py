"""What trained heads share. Each predicts the target's next hidden states, which the target's own head then reads."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from drafttree.backends.ops import Matrix, Weight
from drafttree.drafters.base import DrafterStatus, Job
from drafttree.drafters.trim import Shortlist, TrimmedHead
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import HeadConfig, TargetFingerprint, damaged
from drafttree.models.base import Model, NoPages, PrefixCache, State
from drafttree.models.decoder import Decoder
from drafttree.speculation.draft import Draft
from drafttree.text.tokenizer import Tokenizer

SIGNED_TOKENS, SIGNED_COLUMNS = range(40, 120, 10), 8


class Shape(NamedTuple):
    """Of a layer, which always has a bias."""

    outputs: int
    inputs: int
    fixed: bool = False  # It whitens the target's values. It is not trained, and too sensitive to be quantized.


def require_hidden_states(target: Model, name: str) -> Decoder:
    if not isinstance(target, Decoder):
        raise DrafttreeError(
            f"{name} runs through transformers, which hides the states that a trained drafter reads; "
            "use a small model of its family as the drafter."
        )
    return target


def describe(target: Decoder, name: str, tokenizer: Tokenizer) -> TargetFingerprint:
    ops, tokens = target.ops, [token % target.vocab_size for token in SIGNED_TOKENS]
    head, embedding = (ops.to_numpy(ops.embed(weight, tokens)) for weight in (target.lm_head.weight, target.embedding))
    signature = [float(f"{value:.3g}") for value in head[:, :SIGNED_COLUMNS].ravel()]
    return TargetFingerprint(
        name, tokenizer.fingerprint(), head.shape[1], embedding.shape[1], bool(target.max_source), signature
    )


@dataclass(eq=False)
class Follower:
    """It keeps the hidden state that produced the last token."""

    target: Decoder
    shortlist: Shortlist | None
    position: int
    features: Matrix | None = None
    whole = False

    def read(self, state: State, text: Sequence[int], hidden: Matrix, rows: Sequence[int]) -> None:
        if rows:
            self.features = self.target.features(self.target.ops.take(hidden, rows[-1:]))


class TrainedHead:
    """Is both the drafter and its network."""

    kind: str
    reads = True
    whole = False  # Whether it reads the states of all tokens.
    token_bytes = state_bytes = 0

    @staticmethod
    def shapes(head_config: HeadConfig) -> dict[str, Shape]:
        raise NotImplementedError

    def __init__(self, checkpoint: Checkpoint, head_config: HeadConfig, target: Decoder) -> None:
        self.head_config, self.target, self.ops = head_config, target, target.ops
        self.lm_head = target.lm_head.without_norm()
        self.vocab_size, self.max_context = target.vocab_size, target.max_context
        self.cache: PrefixCache = NoPages()
        self.pass_bytes = 0
        kept = checkpoint.tensors.get("vocabulary")
        ids = np.array(kept.raw().view(np.int32)) if kept and kept.dtype == "i32" and kept.count else np.zeros(0, "i4")
        if not len(ids) or ids[0] < 0 or ids[-1] >= self.vocab_size or (np.diff(ids) <= 0).any():
            raise damaged(checkpoint.name, "its vocabulary does not fit the target's")
        shapes = {**self.shapes(head_config), "head": Shape(len(ids), head_config.target.width)}
        self.weights = {name: self._load(checkpoint, name, shape) for name, shape in shapes.items()}
        self.own_head: TrimmedHead | None = TrimmedHead(self, ids, self.weights["head"])

    def _load(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Weight:
        matrix, bias = (checkpoint.tensors.get(f"{name}.{part}") for part in ("weight", "bias"))
        found = [(tensor.dtype, *tensor.shape) for tensor in (matrix, bias) if tensor]
        if not matrix or found != [("f16", shape.outputs, shape.inputs), ("f16", shape.outputs)]:
            raise damaged(checkpoint.name, f"its layer {name} does not fit its config")
        format = "int8" if "int8" in self.ops.formats and not shape.fixed else None
        self.pass_bytes += self.ops.weight_bytes(matrix, format)
        return self.ops.weight(matrix, format, bias)

    @property
    def model(self) -> "TrainedHead":
        return self

    def logits(self, hidden: Matrix) -> Matrix:
        return self.lm_head(hidden)

    def open(self, shortlist: Shortlist | None, text: Sequence[int], prompt: Sequence[int], window: int | None) -> Any:
        raise NotImplementedError

    def _reusable(self, text: Sequence[int], prompt: Sequence[int]) -> Sequence[int]:
        """A request that comes back from waiting has the target read again the token that produced its last."""
        return text[:-1] if len(text) >= len(prompt) else text

    def free(self, draft_state: Any) -> None:
        pass

    def view(self, draft_state: Any, length: int, window: int | None) -> DrafterStatus:
        raise NotImplementedError

    def catch_up(self, draft_state: Any, draft: Draft, window: int | None) -> float:
        return 0.0

    def score(self, jobs: Sequence[Job]) -> int:
        raise NotImplementedError

    def keep(self, draft_state: Any, path: Sequence[int]) -> None:
        raise NotImplementedError

    def _dummy_pass(self, features: Matrix, rows: int, context: int) -> Matrix:
        """The work of a pass, on made-up input."""
        raise NotImplementedError

    def probe(self, rows: int, context: int) -> float:
        ops, start = self.ops, time.perf_counter()
        outputs = self._dummy_pass(ops.embed(self.lm_head.weight, [0] * rows), rows, context)
        ops.to_numpy(ops.take(ops.linear(outputs, self.weights["head"]), [0]))
        return time.perf_counter() - start
