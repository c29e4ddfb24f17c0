"""The loss of a student against its target."""

import torch
from torch import Tensor
from torch.nn import functional

from drafttree.train.dataset import COMMON, FeatureDataset, Rows

SHARPNESS = 1.5  # Labels lean towards the target's best token, which is what greedy decoding asks for.
REGRESSION = 2.0  # The weight of the error in the state.


def distillation_loss(dataset: FeatureDataset, predicted: Tensor, rows: Rows) -> Tensor:
    """For each row: the cross-entropy against the target's whole distribution, plus the error in its state."""
    common = torch.arange(min(COMMON, len(dataset.kept)), device=dataset.device)
    compared = torch.unique(torch.cat([common, dataset.tokens(rows)]))
    head, bias = dataset.white_head[compared], dataset.white_bias[compared]
    with torch.no_grad():
        actual = dataset.whitened(rows)
        labels = (functional.linear(actual, head, bias) * SHARPNESS).softmax(1)
    entropy = functional.cross_entropy(functional.linear(predicted, head, bias), labels, reduction="none")
    return entropy + REGRESSION * (predicted - actual).square().mean(1)
