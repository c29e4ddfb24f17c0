"""A mixture of experts, as tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from drafttree.backends.ops import ExpertWeights


class TorchExperts:
    def __init__(self, weights: ExpertWeights, device: torch.device) -> None:
        self.weights = weights
        self.reads = 0
        routing = weights.routing
        self._selection_bias, self._scales = (
            torch.tensor(np.broadcast_to(values, len(weights.ups)), dtype=torch.float32, device=device)
            for values in (routing.selection_bias, routing.scales)
        )

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, best first, and their weights. Both are [rows, active]."""
        routing = self.weights.routing
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        keys = (scores if routing.sigmoid else logits) + self._selection_bias
        chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : routing.active]
        scores = scores.gather(1, chosen)
        if routing.normalized:
            scores = scores / (scores.sum(1, keepdim=True) + 1e-20)
        return chosen, scores * self._scales[chosen]

    def mix(self, x: Tensor, logits: Tensor, mlp: Callable[[Tensor, int], Tensor]) -> Tensor:
        """The weighted sum of each row's experts. `mlp(rows, expert)` runs one, on all rows that have chosen it."""
        chosen, weights = self._route(logits.float())
        order = chosen.flatten().argsort(stable=True)
        sizes = chosen.flatten().bincount().tolist()  # The one wait for a GPU.
        batches = torch.split(x[order // chosen.shape[1]], sizes)
        results = [mlp(batch, expert) for expert, batch in enumerate(batches) if len(batch)]
        self.reads += len(results)
        by_rank = torch.cat(results or [mlp(x, 0)])[order.argsort()]
        return (torch.unflatten(by_rank, 0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)
