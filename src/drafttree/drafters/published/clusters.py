"""An output head that first picks a few clusters of tokens, and computes only their logits."""

import numpy as np

from drafttree.backends.ops import Ids, Matrix, Ops, Weight


class ClusteredHead:
    def __init__(self, ops: Ops, weight: Weight, centroids: Weight, members: Ids, picked: int) -> None:
        """`members` is [clusters, tokens in each], and `centroids` has an output for each cluster."""
        self._ops = ops
        self._centroids = centroids
        self._members = np.sort(members, axis=1)
        self._picked = picked
        # The native kernels' weights are packed, so picking rows is slow, and many small products are quick. On torch
        # it is the other way round.
        is_split = ops.backend == "native"
        self._whole = None if is_split else weight
        self._clusters = [ops.subset(weight, ids) for ids in self._members] if is_split else []

    def __call__(self, hidden: Matrix) -> Matrix:
        """[rows, hidden_size] to [rows, vocabulary], with -inf for the tokens outside a row's clusters."""
        ops = self._ops
        scores = ops.to_numpy(ops.linear(hidden, self._centroids))
        pieces: list[tuple[int, Ids, Matrix]] = []
        for row, picked in enumerate(np.argpartition(-scores, self._picked - 1)[:, : self._picked].tolist()):
            x = ops.take(hidden, [row])
            if self._whole is None:
                logits = ops.linears(x, [self._clusters[cluster] for cluster in picked])
                pieces += [(row, self._members[cluster], part) for cluster, part in zip(picked, logits, strict=True)]
            else:
                ids = np.sort(self._members[picked], axis=None)
                pieces.append((row, ids, ops.linear(x, ops.subset(self._whole, ids))))
        return ops.scatter_logits(len(scores), self._members.size, pieces)
