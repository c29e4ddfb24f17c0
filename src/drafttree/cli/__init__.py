"""The command line. Text goes to standard output; progress, statistics and errors go to standard error.

Commands import the engine inside their bodies, so that `--help` stays quick.
"""

import io
import os
import sys
import traceback
import warnings
from itertools import pairwise
from typing import NoReturn

import typer

from drafttree.cli.bench import bench
from drafttree.cli.calibrate import calibrate
from drafttree.cli.chat import chat
from drafttree.cli.flags import Command
from drafttree.cli.generate import generate
from drafttree.cli.output import note, take_postponed
from drafttree.cli.serve import serve
from drafttree.cli.train import train
from drafttree.errors import DrafttreeError

app = typer.Typer(
    help="Tree speculative decoding: the same tokens, in fewer passes of the model.",
    add_completion=False,
    context_settings={"max_content_width": 120},
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, bench, calibrate, train):
    app.command(cls=Command)(command)


def _fail(message: str) -> NoReturn:
    note(" ".join(["drafttree:", *message.split(), *take_postponed()]))
    sys.exit(2)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: note(f"drafttree: warning: {message}")
    sys.excepthook = lambda *error: note("".join(traceback.format_exception(*error)).rstrip())
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):  # A byte or character that does not fit the locale is no crash.
            stream.reconfigure(errors=errors)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    arguments = sys.argv[1:] or ["--help"]
    if arguments == ["--help"]:  # A list of six commands needs no panels, and importing them doubles the wait.
        app.rich_markup_mode = None
    try:
        status = app(arguments, prog_name="drafttree", standalone_mode=False)
        note()
        sys.exit(status)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (DrafttreeError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if not hasattr(error, "format_message"):  # Marks usage errors, whose class differs between typer's versions.
            raise
        flags = getattr(getattr(error, "param", None), "opts", ())
        given = "".join(f" You gave {value!r}." for flag, value in pairwise(sys.argv) if flag in flags)
        _fail(f"{error.format_message().rstrip('.')}.{given} See --help.")
