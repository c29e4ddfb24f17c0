"""`drafttree bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from drafttree.cli.options import (
    Load,
    model_flags,
    sampling_flags,
    speculation_flags,
    template_flags,
    with_defaults,
    with_groups,
)
from drafttree.cli.output import note, progress
from drafttree.errors import DrafttreeError
from drafttree.params import SamplingParams, Speculation


@with_groups(load=model_flags, params=sampling_flags, speculation=speculation_flags, template=template_flags)
def bench(
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    input: Annotated[Path | None, Option(help="JSONL prompts, as for generate. By default, a built-in set.")] = None,
    methods: Annotated[
        str | None, Option(help="What to compare with plain decoding: 'auto,tree:15,rsd-s:12:depth=3'.")
    ] = None,
    every: Annotated[int, Option(min=1, help="Use only every Nth prompt.")] = 1,
    max_chars: Annotated[int, Option(min=0, help="Cut the middle out of longer prompts; 0 keeps all.")] = 1200,
    kernels: Annotated[bool, Option("--kernels", help="Time one pass by its number of rows instead.")] = False,
    study: Annotated[str | None, Option(help="Rerun one of RSD's experiments: 'length' or 'budget'.")] = None,
    output: Annotated[Path, Option(help="The study's folder. A study that is there already resumes.")] = Path("study"),
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure speed.

    Unless flags say otherwise: greedy (a study: temperature 1), seed 0, at most 96 new tokens.
    """
    from drafttree.bench import methods as comparison
    from drafttree.bench import passes, prompts, studies, tables

    if sum(map(bool, (methods, kernels, study))) > 1:
        raise DrafttreeError("--methods, --kernels and --study are different benchmarks; give one of them.")
    params = with_defaults(params, temperature=1.0 if study else 0.0, seed=0, max_tokens=96)
    entries = prompts.load_prompts(input, every, max_chars)
    if kernels:
        llm, show = load(), tables.print_passes
        with progress("Timing passes", passes.SWEEPS) as advance:
            report = passes.time_passes(llm, advance)
    elif study:
        settings = studies.design(study, speculation)
        llm, show = load(), tables.print_study
        with progress("Measuring", len(entries) * len(settings)) as advance:
            report = studies.run(llm, study, settings, prompts.encode(llm, entries, template), params, output, advance)
        note(f"The results are in {output}.")
    else:
        contenders = comparison.parse_methods(methods or speculation.method, speculation)
        llm, show = load(), tables.print_methods
        with progress("Measuring", len(entries) * len(contenders)) as advance:
            report = comparison.compare(llm, prompts.encode(llm, entries, template), params, contenders, advance)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
