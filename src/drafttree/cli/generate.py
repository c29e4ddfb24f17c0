"""`drafttree generate`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from drafttree.cli import stdin as standard_input
from drafttree.cli.flags import warn_of_ignored
from drafttree.cli.options import (
    LOGPROB_FLAGS,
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
from drafttree.formats.decoding import read_text
from drafttree.formats.prompts import as_asked
from drafttree.params import SamplingParams, Speculation

ONE_OR_MANY = "Give either one prompt, or a file of them with --input (and --output for the results)."


@with_groups(
    load=model_flags,
    params=sampling_flags,
    speculation=speculation_flags,
    template=template_flags,
    structure=structure_flags,
    ray=replica_flags,
)
def generate(
    context: Context,
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    structure: dict[str, Any],
    ray: Replicas | None,
    prompt: Annotated[
        str | None, Argument(help="The prompt. Text that is piped in goes before it; - waits for that alone.")
    ] = None,
    input: Annotated[
        Path | None,
        Option(help="Prompts to run as a batch: JSONL, JSON, CSV, a workbook or text. - is standard input."),
    ] = None,
    output: Annotated[
        Path | None, Option(help="A JSONL or CSV file for the results. The same command resumes it.")
    ] = None,
    trace: Annotated[Path | None, Option(help="An HTML file to write, which shows each step's tree.")] = None,
    prediction: Annotated[
        Path | None, Option(help="A text file that the answer probably resembles, to take guesses from.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    stdin: Annotated[
        bool | None, Option(help="Wait for standard input however long it takes, or leave it alone.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole result as one JSON object.")] = False,
) -> None:
    """Answer one prompt, or a file of them."""
    if (input and prompt is not None) or (output and not input):
        raise DrafttreeError(ONE_OR_MANY)
    if input and stdin:
        raise DrafttreeError("--stdin adds to one prompt; to take a batch from standard input, give `--input -`.")
    if prompt == "-" and stdin is False:
        raise DrafttreeError("The prompt - is standard input, which --no-stdin rules out; leave one of them out.")
    if input and trace:
        raise DrafttreeError("--trace shows one prompt; leave it out, or give a prompt instead of --input.")
    if ray and not input:
        raise DrafttreeError("--replicas and --ray-address share out a file of prompts; give --input too.")
    params = dataclasses.replace(params, **structure, prediction=read_text(prediction) if prediction else None)
    if input:
        from drafttree.cli.batch import Batch, run_batch

        if stdin is None or input == Path("-"):
            input = standard_input.prompt_file(input, "--input") or input
        return run_batch(Batch(params, speculation, template, raw), load, ray, input, output)

    if raw:
        warn_of_ignored(context, ["chat_template_kwargs"], "with --raw")
    if not as_json:
        warn_of_ignored(context, LOGPROB_FLAGS, "on what is printed; add --json")
    llm = load() if prompt not in (None, "", "-") else None  # Gives a slow pipe the time that this takes.
    text = _with_piped_text(prompt, stdin)
    if not text:
        raise DrafttreeError(ONE_OR_MANY if prompt is None else "The prompt is empty; give some text.")
    llm = llm or load()
    request = as_asked(text, llm.has_chat_template and not raw)
    if as_json:
        result = llm.generate(request, params, speculation, chat_template_kwargs=template, trace=trace)
        print(json.dumps(as_record(result)))
    else:
        print_stream(llm.stream(request, params, speculation, chat_template_kwargs=template, trace=trace))


def _with_piped_text(prompt: str | None, stdin: bool | None) -> str:
    """The text on standard input, a blank line, and the prompt. Either may be missing."""
    if prompt == "-":
        return standard_input.read_all()
    if stdin is False:
        return prompt or ""
    piped = standard_input.read_all() if stdin else standard_input.read_piped()
    if prompt and piped.strip():
        return piped.rstrip("\r\n") + "\n\n" + prompt
    return prompt or piped
