"""RSD's two experiments: the sampled methods at a fixed draft length, and at a fixed budget of nodes."""

import dataclasses
import hashlib
import importlib.util
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drafttree.bench import report_header
from drafttree.bench.prompts import generate
from drafttree.bench.spread import estimate, resamples
from drafttree.errors import install_hint
from drafttree.formats.journal import Journal
from drafttree.formats.prompts import Entry
from drafttree.formats.writing import write_output, writing
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import warm_up
from drafttree.params import SamplingParams, Speculation, check_choice

# For each draft length or budget: the width of RSD-S and SpecTr, and the branching of RSD-C.
SHAPES: dict[str, dict[int, tuple[int, Sequence[int]]]] = {
    "length": {2: (2, [2] * 2), 3: (3, [2] * 3), 4: (5, [2] * 4), 5: (6, [2] * 5)},
    "budget": {6: (2, [2, 2]), 10: (2, [2, 2, 1]), 14: (2, [2, 2, 2]), 21: (3, [3, 2, 2]), 30: (5, [2, 2, 2, 2])},
}


class Setting(NamedTuple):
    x: int  # The length or the budget.
    shape: str
    length: int  # The draft passes per step.
    speculation: Speculation

    @property
    def label(self) -> str:
        return f"{self.speculation.method} {self.shape}"


def design(study: str, base: Speculation) -> list[Setting]:
    """Plain decoding, and then each method at each point. They take over the trim and the verifier of `base`."""
    check_choice("--study", study, list(SHAPES))
    settings = [Setting(0, "", 0, Speculation("plain"))]
    for x, (width, branching) in SHAPES[study].items():
        depth = x if study == "length" else x // width
        methods: list[tuple[str, str, int, dict[str, Any]]] = [
            ("sd", f"1x{x}", x, {"depth": x}),
            ("spectr", f"{width}x{depth}", depth, {"width": width, "depth": depth}),
            ("rsd-c", "-".join(map(str, branching)), len(branching), {"branching": branching}),
            ("rsd-s", f"{width}x{depth}", depth, {"width": width, "depth": depth}),
        ]
        for method, shape, length, fields in methods:
            settings.append(Setting(x, shape, length, dataclasses.replace(base, method=method, **fields)))
    return settings


def run(
    llm: LLM,
    study: str,
    settings: Sequence[Setting],
    entries: Sequence[Entry],
    params: SamplingParams,
    folder: Path,
    advance: Callable[[], None],
) -> dict[str, Any]:
    """Measures what the folder's journal lacks, and writes the report and its plot beside it."""
    name = f"{study}-t{params.temperature:g}"
    prompts = [[entry.prompt, entry.overrides] if entry.overrides else entry.prompt for entry in entries]
    identity = {
        "engine": str(llm),
        "weight_bytes": [model.pass_bytes for model in runtime_of(llm).engine.networks],
        "params": dataclasses.asdict(params),
        "settings": [dataclasses.asdict(setting.speculation) for setting in settings],
        "prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
    }
    warm_up(llm, [setting.speculation for setting in settings[:5]])  # A refusal must come before any file.
    journal = Journal(folder / f"{name}.jsonl", identity, {"params": dataclasses.asdict(SamplingParams())})
    for index, entry in enumerate(entries):
        seeded = dataclasses.replace(params, seed=(params.seed or 0) + index)
        for setting in settings:
            if (key := f"{index} {setting.label}") not in journal.records:
                llm.reset()
                journal.add(key, dataclasses.asdict(generate(llm, entry, seeded, setting.speculation).stats))
            advance()

    target, drafter = (model.pass_bytes for model in runtime_of(llm).engine.networks)
    runs = {s.label: [journal.records[f"{index} {s.label}"] for index in range(len(entries))] for s in settings}
    report = {
        **report_header(llm, "study"),
        "study": study,
        "params": identity["params"],
        "prompts": len(entries),
        "cost_ratio": drafter / target,
        "rows": [summarize(s, runs[s.label], runs[settings[0].label], drafter / target) for s in settings[1:]],
    }
    report_path = folder / f"{name}.json"
    with writing(report_path):
        write_output(report_path, json.dumps(report, indent=2).encode())
    if importlib.util.find_spec("matplotlib"):
        from drafttree.bench.plots import plot_study

        plot_study(report, folder / f"{name}.png")
    else:
        warnings.warn(f"Plots need matplotlib: {install_hint('plot')}, then run this again.", stacklevel=2)
    return report


def summarize(
    setting: Setting, runs: Sequence[dict[str, Any]], plain: Sequence[dict[str, Any]], cost_ratio: float
) -> dict[str, Any]:
    """Each figure is a ratio of totals. Its interval comes from resampling the prompts."""
    samples = resamples(len(runs))

    def tokens_per(key: str, records: Sequence[dict[str, Any]]) -> Any:
        tokens, units = (np.array([record[k] for record in records])[samples].sum(1) for k in ("decode_tokens", key))
        return tokens / np.maximum(units, 1e-9)

    efficiency, speed = tokens_per("decode_passes", runs), tokens_per("decode_seconds", runs)
    return {
        "method": setting.speculation.method,
        "x": setting.x,
        "shape": setting.shape,
        "block_efficiency": estimate(efficiency),
        "memory_bound_speedup": estimate(efficiency / (setting.length * cost_ratio + 1)),
        "tokens_per_second": estimate(speed),
        "measured_speedup": estimate(speed / np.maximum(tokens_per("decode_seconds", plain), 1e-9)),
    }
