"""Each kind of head in training: which rows a batch holds, and how the network's attention sees them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from drafttree.backends.torch.attention import TorchRotation
from drafttree.backends.torch.ops import TorchOps
from drafttree.drafters.heads import HEADS
from drafttree.drafters.heads.redrafter import Recurrence
from drafttree.drafters.heads.specdec import FREQUENCIES, HEAD_SIZE, SCORE_SCALE, MaskFiller
from drafttree.formats.drafter import HeadConfig
from drafttree.formats.features import Text
from drafttree.train.dataset import COMMON, FeatureDataset, Rows

GLANCING = 0.5, 0.3  # The fraction of wrong masks that get their label, at the start and at the end of training.
BLOCKS_PER_TEXT = 24
DECAY = 0.5  # A guess matters only if those before it were right, so each depth counts this much less.
DROPOUT = 0.15  # Applied to the hidden state, because minutes of generation give little data.
# Initial scales by layer name. Residual branches start small, and token layers large enough to be nonlinear.
SCALES = {"output": 0.1, "down": 0.1, "block": 0.1, "first": 1.5, "next": 1.5}
REGRESSED = 60_000  # The most positions that the warm start is fitted to.
RIDGE = 0.5  # The warm start's penalty, per input.


class TrainingBatch(NamedTuple):
    """Each guess predicts the state in one row, from what was known `depth + 1` rows before it."""

    predicted: Tensor  # [guess, hidden], whitened.
    rows: Rows  # [guess]: the row of the features that each should equal.
    depths: Rows  # [guess]
    weights: Tensor  # [guess]: its weight in the loss.


class Student:
    """A drafter head in training. A root is the position that a chain of guesses starts from."""

    depth: int  # Unless the user says otherwise.
    layers: int
    learning_rate = 8e-4

    def __init__(self, head_config: HeadConfig, dataset: FeatureDataset, ops: TorchOps, seed: int) -> None:
        self.head_config, self.dataset, self.ops = head_config, dataset, ops
        self.weights: dict[str, Any] = {name: whitening.layer() for name, whitening in dataset.whitenings.items()}
        self.parameters: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(seed)
        for name, shape in HEADS[head_config.kind].shapes(head_config).items():
            if not shape.fixed:
                self.weights[name] = self._new_layer(name, shape.outputs, shape.inputs)
        self._roots = np.concatenate([np.arange(text.start, text.end - 1) for text in dataset.texts])
        self._ends = np.concatenate([np.full(text.end - 1 - text.start, text.end) for text in dataset.texts])

    def _new_layer(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        scale = next((scale for part, scale in SCALES.items() if part in name), 0.5) * inputs**-0.5
        drawn = scale * torch.randn(outputs, inputs, generator=self._generator)
        matrix, bias = (values.to(self.ops.device).requires_grad_() for values in (drawn, torch.zeros(outputs)))
        self.parameters |= {f"{name}.weight": matrix, f"{name}.bias": bias}
        return matrix, bias

    def warm_start(self) -> None:
        """Solves for the linear part, which gradient descent would take hundreds of steps to find. Needs no_grad."""
        raise NotImplementedError

    def _regress(self, names: Sequence[str], inputs: Callable[[Rows], list[Tensor]]) -> None:
        """Ridge regression of layer i, from a root's `inputs` to the state i + 1 rows after it."""
        dataset, size = self.dataset, self.weights[names[0]][0].shape[1] + 1
        gram = RIDGE * size * torch.eye(size, device=dataset.device)
        crosses = torch.zeros(len(names), size, self.head_config.target.width, device=dataset.device)
        sample = np.arange(0, len(self._roots), -(-len(self._roots) // REGRESSED))
        for part in np.array_split(sample, -(-len(sample) // 4096)):
            roots = self._roots[part]
            x = functional.pad(torch.cat(inputs(roots), 1), (0, 1), value=1.0)
            gram += x.T @ x
            for shift, cross in enumerate(crosses, 1):
                inside = roots + shift < self._ends[part]
                cross += x[torch.tensor(inside)].T @ dataset.whitened(roots[inside] + shift)
        solved = torch.linalg.solve(gram.cpu(), crosses.cpu()).mT
        for name, layer in zip(names, solved, strict=True):
            self.weights[name][0].copy_(layer[:, :-1])
            self.weights[name][1].copy_(layer[:, -1])

    def sample_batch(self, rng: np.random.Generator, size: int, progress: float) -> TrainingBatch:
        """Runs the head on random training positions, for about `size` guesses."""
        raise NotImplementedError

    def guess(self, text: Text, roots: Rows) -> Tensor:
        """[root, depth, width], as in drafting along the text itself. Guesses past its end mean nothing."""
        raise NotImplementedError

    def _weights(self, depths: Rows) -> Tensor:
        return torch.tensor(DECAY**depths, dtype=torch.float32, device=self.ops.device)

    def export(self) -> dict[str, Any]:
        """The tensors of a drafter's folder."""
        dataset, hidden = self.dataset, self.dataset.whitenings["hidden"]
        order = np.argsort(dataset.kept)
        layers = {name: self.weights[name] for name in HEADS[self.head_config.kind].shapes(self.head_config)}
        matrix, bias = layers["output"]
        layers["output"] = hidden.inverse @ matrix, hidden.inverse @ bias + hidden.mean
        layers["head"] = dataset.head[order], dataset.bias[order]
        parts = {
            f"{name}.{part}": values.detach().clamp(-6e4, 6e4).half().cpu().numpy()
            for name, layer in layers.items()
            for part, values in zip(("weight", "bias"), layer, strict=True)
        }
        return {"vocabulary": dataset.kept[order], **parts}


class RecurrentStudent(Student):
    depth, layers = 3, 1

    def __init__(self, head_config: HeadConfig, dataset: FeatureDataset, ops: TorchOps, seed: int) -> None:
        super().__init__(head_config, dataset, ops, seed)
        self._network: Any = Recurrence(ops.as_ops(), self.weights, head_config.layers)

    def warm_start(self) -> None:
        """The output layer is fitted to the first depth. Later tokens start by being read like the first."""
        network, dataset, first = self._network, self.dataset, self.weights["first"][0]
        self.weights["next"][0].mul_(0.2)[:, : first.shape[1]] = first
        self._regress(
            ["output"],
            lambda rows: [dataset.whitened(rows), network.advance(None, dataset.embedded(rows))],
        )

    def _unroll(self, roots: Rows, counts: Sequence[int], last: int, kept: Tensor | float = 1.0) -> Tensor:
        """Teacher forcing. The first `counts[depth]` roots go on to each depth."""
        network, dataset, states = self._network, self.dataset, list[Tensor]()
        hidden = kept * network.begin(dataset.states(roots))
        for depth, count in enumerate(counts):
            embedded = dataset.embedded((roots[:count] + depth).clip(max=last))
            states.append(network.advance(states[-1][:count] if depth else None, embedded))
        predicted: Tensor = network.predict(torch.cat([hidden[:count] for count in counts]), torch.cat(states))
        return predicted

    def sample_batch(self, rng: np.random.Generator, size: int, progress: float) -> TrainingBatch:
        """Deeper guesses get fewer rows, in place of a smaller weight in the loss."""
        fractions = DECAY ** np.arange(self.head_config.depth)
        counts = np.ceil(size * fractions / fractions.sum()).astype(int).tolist()
        picked = rng.integers(len(self._roots), size=counts[0])
        roots = self._roots[picked]
        depths = np.repeat(np.arange(len(counts)), counts)
        owners = np.concatenate([picked[:count] for count in counts])
        rows = self._roots[owners] + depths + 1
        inside = rows < self._ends[owners]
        kept = rng.random((len(roots), self.head_config.target.width), np.float32) >= DROPOUT
        scales = self.ops.from_numpy(kept.astype(np.float32)) / (1 - DROPOUT)
        predicted = self._unroll(roots, counts, self._ends[-1] - 1, scales)[torch.tensor(inside)]
        return TrainingBatch(predicted, rows[inside], depths[inside], self._weights(0 * depths[inside]))

    def guess(self, text: Text, roots: Rows) -> Tensor:
        depth = self.head_config.depth
        return self._unroll(roots, [len(roots)] * depth, text.end - 1).view(depth, len(roots), -1).transpose(0, 1)


class BlockAttention:
    """Attention for many blocks in each of several texts. A block sees its text up to its root, and itself."""

    def __init__(
        self, network: MaskFiller, dataset: FeatureDataset, texts: Sequence[Text], roots: Rows, depth: int
    ) -> None:
        """`roots` is [text, block]."""
        self._device, self._texts = dataset.device, len(texts)
        starts = np.array([text.start for text in texts])
        places = self._tensor(roots - starts[:, None]).repeat_interleave(depth, 1)  # [text, mask]
        blocks = self._tensor(np.arange(roots.shape[1])).repeat_interleave(depth)
        self._positions = places + 1 + self._tensor(np.arange(depth)).repeat(roots.shape[1])

        memory, _ = self._memory(network, dataset, starts, roots.max(1) + 1, "hidden")
        positions = self._tensor(np.arange(memory[0][0].shape[1]))
        self._memory_of_text = [(self._rotate(keys, positions), values) for keys, values in memory]
        together = (blocks[:, None] == blocks).expand(len(texts), -1, -1)
        self._visible = torch.cat([positions <= places[..., None], together], 2)
        if texts[0].source < texts[0].start:
            sources = np.array([text.source for text in texts])
            self._memory_of_source, self._in_source = self._memory(network, dataset, sources, starts, "source")

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _memory(
        self, network: Any, dataset: FeatureDataset, starts: Rows, ends: Rows, side: str
    ) -> tuple[list[list[Tensor]], Tensor]:
        """Each layer's keys and values as [text, position, width], and which of them are no padding."""
        lengths, steps = ends - starts, np.arange((ends - starts).max())
        inside = steps < lengths[:, None]
        places = self._tensor(np.where(inside, (lengths.cumsum() - lengths)[:, None] + steps, 0))
        layers = network.memory(dataset.states((starts[:, None] + steps)[inside]), side)
        return [[functional.embedding(places, part) for part in layer] for layer in layers], self._tensor(inside)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions.expand(x.shape[:2]).reshape(-1, 1) * torch.tensor(FREQUENCIES, device=self._device)
        rotation = TorchRotation(angles.cos()[:, None], angles.sin()[:, None], None)
        return rotation.apply(x.reshape(len(angles), -1, HEAD_SIZE)).reshape(x.shape)

    def __call__(self, layer: int, *parts: Tensor) -> Tensor:
        queries, *keys_values = (part.view(self._texts, -1, part.shape[1]) for part in parts)
        if keys_values:
            queries, keys_values[0] = (self._rotate(part, self._positions) for part in (queries, keys_values[0]))
            keys, values = (torch.cat(pair, 1) for pair in zip(self._memory_of_text[layer], keys_values, strict=True))
            visible = self._visible
        else:
            (keys, values), visible = self._memory_of_source[layer], self._in_source[:, None]
        queries, keys, values = (
            part.view(*part.shape[:2], -1, HEAD_SIZE).transpose(1, 2) for part in (queries, keys, values)
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible[:, None], scale=SCORE_SCALE)
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


class MaskStudent(Student):
    depth, layers = 4, 1

    def __init__(self, head_config: HeadConfig, dataset: FeatureDataset, ops: TorchOps, seed: int) -> None:
        super().__init__(head_config, dataset, ops, seed)
        self._network: Any = MaskFiller(ops.as_ops(), self.weights, head_config)
        self._glance = self._new_layer("glance", head_config.target.width, head_config.target.embedding_width)
        self._texts = [text for text in dataset.texts if text.end - text.answer > 1]
        lengths = np.array([text.end - text.answer - 1 for text in self._texts])
        self._text_probs, self._blocks = lengths / lengths.sum(), int(min(BLOCKS_PER_TEXT, np.ceil(lengths.mean() / 2)))

    def warm_start(self) -> None:
        """Each mask starts as a linear guess at its state, which the output layer passes on."""
        dataset, output = self.dataset, self.weights["output"][0]
        output.copy_(torch.eye(len(output)))
        self._regress(
            [f"mask.{mask}" for mask in range(self.head_config.depth)],
            lambda rows: [dataset.whitened(rows), self.ops.linear(dataset.embedded(rows), self.weights["token"])],
        )

    def prepare(self, texts: Sequence[Text], roots: Rows) -> tuple[Tensor, BlockAttention]:
        dataset, rows = self.dataset, roots.ravel()
        masks = self._network.masks(dataset.states(rows), dataset.embedded(rows), len(rows))
        return masks, BlockAttention(self._network, dataset, texts, roots, self.head_config.depth)

    def sample_batch(self, rng: np.random.Generator, size: int, progress: float) -> TrainingBatch:
        """Glancing: the more masks of a block are wrong at first sight, the more are replaced by their labels."""
        dataset, depth = self.dataset, self.head_config.depth
        picked = rng.choice(len(self._texts), -(-size // (depth * self._blocks)), p=self._text_probs)
        texts = [self._texts[index] for index in picked]
        roots = np.array([np.resize(rng.permutation(np.arange(t.answer, t.end - 1)), self._blocks) for t in texts])
        last = np.repeat([text.end - 1 for text in texts], self._blocks)[:, None]
        rows = roots.reshape(-1, 1) + 1 + np.arange(depth)
        inside, rows = rows <= last, rows.clip(max=last).ravel()
        masks, attention = self.prepare(texts, roots)
        with torch.no_grad():
            right = (
                dataset.is_right(self._network.fill(masks, attention), rows, COMMON).cpu().numpy().reshape(inside.shape)
            )
        counts = np.interp(progress, (0, 1), GLANCING) * (inside & ~right).sum(1, keepdims=True)
        revealed = ((rng.random(inside.shape) - inside).argsort(1).argsort(1) < np.floor(counts)).ravel()
        labels = self.ops.linear(dataset.embedded(rows[revealed]), self.weights["token"])
        masks = masks.index_put((torch.tensor(revealed, device=masks.device),), self.ops.linear(labels, self._glance))
        learnt = inside.ravel() & ~revealed
        depths = np.tile(np.arange(depth), len(inside))[learnt]
        return TrainingBatch(
            self._network.fill(masks, attention)[torch.tensor(learnt)], rows[learnt], depths, self._weights(depths)
        )

    def guess(self, text: Text, roots: Rows) -> Tensor:
        predicted: Tensor = self._network.fill(*self.prepare([text], roots[None]))
        return predicted.view(len(roots), self.head_config.depth, -1)


STUDENTS: dict[str, type[Student]] = {"redrafter": RecurrentStudent, "specdec": MaskStudent}
