"""`drafttree bench`."""

import json
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from drafttree.cli.flags import is_given, names_in, warn_of_ignored
from drafttree.cli.gain import print_gain
from drafttree.cli.options import (
    LOGPROB_FLAGS,
    Load,
    NamedModel,
    model_flags,
    parse_object,
    sampling_flags,
    speculation_flags,
    template_flags,
    with_defaults,
    with_groups,
)
from drafttree.cli.output import note, progress
from drafttree.cli.stdin import prompt_file
from drafttree.errors import DrafttreeError, require_extra
from drafttree.formats.prompts import Entry, warn_of_unused
from drafttree.formats.settings import FIELDS, PREDICTION
from drafttree.params import SamplingParams, Speculation, check_number, parse_setting

# With any of these, the user says what to compare, however long that takes.
OWN_COMPARISON = [
    *("input", "every", "max_chars", "max_tokens", "min_tokens", "repeats", "methods", "against"),
    *names_in(speculation_flags),
]


def _parse_rates(text: str | None) -> list[float]:
    return [check_number("A rate", parse_setting("", rate), 1e-6, 1e6) for rate in text.split(",")] if text else []


def _check_plot(path: Path, drawable: bool) -> None:
    if not drawable:
        raise DrafttreeError("--plot draws the cost of passes, or latencies; add --kernels or --load, or leave it out.")
    if path.suffix.lower() != ".png" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise DrafttreeError(f"Cannot write the plot to {path}; name a .png file in a folder that exists.")
    require_extra("--plot", "plot")


def _warn_of_ignored_flags(context: Context, kind: str) -> None:
    """Names the flags that this kind of benchmark has no use for."""
    given = context.params
    drafting = [*names_in(speculation_flags), "calibration", "corpus"]
    if kind == "kernels":
        prompting = ["input", "every", "max_chars", "prefix_cache", *names_in(sampling_flags, template_flags)]
        warn_of_ignored(context, [*prompting, *drafting, "draft"], "with --kernels, which times the target alone")
    else:
        warn_of_ignored(context, LOGPROB_FLAGS, "on what bench reports")
    if kind == "quality":
        warn_of_ignored(context, [*drafting, "draft"], "on what --quality measures")
    if kind == "study":
        warn_of_ignored(context, ["method"], "with --study, which has its own methods")
        warn_of_ignored(context, ["depth", "width", "branching"], "on a method whose shape --study sets")
    if given["methods"]:
        warn_of_ignored(context, ["method"], "beside --methods")
    if kind in ("methods", "load") and (given["methods"] or given["method"]).strip() == "plain":
        warn_of_ignored(context, set(drafting) - {"method"}, "on plain decoding")
    if not given["against"]:
        warn_of_ignored(context, ["against_fields", "against_key"], "without --against")
    if kind != "methods":
        warn_of_ignored(context, ["repeats"], f"with --{kind}")
    if kind != "load":
        warn_of_ignored(context, ["requests"], "without --load")


def _warn_of_ignored_fields(context: Context, kind: str, path: Path, entries: list[Entry]) -> None:
    scoring = ("category", "reference", "last_answer") if kind == "methods" else ()
    warn_of_unused(path, entries, "This benchmark", {*FIELDS, PREDICTION, *scoring} - {*LOGPROB_FLAGS})
    whole = sum(not isinstance(entry.prompt, str) for entry in entries)
    if whole and context.params["max_chars"] and is_given(context, "max_chars"):
        warnings.warn(f"--max-chars has no effect on the {whole} prompts that are messages or token ids.", stacklevel=2)


@with_groups(load=model_flags, params=sampling_flags, speculation=speculation_flags, template=template_flags)
def bench(
    context: Context,
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    named_model: NamedModel = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="Prompts, as for generate. By default, a built-in set.")
    ] = None,
    methods: Annotated[
        str | None, Option(metavar="LIST", help="What to compare with plain decoding: 'auto,tree:15,rsd-s:12:depth=3'.")
    ] = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Use only every Nth prompt.")] = 1,
    max_chars: Annotated[
        int, Option(min=0, metavar="N", help="Cut the middle out of longer prompts; 0 keeps all.")
    ] = 1200,
    against: Annotated[
        list[str] | None,
        Option(metavar="URL", help="The URL of an OpenAI-compatible server to compare with. May be repeated."),
    ] = None,
    against_fields: Annotated[
        str | None, Option(metavar="JSON", help="JSON, added to each request to those servers.")
    ] = None,
    against_key: Annotated[
        str | None, Option(envvar="DRAFTTREE_AGAINST_KEY", metavar="KEY", help="Their API key.")
    ] = None,
    repeats: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="How often to run the comparison. By default, twice with --against, else once."
        ),
    ] = None,
    quality: Annotated[
        str | None,
        Option(metavar="LIST", help="Measure what versions of the model lose instead: 'int8,kv-int8,model.gguf'."),
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Show where a step's time goes instead.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="With --kernels or --load: a PNG file to draw in.")
    ] = None,
    kernels: Annotated[bool, Option("--kernels", help="Time one pass by its number of rows instead.")] = False,
    under_load: Annotated[bool, Option("--load", help="Compare them as servers, under load.")] = False,
    rates: Annotated[
        str | None, Option(metavar="LIST", help="With --load: Poisson arrivals per second, as '0.1,0.5'.")
    ] = None,
    clients: Annotated[
        list[int] | None,
        Option(min=1, max=1024, metavar="N", help="With --load: clients that are never idle. May be repeated."),
    ] = None,
    requests: Annotated[
        int, Option(min=1, max=4096, metavar="N", help="With --load: how many to send at each load.")
    ] = 16,
    study: Annotated[
        str | None, Option(metavar="NAME", help="Rerun one of RSD's experiments: 'length' or 'budget'.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A JSON or CSV file for the report. With --study: its folder, where it resumes; by default, study.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure what speculation gains on this machine.

    With no flags it takes about a minute, and prints a block to paste into a report. Flags that choose the prompts,
    their length or the methods lift the limit on time.

    Unless flags say otherwise: greedy (a study: temperature 1), seed 0, at most 96 new tokens.
    """
    from drafttree.bench import gain, passes, prompts, reports, studies, tables
    from drafttree.bench import methods as comparison
    from drafttree.bench import quality as losses
    from drafttree.bench.profile import profile as account
    from drafttree.bench.remote import Server

    load = load.with_model(context, named_model)
    show: Callable[[dict[str, Any]], None]
    if sum(map(bool, (methods or against or under_load, kernels, profile, study, quality))) > 1:
        raise DrafttreeError(
            "--methods (with --against or --load), --kernels, --profile, --study and --quality are different "
            "benchmarks; give one of them."
        )
    if (rates or clients) and not under_load:
        raise DrafttreeError("--rates and --clients set the load on a server; add --load.")
    if plot:
        _check_plot(plot, kernels or under_load)
    params = with_defaults(params, temperature=1.0 if study else 0.0, seed=0, max_tokens=96)
    kinds = {"kernels": kernels, "profile": profile, "quality": quality, "study": study, "load": under_load}
    kind = next((name for name, chosen in kinds.items() if chosen), "methods")
    report_file = reports.report_path(output, kind) if output and not study else None
    _warn_of_ignored_flags(context, kind)
    input = None if kernels else prompt_file(input, "--input")
    entries = [] if kernels else prompts.load_prompts(input, every, max_chars)
    if input:
        _warn_of_ignored_fields(context, kind, input, entries)
    if kernels:
        llm, show = load(), tables.print_passes
        with progress("Timing passes", passes.SWEEPS) as advance:
            report = passes.time_passes(llm, advance)
        if plot:
            from drafttree.bench.plots import plot_passes

            plot_passes({report["processor"]: report}, plot)
    elif profile:
        llm, show = load(), tables.print_profile
        with progress("Measuring", len(entries)) as advance:
            report = account(llm, prompts.encode(llm, entries, template, params), params, speculation, advance)
    elif quality:
        versions, show = list(dict.fromkeys(map(str.strip, quality.split(",")))), tables.print_quality
        with progress("Measuring", len(entries) * (1 + len(versions))) as advance:
            report = losses.measure(load, versions, entries, template, params, advance)
    elif study:
        folder = output or Path("study")
        settings = studies.design(study, speculation)
        llm, show = load(), tables.print_study
        with progress("Measuring", len(entries) * len(settings)) as advance:
            encoded = prompts.encode(llm, entries, template, params)
            report = studies.run(llm, study, settings, encoded, params, folder, advance)
        note(f"The results are in {folder}.")
    elif kind == "methods" and not any(is_given(context, name) for name in OWN_COMPARISON):
        llm, show = load(), partial(print_gain, flags=load.flags)
        with progress("Measuring", gain.SECONDS) as advance:
            report = gain.measure(llm, entries, template, params, advance)
    else:
        contenders = comparison.parse_methods(methods or speculation.method, speculation)
        fields = parse_object("--against-fields", against_fields, '{"cache_prompt": false}') or {}
        fields = {"chat_template_kwargs": template, **fields} if template else fields
        servers = [Server(url, against_key, fields).connect() for url in dict.fromkeys(against or ())]
        count = len(contenders) + len(servers)
        if under_load:
            require_extra("--load", "serve")
            from drafttree.bench.load import Levels, measure

            load_levels = Levels(_parse_rates(rates), clients or [], requests)
            llm, show = load(), tables.print_load
            with progress("Measuring", count * load_levels.number) as advance:
                report = measure(llm, entries, template, params, contenders, servers, load_levels, advance)
            if plot:
                from drafttree.bench.plots import plot_load

                plot_load(report, plot)
        else:
            llm, show = load(), tables.print_methods
            repeats = repeats or (2 if servers else 1)
            with progress("Measuring", repeats * count * len(entries)) as advance:
                report = comparison.compare(llm, entries, template, params, contenders, servers, advance, repeats)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if report_file:
        reports.write_report(report_file, report)
        note(f"The report is in {report_file}.")
