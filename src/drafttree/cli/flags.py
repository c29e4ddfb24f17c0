"""Reading a command line: its help, its sizes, and flags that are repeated, foreign or without effect."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from typer import BadParameter, Context
from typer.core import TyperCommand

from drafttree.cli.output import postpone
from drafttree.errors import DrafttreeError

ENV_PREFIX = "DRAFTTREE"
FLAG_COLUMNS = 24  # In the help, a longer flag has a line to itself.

SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<scale>[kmgt])(?P<unit>i|ib|b)?", re.IGNORECASE)

# llama.cpp's flags, with ours. Most would be misread: -md as `-m d`, and -hf as -h.
LLAMA_CPP_FLAGS = {
    "-hf": "-m owner/repo:TAG",
    "-md": "--draft",
    "-hfd": "--draft",
    "-ngl": "--device cuda",
    "-np": "--cache-bytes, which up to 32 requests share",
    "-sys": "--system",
    "-ctk": "--kv-cache int8",
    "-ctv": "--kv-cache int8",
    "-p": '`drafttree generate "PROMPT"`',
}


class Command(TyperCommand):
    """A command with its help in sections. It warns when a flag for one value is given several."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for message in _repeats(_given_values(self.params, args)):
            postpone(message)
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            is_option = parameter.param_type_name == "option"
            title = getattr(parameter, "rich_help_panel", None) or ("Options" if is_option else "Arguments")
            sections[title].append(_help_row(parameter) if is_option else _argument_row(parameter))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=FLAG_COLUMNS)


def _argument_row(argument: Any) -> tuple[str, str]:
    return argument.metavar.strip("[]"), argument.help


def _help_row(option: Any) -> tuple[str, str]:
    """Such as ("-m, --model NAME", "What it is. Default: that.")."""
    flags = ", ".join(sorted(option.opts, key=len))
    default = option.default
    if option.secondary_opts:
        flags = flags.replace("--", "--[no-]")
        default = {True: "on", False: "off"}.get(default)
    elif not option.is_flag:
        flags += f" {option.metavar or 'VALUE'}"
    if option.required:
        return flags, f"{option.help} Required."
    return flags, f"{option.help} Default: {default}." if default else option.help


def _given_values(parameters: Sequence[Any], arguments: Iterable[str]) -> dict[Any, list[str]]:
    """The values of each option on a command line. A switch's value is its own spelling."""
    options = {flag: option for option in parameters for flag in (*option.opts, *option.secondary_opts)}
    values = defaultdict(list)
    words = iter(arguments)
    for word in words:
        if word == "--":
            break
        if word in LLAMA_CPP_FLAGS:
            raise DrafttreeError(f"{word} is a flag of llama.cpp; use {LLAMA_CPP_FLAGS[word]}.")
        flag, is_joined, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if flag.startswith("-") and (option := options.get(flag)):
            if option.is_flag:
                value = flag
            elif not is_joined:
                value = next(words, "")
            values[option].append(value)
    return values


def _repeats(values: dict[Any, list[str]]) -> Iterator[str]:
    for option, given in values.items():
        if len(set(given)) > 1 and not option.multiple:
            is_secret = option.name.endswith("_key")
            outcome = "the last is used" if is_secret else f"{given[-1]!r} is used, not {_others(given)}"
            yield f"{option.opts[0]} is given {len(given)} times and takes one value; {outcome}."


def _others(given: Sequence[str]) -> str:
    return " or ".join(repr(value) for value in dict.fromkeys(given) if value != given[-1])


def parse_size(text: str | int) -> int:
    """A whole number, or one with a suffix as in coreutils: 2G and 2GiB count in 1,024s, and 2GB in 1,000s."""
    try:
        if match := SIZE.fullmatch(str(text).strip()):
            base = 1000 if (match["unit"] or "").lower() == "b" else 1024
            size = int(Fraction(match["number"]) * base ** ("kmgt".index(match["scale"].lower()) + 1))
        else:
            size = int(text)
    except ValueError:
        size = 0
    if size < 1:
        raise BadParameter("give a positive size, such as 4096, 32K or 2G")
    return size


def names_in(*groups: Callable[..., Any]) -> list[str]:
    """The parameters of groups of flags."""
    return [name for group in groups for name in inspect.signature(group).parameters]


def is_given(context: Context, name: str) -> bool:
    """Whether the command line has the flag of this parameter."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def warn_of_ignored(context: Context, names: Iterable[str], reason: str) -> None:
    """Names those of these parameters' flags that were given. `reason` completes "has no effect ..."."""
    wanted = set(names)
    flags = [p.opts[0] for p in context.command.params if p.name and p.name in wanted and is_given(context, p.name)]
    if flags:
        warnings.warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}.", stacklevel=2)
