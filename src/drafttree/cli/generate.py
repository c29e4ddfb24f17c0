"""`drafttree generate`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from drafttree.cli.options import (
    Load,
    Replicas,
    model_flags,
    replica_flags,
    sampling_flags,
    speculation_flags,
    structure_flags,
    template_flags,
    with_groups,
)
from drafttree.cli.output import as_record, print_stream
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import as_asked
from drafttree.params import SamplingParams, Speculation


@with_groups(
    load=model_flags,
    params=sampling_flags,
    speculation=speculation_flags,
    template=template_flags,
    structure=structure_flags,
    ray=replica_flags,
)
def generate(
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    structure: dict[str, Any],
    ray: Replicas | None,
    prompt: Annotated[str | None, Argument(help="The prompt, or - to read it from standard input.")] = None,
    input: Annotated[Path | None, Option(help="A file of prompts to run as a batch: JSONL, JSON, CSV or text.")] = None,
    output: Annotated[Path | None, Option(help="A JSONL file for the results. The same command resumes it.")] = None,
    trace: Annotated[Path | None, Option(help="An HTML file to write, which shows each step's tree.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the whole result as one JSON object.")] = False,
) -> None:
    """Answer one prompt, or a file of them."""
    if (prompt is None) == (input is None) or (output and not input):
        raise DrafttreeError("Give either one prompt, or a file of them with --input (and --output for the results).")
    if input and trace:
        raise DrafttreeError("--trace shows one prompt; leave it out, or give a prompt instead of --input.")
    if ray and not input:
        raise DrafttreeError("--replicas and --ray-address share out a file of prompts; give --input too.")
    params = dataclasses.replace(params, **structure)
    if input:
        from drafttree.cli.batch import Batch, run_batch

        return run_batch(Batch(params, speculation, template, raw), load, ray, input, output)
    text = sys.stdin.read() if prompt == "-" else prompt
    if not text:
        raise DrafttreeError("The prompt is empty; give some text.")
    llm = load()
    request = as_asked(text, llm.has_chat_template and not raw)
    if as_json:
        print(
            json.dumps(
                as_record(llm.generate(request, params, speculation, chat_template_kwargs=template, trace=trace))
            )
        )
    else:
        print_stream(llm.stream(request, params, speculation, chat_template_kwargs=template, trace=trace))
