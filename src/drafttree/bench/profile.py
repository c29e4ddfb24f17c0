"""Where the time of a decoding step goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from drafttree.backends.native import NativeOps
from drafttree.backends.ops import Ops
from drafttree.bench import report_header
from drafttree.drafters.model import DraftModelState
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import total, warm_up
from drafttree.params import SamplingParams, Speculation

KINDS = {
    "matmuls": ("linear", "linears", "gated", "normalize", "add_normed", "gate"),
    "experts": ("mix_experts",),
    "attention": ("attend", "write_kv", "rotation", "copy_slots"),
    "recurrence": ("scan", "convolve", "replay", "snapshot"),
    "sampling": ("ranks", "probabilities", "logprobs", "scatter_logits", "subset"),
}
OPTIONAL = ("experts", "recurrence")  # Reported only for the models that have them.
REST = "Python and the rest"
PARTS = ("target", "drafting")

Totals = Callable[[], Mapping[str, float]]  # The seconds so far in each kind of op.


class Clock:
    """Charges the wall's time, and that of each kind of op, to the part of a step that is running."""

    def __init__(self, totals: Totals) -> None:
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._totals = totals
        self._part = ""  # Outside decoding.
        self._before = self._read()

    def _read(self) -> dict[str, float]:
        return {**self._totals(), "wall": time.perf_counter()}

    def switch(self, part: str) -> str:
        """Returns the part that was running."""
        now, previous = self._read(), self._part
        for kind, seconds in now.items():
            self.seconds[previous, kind] += seconds - self._before[kind]
        self._before, self._part = now, part
        return previous

    def around(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def charged(*arguments: Any, **options: Any) -> Any:
            previous = self.switch(part if self._part else "")
            try:
                return function(*arguments, **options)
            finally:
                self.switch(previous)

        return charged


def _time_ops(ops: Ops, stack: ExitStack) -> Totals:
    """The native back end times its own ops, as it must inside a replayed pass. Others are timed from outside."""
    if isinstance(ops, NativeOps):
        return ops.seconds
    totals = dict.fromkeys(KINDS, 0.0)
    running: list[str] = []

    def timed(kind: str, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        running.append(kind)
        start = time.perf_counter()
        try:
            return op(*arguments, **options)
        finally:
            running.pop()
            if not running:  # An op may call others.
                totals[kind] += time.perf_counter() - start

    for kind, names in KINDS.items():
        for name in names:
            stack.enter_context(patch.object(ops, name, partial(timed, kind, getattr(ops, name))))
    return lambda: totals


def profile(
    llm: LLM, entries: Sequence[Entry], params: SamplingParams, speculation: Speculation, advance: Callable[[], None]
) -> dict[str, Any]:
    """A GPU runs ahead of Python, so there the time shows up wherever a result is first needed."""
    warm_up(llm, [speculation])
    runtime, results = runtime_of(llm), []
    hooks = [(runtime.engine.speculator, "propose", "drafting"), (DraftModelState, "catch_up", "")]  # Not prefill.
    with ExitStack() as stack:
        clock = Clock(_time_ops(runtime.ops, stack))
        for owner, name, part in hooks:
            stack.enter_context(patch.object(owner, name, clock.around(getattr(owner, name), part)))
        for entry in entries:
            llm.reset()
            for chunk in llm.stream(
                entry.prompt, entry.params(params), speculation, chat_template_kwargs=entry.template
            ):
                clock.switch("" if chunk.result else "target")
                results += [chunk.result] if chunk.result else []
            advance()
    stats = total(results)
    steps = max(1, stats.decode_passes)
    seconds = clock.seconds
    for part in PARTS:
        seconds[part, REST] = seconds[part, "wall"] - sum(seconds[part, kind] for kind in KINDS)
    kinds = [kind for kind in (*KINDS, REST) if kind not in OPTIONAL or any(seconds[part, kind] for part in PARTS)]
    serial = sum(seconds[part, "wall"] - seconds[part, "parallel"] for part in PARTS)
    return {
        **report_header(llm, "profile"),
        "tokens_per_pass": stats.tokens_per_pass,
        "nodes_per_pass": stats.drafted_tokens / steps,
        "draft_passes_per_step": stats.draft_passes / steps,
        "seconds_per_step": {part: {kind: seconds[part, kind] / steps for kind in kinds} for part in PARTS},
        "serial_seconds_per_step": serial / steps if isinstance(runtime.ops, NativeOps) else None,
    }
