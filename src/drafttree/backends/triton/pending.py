"""`PendingTokens` on a GPU: the drafter's guesses stay in a tensor, from which the next passes embed them."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from drafttree.backends.ops import PENDING_RANKS, LogitParams, Row
from drafttree.backends.triton import sampling
from drafttree.backends.triton.chip import Chip


class Moment:
    """The time at which the device has done all that is queued by now."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()  # The interpreter queues nothing.
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record(torch.cuda.current_stream(device))

    def wait(self, start: "Moment") -> float:
        """Waits for it, and returns the seconds since `start`."""
        if not self._event or not start._event:
            return self._time - start._time
        self._event.synchronize()
        return float(start._event.elapsed_time(self._event)) / 1000


class TritonPending:
    def __init__(self, chip: Chip, device: torch.device) -> None:
        self._chip = chip
        self._device = device
        self.begin()

    def begin(self) -> None:
        self._start = Moment(self._device)
        self._count = 0
        self._asked: list[tuple[Row, LogitParams, int]] = []  # They are ranked together, once one of them is needed.
        self._tokens: Tensor | None = None
        self._copy: tuple[Tensor, Moment] | None = None
        self._arrived: list[int] = []

    def __len__(self) -> int:
        return self._count

    def rank(self, row: Row, rule: LogitParams, key: int) -> Sequence[int]:
        self._asked.append((row, rule, key))
        self._copy = None
        self._count += PENDING_RANKS
        return range(~(self._count - PENDING_RANKS), ~self._count, -1)

    def on_device(self) -> Tensor:
        if self._asked:
            ranked = sampling.rank(self._chip, self._asked, PENDING_RANKS)[:, 0].flatten()
            self._tokens = ranked if self._tokens is None else torch.cat([self._tokens, ranked])
            self._asked = []
        assert self._tokens is not None
        return self._tokens

    def send(self) -> None:
        if not self._copy:
            self._copy = self.on_device().to("cpu", non_blocking=True), Moment(self._device)

    def wait(self) -> float:
        self.send()
        assert self._copy
        copy, done = self._copy
        seconds = done.wait(self._start)
        self._arrived = copy.tolist()
        return seconds

    def resolve(self, tokens: Sequence[int]) -> list[int]:
        if ~min(tokens, default=0) >= len(self._arrived):
            self.wait()
        return [token if token >= 0 else self._arrived[~token] for token in tokens]
