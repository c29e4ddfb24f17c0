"""`drafttree calibrate`."""

import json
import os
import warnings
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from drafttree.cli.flags import warn_of_ignored
from drafttree.cli.options import (
    LOGPROB_FLAGS,
    Load,
    model_flags,
    sampling_flags,
    template_flags,
    with_defaults,
    with_groups,
)
from drafttree.cli.output import progress
from drafttree.cli.stdin import prompt_file
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import as_asked, read_prompts, warn_of_unused
from drafttree.formats.settings import FIELDS
from drafttree.formats.terminal import shown
from drafttree.params import SamplingParams

# A record's tools are part of its prompt, but calibration generates without a grammar.
GRAMMAR_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
APPLIED = FIELDS - {*GRAMMAR_FIELDS, *LOGPROB_FLAGS}

REPORT = """\
Wrote {output}, from {fitted_tokens} generated tokens. Use it with --calibration {output}
On {held_out_tokens} held-out tokens:
  the {vocabulary_size} kept tokens cover {vocabulary_coverage:.1%} (without calibration: {default_coverage:.1%}),
  or {coverage_with_own_text:.1%} with each request's own tokens;
  the n-gram model's first guess is right {ngram_accuracy:.1%} of the time."""


@with_groups(load=model_flags, params=sampling_flags, template=template_flags)
def calibrate(
    context: Context,
    load: Load,
    params: SamplingParams,
    template: dict[str, Any] | None,
    output: Annotated[Path, Option(metavar="PATH", help="The new file to write.")] = Path("calibration.safetensors"),
    input: Annotated[
        Path | None,
        Option(metavar="FILE", help="A file of prompts like those you will use. By default, built-in ones."),
    ] = None,
    tokens: Annotated[
        int, Option(min=1, metavar="N", help="How many to generate. Ctrl-C stops early and keeps them.")
    ] = 30000,
    vocabulary: Annotated[
        int | None, Option(min=1, metavar="N", help="How many tokens the drafter's head keeps.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Fit the cheap drafters to a model's own text.

    They are the trimmed vocabulary, the n-gram model and a retrieval index. Use the file with --calibration.
    """
    from drafttree.bench.prompts import encode, token_ids
    from drafttree.builtin_prompts import own_prompts
    from drafttree.calibrate import fit, generate_texts
    from drafttree.formats.calibration import write_calibration

    if output.exists() or not os.access(output.parent, os.W_OK):
        raise DrafttreeError(f"{output} exists already, or its folder cannot be written to; name another --output.")
    warn_of_ignored(context, ["draft", "calibration", "corpus", *LOGPROB_FLAGS], "on a calibration")
    input = prompt_file(input, "--input")
    entries = read_prompts(input, strict=True) if input else []
    if input:
        warn_of_unused(input, entries, "calibrate", {*APPLIED, "tools"})
    params = with_defaults(params, temperature=0.8, seed=0, max_tokens=160)
    llm = load(draft=None)
    prompts: Iterator[list[int]]
    if entries:
        prompts = cycle(token_ids(llm, entry) for entry in encode(llm, entries, template, params))
    else:
        own = (as_asked(text, llm.has_chat_template) for text in own_prompts(params.seed or 0))
        prompts = (llm.encode(prompt, chat_template_kwargs=template) for prompt in own)
    settings = [{name: value for name, value in entry.settings.items() if name in APPLIED} for entry in entries]
    with progress("Generating", tokens) as advance:
        texts = generate_texts(llm, prompts, tokens, params, advance, settings)
    if len(texts) < len(entries):
        warnings.warn(f"Only {len(texts)} of {len(entries)} prompts were answered; raise --tokens.", stacklevel=1)
    calibration, report = fit(llm, texts, vocabulary)
    write_calibration(output, calibration)
    print(json.dumps(report) if as_json else shown(REPORT.format(output=output, **report)))
