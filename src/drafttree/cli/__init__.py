"""The command line. Text goes to standard output; progress, statistics and errors go to standard error.

Commands import the engine inside their bodies, so that `--help` stays quick.
"""

import io
import os
import sys
import traceback
import warnings
from itertools import pairwise
from typing import Annotated, NoReturn

import typer

import drafttree
from drafttree.cli.bench import bench
from drafttree.cli.calibrate import calibrate
from drafttree.cli.chat import chat
from drafttree.cli.flags import ENV_PREFIX, Command
from drafttree.cli.generate import generate
from drafttree.cli.models import models, pull
from drafttree.cli.output import note, take_postponed
from drafttree.cli.serve import serve
from drafttree.cli.train import train
from drafttree.errors import DrafttreeError

app = typer.Typer(
    help="Tree speculative decoding: the same tokens, in fewer passes of the model.",
    add_completion=False,
    context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]},
    epilog="`drafttree COMMAND --help` lists a command's flags.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (chat, generate, serve, models, pull, bench, calibrate, train):
    app.command(cls=Command, context_settings={"auto_envvar_prefix": ENV_PREFIX} if command is serve else {})(command)

OLLAMA_COMMANDS = {"run": "chat", "list": "models", "ls": "models", "show": "models"}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"drafttree {drafttree.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """The flags that go before any command."""


def _origin_of_value(error: Exception) -> str:
    """For a usage error: the value that was refused, from the command line or else from the environment."""
    parameter = getattr(error, "param", None)
    flags = getattr(parameter, "opts", ())
    if given := "".join(f" You gave {value!r}." for flag, value in pairwise(sys.argv) if flag in flags):
        return given
    variable = f"{ENV_PREFIX}_{getattr(parameter, 'name', '')}".upper()
    return f" {variable} is {os.environ[variable]!r}." if sys.argv[1] == "serve" and variable in os.environ else ""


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
    if arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    if ours := OLLAMA_COMMANDS.get(arguments[0]):
        _fail(f"There is no command {arguments[0]!r}; use `drafttree {ours}`.")
    if "://" in os.environ.get(f"{ENV_PREFIX}_PORT", ""):  # Kubernetes sets it so for a service named drafttree.
        del os.environ[f"{ENV_PREFIX}_PORT"]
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
        _fail(f"{error.format_message().rstrip('.')}.{_origin_of_value(error)} See --help.")
