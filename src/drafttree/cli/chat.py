"""`drafttree chat`."""

import contextlib
import dataclasses
import sys
from typing import Annotated, Any

from typer import Context, Option

from drafttree.cli.flags import warn_of_ignored
from drafttree.cli.options import (
    LOGPROB_FLAGS,
    Load,
    model_flags,
    sampling_flags,
    speculation_flags,
    structure_flags,
    template_flags,
    with_groups,
)
from drafttree.cli.output import note, print_stream
from drafttree.errors import DrafttreeError
from drafttree.params import SamplingParams, Speculation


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
    system: Annotated[str | None, Option(help="The system message.")] = None,
) -> None:
    """Talk with a model."""
    warn_of_ignored(context, LOGPROB_FLAGS, "on what chat prints; use `drafttree generate --json`")
    params = dataclasses.replace(params, **structure)
    llm = load()
    if not llm.has_chat_template:
        raise DrafttreeError("This model has no chat template; use a chat model, or `drafttree generate`.")
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Gives input() editing and history.)
        note("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/clear":
            messages = opening
            llm.reset()
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                result = print_stream(llm.stream(asked, params, speculation, chat_template_kwargs=template))
                messages = [*asked, result.message]
            except KeyboardInterrupt:
                note("Stopped. That turn is forgotten.")
            except DrafttreeError as error:
                note(f"drafttree: {error} /clear starts again.")
