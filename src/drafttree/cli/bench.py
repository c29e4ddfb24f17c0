"""`drafttree bench`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from drafttree.cli.options import Load, model_flags, sampling_flags, speculation_flags, template_flags, with_groups
from drafttree.cli.output import progress
from drafttree.params import SamplingParams, Speculation


@with_groups(load=model_flags, params=sampling_flags, speculation=speculation_flags, template=template_flags)
def bench(
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    input: Annotated[Path | None, Option(help="JSONL prompts, as for generate. By default, a built-in set.")] = None,
    methods: Annotated[
        str | None, Option(help="What to compare with plain decoding, as NAME or NAME:BUDGET: 'auto,chain:4,tree:15'.")
    ] = None,
    every: Annotated[int, Option(min=1, help="Use only every Nth prompt.")] = 1,
    max_chars: Annotated[int, Option(min=0, help="Cut the middle out of longer prompts; 0 keeps all.")] = 1200,
    kernels: Annotated[bool, Option("--kernels", help="Time one pass by its number of rows instead.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure speed. Unless flags say otherwise: greedy, seed 0, at most 96 new tokens."""
    from drafttree.bench import methods as comparison
    from drafttree.bench import passes, prompts, tables

    if kernels:
        llm = load()
        with progress("Timing passes", passes.SWEEPS) as advance:
            report = passes.time_passes(llm, advance)
    else:
        contenders = comparison.parse_methods(methods or speculation.method, speculation)
        entries = prompts.load_prompts(input, every, max_chars)
        defaults: dict[str, Any] = {"temperature": 0.0, "seed": 0, "max_tokens": max(96, params.min_tokens)}
        params = dataclasses.replace(params, **{k: v for k, v in defaults.items() if getattr(params, k) is None})
        llm = load()
        with progress("Measuring", len(entries) * len(contenders)) as advance:
            report = comparison.compare(llm, prompts.encode(llm, entries, template), params, contenders, advance)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        (tables.print_passes if kernels else tables.print_methods)(report)
