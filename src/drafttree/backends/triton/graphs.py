"""Passes as CUDA graphs, one for each bucket of rows.

A graph reads fixed addresses. So each replay copies the pass's inputs into the graph's own, which are padded to the
bucket, and copies the results out, which the next replay would overwrite.
"""

import copy
import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafttree.backends.torch.transfer import staged
from drafttree.backends.triton.chip import padded
from drafttree.backends.triton.layout import TritonLayout, bucket_of

LEAST_TABLE = 16384  # Numbers. A layout outgrows this only with some 400,000 tokens in one batch.
PER_ROW = (Tensor, TritonLayout, list)  # A list holds the indices of the kept rows. Other inputs never change.

Pass = Callable[..., Sequence[Tensor]]


@dataclass
class Hazards:
    """Counts what a graph cannot live with."""

    host_ops: int = 0  # Calls of ops that compute on the host, such as the routing of experts.
    moves: int = 0  # Times that a KV store has outgrown its memory.


def _table_size(layout: TritonLayout) -> int:
    return max(LEAST_TABLE, padded(len(layout.numbers)))


def _form(value: Any) -> Hashable:
    """What must be the same in the inputs of two passes that share a graph."""
    if isinstance(value, Tensor):
        return bucket_of(len(value)), value.shape[1], value.dtype
    if isinstance(value, TritonLayout):
        return bucket_of(len(value)), _table_size(value)
    return bucket_of(len(value)) if isinstance(value, list) else None


def _room_for(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.new_zeros(bucket_of(len(value)), value.shape[1])
    if isinstance(value, TritonLayout):
        layout = copy.copy(value)
        layout.rows, layout.table = bucket_of(len(value)), torch.zeros(_table_size(value), device=device).int()
        return layout
    return torch.zeros(bucket_of(len(value)), device=device).long() if isinstance(value, list) else value


def _fill(room: Any, value: Any) -> None:
    if isinstance(value, Tensor):
        room[: len(value)].copy_(value)
    elif isinstance(value, TritonLayout):
        room.table[: len(value.numbers)].copy_(staged(value.numbers, room.device), non_blocking=True)
    elif isinstance(value, list):
        room[: len(value)].copy_(staged(np.array(value, np.int64), room.device), non_blocking=True)


class Replayed:
    """A pass that is replayed if it can be, which its first run shows."""

    def __init__(self, function: Pass, hazards: Hazards, device: torch.device) -> None:
        self._function = function
        self._hazards = hazards
        self._device = device
        self._is_capturable: bool | None = None
        self._forget()

    def _forget(self) -> None:
        self._graphs: dict[Hashable, tuple[list[Any], Pass]] = {}
        self._moves = self._hazards.moves
        self._pool: Any = None  # The graphs run one at a time, so they share their working memory.

    def __call__(self, *values: Any) -> Sequence[Tensor]:
        if not self._is_capturable:
            before = self._hazards.host_ops
            results = self._function(*values)
            self._is_capturable = self._hazards.host_ops == before
            return results
        if self._moves != self._hazards.moves:
            self._forget()
        key = tuple(map(_form, values))
        inputs, replay = self._graphs.get(key) or ([_room_for(value, self._device) for value in values], None)
        for room, value in zip(inputs, values, strict=True):
            _fill(room, value)
        if not replay:
            run = partial(self._function, *inputs)
            replay = self._capture(run) if self._device.type == "cuda" else run  # The interpreter has no graphs.
            self._graphs[key] = inputs, replay
        kept = min(len(value) for value in values if isinstance(value, PER_ROW))
        return [result[:kept].clone() for result in replay()]

    def _capture(self, run: Pass) -> Pass:
        run()  # Compiles what is new. It writes the same keys and values as the replay will.
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing another graph would spoil the capture.
        try:
            with torch.cuda.stream(torch.cuda.Stream(self._device)):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    results = run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._pool = graph.pool()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        return replay
