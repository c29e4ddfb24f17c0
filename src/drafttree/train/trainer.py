"""Gradient descent on a student, its checkpoints, and its acceptance on held-out texts."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from drafttree.backends._native import supported_kernels
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.writing import write_whole
from drafttree.train.loss import distillation_loss
from drafttree.train.students import Student

BATCH = {"cpu": 512}  # Guesses per step. Anything else has GPU_BATCH.
GPU_BATCH = 4096
WARM_UP = 0.03
WEIGHT_DECAY = 0.1
REFERENCE_WIDTH = 512  # The learning rate is for this width, and falls for wider layers.


class Trainer:
    def __init__(self, student: Student, seed: int) -> None:
        self.student, self._seed = student, seed
        self.steps = 0
        self.batch = BATCH.get(student.ops.device.type, GPU_BATCH)
        self._rate = student.learning_rate * min(4.0, REFERENCE_WIDTH / student.head_config.target.width)
        # A step then takes half the time. Without these instructions, bf16 is far slower than fp32.
        self._in_bf16 = student.ops.device.type == "cpu" and "avx512_bf16" in supported_kernels()
        self._optimizer = torch.optim.AdamW(
            student.parameters.values(), betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
        )

    def step(self, progress: float) -> None:
        """The learning rate follows the progress, from 0 to 1, so that it has come down when the time is up."""
        student, optimizer = self.student, self._optimizer
        if not self.steps:
            with torch.no_grad():
                student.warm_start()
        optimizer.param_groups[0]["lr"] = self._rate * min(0.1 + progress / WARM_UP, 1.0, 1.5 * (1 - progress))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._in_bf16, cache_enabled=False):
            batch = student.sample_batch(np.random.default_rng([self._seed, self.steps]), self.batch, progress)
            losses = distillation_loss(student.dataset, batch.predicted, batch.rows)
        loss = losses @ batch.weights / batch.weights.sum()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        if torch.nn.utils.clip_grad_norm_(student.parameters.values(), 1.0).isfinite():
            optimizer.step()
        self.steps += 1

    @torch.no_grad()
    def acceptance(self, roots: int) -> list[float]:
        """For each depth, how often a chain of best guesses is right that far, from about this many roots."""
        dataset, depth = self.student.dataset, self.student.head_config.depth
        stride = max(1, sum(text.end - text.answer for text in dataset.held_out) // roots)
        accepted, offered = np.zeros(depth), np.zeros(depth)
        for text in dataset.held_out:
            root_rows = np.arange(text.answer, text.end - 1, stride)
            rows = root_rows[:, None] + 1 + np.arange(depth)
            predicted = self.student.guess(text, root_rows).flatten(0, 1)
            right = dataset.is_right(predicted, rows.clip(max=text.end - 1).ravel()).cpu().numpy().reshape(rows.shape)
            accepted += (right & (rows < text.end)).cumprod(1).sum(0)
            offered += (rows < text.end).sum(0)
        return [float(rate) for rate in accepted / offered.clip(min=1)]

    def save(self, path: Path) -> None:
        tensors = {"steps": torch.tensor(self.steps)}
        for name, parameter in self.student.parameters.items():
            moments = {f"{name}:{key}": value for key, value in self._optimizer.state[parameter].items()}
            tensors |= {name: parameter.detach(), **moments}
        write_whole(path, safetensors.torch.save(tensors))

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                self.steps, names = int(file.get_tensor("steps")), file.keys()
                for name, parameter in self.student.parameters.items():
                    parameter.copy_(file.get_tensor(name))
                    for key in (key for key in names if key.startswith(f"{name}:")):
                        moment = file.get_tensor(key).to(parameter.device, copy=True)
                        self._optimizer.state[parameter][key.partition(":")[2]] = moment
        except (SafetensorError, RuntimeError) as error:
            raise DrafttreeError(
                f"The checkpoint {path} is damaged ({first_line(error)}); remove it to train again from the features."
            ) from error
