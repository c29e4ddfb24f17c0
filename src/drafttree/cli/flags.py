"""Tells the user of flags that have no effect."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from typer import Context
from typer.core import TyperCommand

from drafttree.cli.output import postpone


class Command(TyperCommand):
    """A command that warns when a flag for one value is given several."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for message in _repeats(self.params, args):
            postpone(message)
        return super().parse_args(ctx, args)


def _repeats(parameters: Sequence[Any], arguments: Iterable[str]) -> Iterator[str]:
    options = {flag: option for option in parameters for flag in (*option.opts, *option.secondary_opts)}
    values = defaultdict(list)
    words = iter(arguments)
    for word in words:
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and (option := options.get(flag)):
            if option.is_flag:
                value = flag
            elif not equals:
                value = next(words, "")
            values[option].append(value)
    for option, given in values.items():
        if len(set(given)) > 1 and not option.multiple:
            is_secret = option.name.endswith("_key")
            outcome = "the last is used" if is_secret else f"{given[-1]!r} is used, not {_others(given)}"
            yield f"{option.opts[0]} is given {len(given)} times and takes one value; {outcome}."


def _others(given: Sequence[str]) -> str:
    return " or ".join(repr(value) for value in dict.fromkeys(given) if value != given[-1])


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
