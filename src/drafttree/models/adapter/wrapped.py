"""One transformers model, behind the differences in their signatures."""

import inspect
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drafttree.backends.ops import Matrix
from drafttree.backends.torch.ops import TorchOps
from drafttree.backends.torch.transfer import upload
from drafttree.errors import DrafttreeError
from drafttree.models.base import Feed, Output, Verifies, Window, finish_pass

UNLIMITED = 1 << 20


class Wrapped:
    def __init__(self, module: Any, ops: TorchOps) -> None:
        self._module = module
        self.ops = ops
        self.dtype = module.dtype
        self.config = module.config.get_text_config()
        self._parameters = inspect.signature(module.forward).parameters
        self._cache_name = next((n for n in ("cache", "cache_params") if n in self._parameters), "past_key_values")
        self.vocab_size: int = self.config.vocab_size
        limits = (getattr(self.config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        self.max_context: int = next((limit for limit in limits if limit and limit > 0), UNLIMITED)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # Past this, transformers turns every key in the pass differently.
            self.max_context = (
                rope.get("original_max_position_embeddings") or self.config.original_max_position_embeddings
            )
        self.weights: int = sum(parameter.numel() for parameter in module.parameters())

    @torch.no_grad()
    def run(self, tokens: Sequence[int], kept: Sequence[int], cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
        """The logits of the rows `kept`, and the cache with these tokens in it."""
        ids, rows = upload([[tokens], kept or [0]], self.ops.device)  # To transformers, no rows may mean all.
        trims = "logits_to_keep" in self._parameters
        inputs |= {self._cache_name: cache, **({"logits_to_keep": rows} if trims else {})}
        output = self._module(input_ids=ids, use_cache=True, **inputs)
        logits = output.logits[0] if trims else output.logits[0, rows]
        return logits[: len(kept)], getattr(output, self._cache_name, cache)


class Adapter:
    """The base of the adapters. transformers hides the hidden states and the output head, and gives only logits.

    So `Output.hidden` holds logits, there is no `lm_head` to trim, and no layer can be tapped.
    """

    verifies: Verifies
    cache: Any
    token_bytes: int
    lm_head = None
    sparsity = None
    max_source = 0
    state_bytes = 0
    window = Window()

    def __init__(self, wrapped: Wrapped) -> None:
        self._wrapped = wrapped
        self.ops = wrapped.ops.as_ops()
        self.vocab_size = wrapped.vocab_size
        self.max_context = wrapped.max_context
        self.pass_weights = wrapped.weights
        self.pass_bytes = wrapped.weights * wrapped.dtype.itemsize
        self._probed: dict[int, float] = {}

    def _kept_logits(self, feeds: Sequence[Feed]) -> Tensor:
        """Runs the feeds, and returns the logits of each one's `kept_rows`: [rows, vocab_size]."""
        raise NotImplementedError

    def logits(self, hidden: Matrix) -> Matrix:
        return hidden

    def forward(self, feeds: Sequence[Feed], taps: Sequence[int] = ()) -> Output:
        if taps:
            raise DrafttreeError(
                "This model runs through transformers, which hides the states of its layers; "
                "use a drafter that does not read them."
            )
        return finish_pass(self, feeds, Matrix(self._kept_logits(feeds)))

    def probe(self, rows: int, context: int) -> float:
        """Times whole passes of 2^n rows, once each, and interpolates. The cost of context is left to real passes."""

        def timed(count: int) -> float:
            if count not in self._probed:
                start = time.perf_counter()
                self._wrapped.ops.to_numpy(self._wrapped.run([0] * count, range(count), None)[0][0])
                self._probed[count] = time.perf_counter() - start
            return self._probed[count]

        low = 1 << (rows.bit_length() - 1)
        return timed(low) if rows == low else timed(low) + (timed(2 * low) - timed(low)) * (rows - low) / low
