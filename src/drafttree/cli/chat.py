"""`drafttree chat`."""

import dataclasses
import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import Annotated, Any

from typer import Context, Option, style

from drafttree.cli.chat_commands import EXITS, run_command
from drafttree.cli.conversation import Conversation
from drafttree.cli.flags import warn_of_ignored
from drafttree.cli.options import (
    LOGPROB_FLAGS,
    Load,
    NamedModel,
    System,
    model_flags,
    sampling_flags,
    speculation_flags,
    structure_flags,
    template_flags,
    with_groups,
)
from drafttree.cli.output import note, print_stream
from drafttree.cli.waiting import with_prefill_bar
from drafttree.errors import DrafttreeError
from drafttree.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from drafttree.formats.terminal import shown
from drafttree.params import Chunk, Result, SamplingParams, Speculation


@with_groups(
    load=model_flags,
    params=sampling_flags,
    speculation=speculation_flags,
    template=template_flags,
    structure=structure_flags,
)
def chat(
    context: Context,
    load: Load,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    structure: dict[str, Any],
    named_model: NamedModel = None,
    system: System = None,
    history: Annotated[bool, Option(help="Keep what you type in a file, for the Up key in later chats.")] = True,
) -> None:
    """Talk with a model.

    Type /help there for its commands. From a pipe, each line is a turn.
    """
    warn_of_ignored(context, LOGPROB_FLAGS, "on what chat prints; use `drafttree generate --json`")
    params = dataclasses.replace(params, **structure)
    load = load.with_model(context, named_model)
    llm = load()
    if not llm.has_chat_template:
        raise DrafttreeError("This model has no chat template; use a chat model, or `drafttree generate`.")
    conversation = Conversation(llm, load.flags["model"], params, speculation, template or {}, system)
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        from drafttree.cli.keyboard import keyboard

        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.\n")
    read = keyboard(history) if interactive else lambda: input().strip()
    while True:
        try:
            line = read()
        except EOFError:
            return
        if line.rstrip() in EXITS:
            return
        if not line.strip():
            continue
        try:
            if not (line.startswith("/") and run_command(conversation, line, catches_typos=interactive)):
                _answer(conversation, line.strip("\r\n").rstrip(), interactive)
        except KeyboardInterrupt:
            note("Stopped. That turn is forgotten.")
        except DrafttreeError as error:
            note(f"drafttree: {error}")
        if interactive:
            print()


def _answer(conversation: Conversation, text: str, interactive: bool) -> None:
    llm = conversation.llm
    if dropped := conversation.make_room(text):
        oldest = "turn is" if dropped == 1 else f"{dropped} turns are"
        note(f"The context of {llm.max_context:,} tokens is full, so the oldest {oldest} dropped.")
    with closing(_stopped_between_steps(with_prefill_bar(llm, conversation.ask(text)))) as chunks:
        result = _print_styled(chunks) if interactive else print_stream(chunks)
    if result.finish_reason == "length" and result.stats.prompt_tokens + len(result.token_ids) >= llm.max_context:
        note(f"The answer was cut short at the end of the context of {llm.max_context:,} tokens.")


def _stopped_between_steps(chunks: Iterator[Chunk]) -> Generator[Chunk, None, None]:
    """Once the answer has begun, Ctrl-C waits for the step to end. One that is cut would cost the cached history."""
    first = next(chunks)
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, earlier)  # A second Ctrl-C does not wait.

    earlier = signal.signal(signal.SIGINT, interrupt)
    try:
        for chunk in chain([first], chunks):
            yield chunk
            if is_interrupted and not chunk.result:
                raise KeyboardInterrupt
    finally:
        signal.signal(signal.SIGINT, earlier)


def _styled(event: Event) -> str:
    match event:
        case Reasoning(text):
            return style(shown(text), dim=True)
        case Text(text) | CallArguments(_, text):
            return shown(text)
        case CallStart(name=name):
            return style(shown(name), bold=True) + "("
        case CallEnd():
            return ")"


def _print_styled(chunks: Iterator[Chunk]) -> Result:
    """Prints reasoning dimmed, each part of the answer as a paragraph, and then the speed."""
    last: Event | None = None
    try:
        for chunk in chunks:
            for event in chunk.events:
                starts_part = isinstance(event, Reasoning | Text | CallStart) and type(event) is not type(last)
                print("\n\n" if last and starts_part else "", _styled(event), sep="", end="", flush=True)
                last = event
    finally:
        print()
    result = chunk.result
    assert result
    stats = result.stats
    speed = f"{stats.tokens_per_second:.1f} tokens per second, {stats.tokens_per_pass:.2f} per pass"
    remarks = [f"{len(result.token_ids)} tokens", f"prefill {stats.prefill_seconds:.1f} s"]
    if result.finish_reason == "length":
        remarks.append("cut short")
    if result.relaxed:
        remarks.append("lossy")
    print(style(f"{speed} ({', '.join(remarks)})", dim=True))
    return result
