"""What trained heads share. Each predicts the target's next hidden states, which the target's own head then reads."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from drafttree.backends.ops import Matrix, Weight
from drafttree.drafters.base import DrafterContext, DrafterState, DraftPass, ScoreJob
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.drafters.trim import TrimmedHead
from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import HeadConfig, TargetFingerprint, damaged
from drafttree.models.base import Model, NoPages, PrefixCache, Window
from drafttree.models.decoder import Decoder
from drafttree.text.tokenizer import Tokenizer

SIGNED_TOKENS, SIGNED_COLUMNS = range(40, 120, 10), 8


class Shape(NamedTuple):
    """The shape of a linear layer. Every layer has a bias."""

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


class HeadState(DrafterState):
    """Keeps the target's hidden state that produced the last token, which every draft starts from."""

    def __init__(self, target: Decoder, context: DrafterContext) -> None:
        super().__init__(context)
        self.target = target
        self._features: Matrix | None = None

    @property
    def features(self) -> Matrix:
        """[1, hidden_size], after the target's last norm."""
        assert self._features is not None, "a request drafts only after its prompt has been read"
        return self._features

    @property
    def cached_tokens(self) -> int:
        """A request that is back from preemption has the target read again the token that produced its last."""
        is_resuming = self.context.reusable >= self.context.prompt_length
        return self.context.reusable - 1 if is_resuming else self.context.reusable

    def commit(self, path: Sequence[int], hidden: HiddenStates | None) -> None:
        assert hidden
        if hidden.rows:
            self._features = self.target.features(self.target.ops.take(hidden.last, hidden.rows[-1:]))


class TrainedHead:
    """A drafter from `drafttree train`. It is its own `Network`: it has weights and a cache, and can time a pass."""

    kind: str
    needs_hidden = HiddenNeed.LAST
    taps: Sequence[int] = ()
    one_shot = False
    token_bytes = state_bytes = 0
    window = Window()
    sparsity = None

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
        self.trained_vocabulary: TrimmedHead | None = TrimmedHead(self, ids, self.weights["head"])

    def _load(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Weight:
        matrix, bias = (checkpoint.tensors.get(f"{name}.{part}") for part in ("weight", "bias"))
        found = [(tensor.dtype, *tensor.shape) for tensor in (matrix, bias) if tensor]
        if not matrix or found != [("f16", shape.outputs, shape.inputs), ("f16", shape.outputs)]:
            raise damaged(checkpoint.name, f"its layer {name} does not fit its config")
        format = "int8" if "int8" in self.ops.formats and not shape.fixed else None
        self.pass_bytes += self.ops.weight_bytes(matrix, format)
        return self.ops.weight(matrix, format, bias)

    @property
    def network(self) -> "TrainedHead":
        return self

    def logits(self, hidden: Matrix) -> Matrix:
        return self.lm_head(hidden)

    def open(self, context: DrafterContext) -> HeadState:
        raise NotImplementedError

    def score(self, jobs: Sequence[ScoreJob[Any]]) -> DraftPass:
        raise NotImplementedError

    def _dummy_pass(self, features: Matrix, rows: int, context: int) -> Matrix:
        """The work of a pass, on made-up input."""
        raise NotImplementedError

    def probe(self, rows: int, context: int) -> float:
        ops, start = self.ops, time.perf_counter()
        outputs = self._dummy_pass(ops.embed(self.lm_head.weight, [0] * rows), rows, context)
        ops.to_numpy(ops.take(ops.linear(outputs, self.weights["head"]), [0]))
        return time.perf_counter() - start
