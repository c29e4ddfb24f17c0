"""Where the time of a decoding step goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from drafttree.bench import report_header
from drafttree.drafters.model import DraftModelState
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import total, warm_up
from drafttree.params import SamplingParams, Speculation

KINDS = {
    "matmuls": ("linear", "linears", "gated", "normalize"),
    "attention": ("attend", "write_kv", "rotation", "copy_slots"),
    "recurrence": ("scan", "replay"),
    "sampling": ("rank", "ranks", "probabilities", "logprobs", "scatter_logits", "subset"),
}
REST = "Python and the rest"


class Clock:
    """Charges each moment to the part that is running, and to the innermost kind of op."""

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._now = {"part": "", "kind": REST}
        self._since = time.perf_counter()

    def switch(self, **changes: str) -> dict[str, str]:
        """Returns what would undo it."""
        before, since, self._since = self._now, self._since, time.perf_counter()
        self.seconds[before["part"], before["kind"]] += self._since - since
        self._now = before | changes
        return before

    def around(self, function: Callable[..., Any], **changes: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            before = self.switch(**changes) if self._now["part"] else self._now
            try:
                return function(*arguments, **options)
            finally:
                self.switch(**before)

        return timed


def profile(
    llm: LLM, entries: Sequence[Entry], params: SamplingParams, speculation: Speculation, advance: Callable[[], None]
) -> dict[str, Any]:
    """A GPU runs ahead of Python, so there the time shows up wherever a result is first needed."""
    warm_up(llm, [speculation])
    clock, speculator, results = Clock(), runtime_of(llm).engine.speculator, []
    hooks: list[tuple[object, str, dict[str, str]]] = [(speculator, "propose", {"part": "drafting"})]
    hooks += [(runtime_of(llm).ops, name, {"kind": kind}) for kind, names in KINDS.items() for name in names]
    hooks += [(DraftModelState, "catch_up", {"part": ""})]  # Prefill is left out.
    with ExitStack() as stack:
        for owner, name, changes in hooks:
            stack.enter_context(patch.object(owner, name, clock.around(getattr(owner, name), **changes)))
        for entry in entries:
            llm.reset()
            for chunk in llm.stream(
                entry.prompt, entry.params(params), speculation, chat_template_kwargs=entry.template
            ):
                clock.switch(part="" if chunk.result else "target")
                results += [chunk.result] if chunk.result else []
            advance()
    stats = total(results)
    steps = max(1, stats.decode_passes)
    kinds = [kind for kind in (*KINDS, REST) if kind != "recurrence" or any(kind in key for key in clock.seconds)]
    return {
        **report_header(llm, "profile"),
        "tokens_per_pass": stats.tokens_per_pass,
        "nodes_per_pass": stats.drafted_tokens / steps,
        "draft_passes_per_step": stats.draft_passes / steps,
        "seconds_per_step": {
            part: {kind: clock.seconds[part, kind] / steps for kind in kinds} for part in ("target", "drafting")
        },
    }
