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
    System,
    model_flags,
    replica_flags,
    sampling_flags,
    speculation_flags,
    structure_flags,
    template_flags,
    with_groups,
)
from drafttree.cli.output import as_record, print_stream
from drafttree.cli.waiting import with_prefill_bar
from drafttree.errors import DrafttreeError
from drafttree.formats.decoding import read_text
from drafttree.formats.prompts import Entry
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
        str | None, Argument(metavar="[PROMPT]", help="Text that is piped in goes before it; - waits for that alone.")
    ] = None,
    file: Annotated[
        Path | None,
        Option("--file", "-f", metavar="FILE", help="A text file with the prompt. It goes before any PROMPT."),
    ] = None,
    system: System = None,
    input: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Prompts to run as a batch: JSONL, JSON, CSV, a workbook or text. - is standard input."
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="PATH", help="A JSONL or CSV file for the results. The same command resumes it.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="An HTML file to write, which shows each step's tree.")
    ] = None,
    prediction: Annotated[
        Path | None,
        Option(metavar="FILE", help="A text file that the answer probably resembles, to take guesses from."),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    stdin: Annotated[
        bool | None, Option(help="Wait for standard input however long it takes, or leave it alone.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole result as one JSON object.")] = False,
) -> None:
    """Answer one prompt, or a file of them."""
    if (input and (prompt is not None or file)) or (output and not input):
        raise DrafttreeError(ONE_OR_MANY)
    if system and raw:
        raise DrafttreeError("--system needs the chat template, which --raw leaves out; give one of them.")
    if file == Path("-"):
        file, stdin = None, True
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
        return run_batch(Batch(params, speculation, template, raw, system), load, ray, input, output)

    if raw:
        warn_of_ignored(context, ["chat_template_kwargs"], "with --raw")
    if not as_json:
        warn_of_ignored(context, LOGPROB_FLAGS, "on what is printed; add --json")
    from_file = read_text(file) if file else ""
    llm = load() if prompt not in (None, "", "-") else None  # Gives a slow pipe the time that this takes.
    text = _joined(from_file, _with_piped_text(prompt, stdin))
    if not text:
        raise DrafttreeError(ONE_OR_MANY if prompt is None and not file else "The prompt is empty; give some text.")
    llm = llm or load()
    if system and not llm.has_chat_template:
        raise DrafttreeError("--system needs a chat template, and this model has none; put that text in the prompt.")
    request = Entry(1, text, system=system).asked(llm.has_chat_template and not raw)
    chunks = with_prefill_bar(llm, llm.stream(request, params, speculation, chat_template_kwargs=template, trace=trace))
    if as_json:
        *_, last = chunks
        assert last.result
        print(json.dumps(as_record(last.result)))
    else:
        print_stream(chunks)


def _with_piped_text(prompt: str | None, stdin: bool | None) -> str:
    """The text on standard input, a blank line, and the prompt. Either may be missing."""
    if prompt == "-":
        return standard_input.read_all()
    if stdin is False:
        return prompt or ""
    piped = standard_input.read_all() if stdin else standard_input.read_piped()
    return _joined(piped, prompt or "")


def _joined(first: str, second: str) -> str:
    if second and first.strip():
        return first.rstrip("\r\n") + "\n\n" + second
    return second or first
