"""What the commands print."""

import dataclasses
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from drafttree.formats.terminal import STDERR, STDOUT, shown
from drafttree.params import Chunk, Result

COLUMNS = 80

_postponed: list[str] = []


def postpone(warning: str) -> None:
    """Keeps a warning for the next note. If an error comes first, they share its one line."""
    _postponed.append(warning)


def take_postponed() -> list[str]:
    taken = _postponed.copy()
    _postponed.clear()
    return taken


def note(*messages: str) -> None:
    """Prints lines on standard error, after any postponed warnings."""
    for line in (*(f"drafttree: warning: {warning}" for warning in take_postponed()), *messages):
        print(shown(line, STDERR), file=sys.stderr, flush=True)


def print_fields(fields: Mapping[str, str | None]) -> None:
    """Prints labels, each with its text beside it. A field of None is left out."""
    indent = 2 + max(map(len, fields))
    for label, text in fields.items():
        for line in text.splitlines() if text else ():
            for part in textwrap.wrap(line, COLUMNS - indent, break_long_words=False, break_on_hyphens=False):
                print(shown(f"{label:{indent}}{part}"))
                label = ""


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each item. Shows a bar on a terminal, and a line per tenth elsewhere."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # The bar can print standard output above itself, but does so on the terminal, and a pipe would get nothing.
    redirect = os.isatty(STDOUT)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=redirect
    ) as bar:
        task, done = bar.add_task(label, total=total), 0

        def advance(count: int = 1) -> None:
            nonlocal done
            done += count
            bar.advance(task, count)
            if bar.disable and total and 10 * done // total > 10 * (done - count) // total:
                note(f"{label}: {done}/{total}")

        yield advance


def print_stream(chunks: Iterable[Chunk]) -> Result:
    try:
        for chunk in chunks:
            print(shown(chunk.text), end="", flush=True)
    finally:
        print(flush=True)
    assert chunk.result
    note(summary(chunk.result))
    return chunk.result


def summary(result: Result) -> str:
    stats = result.stats
    line = (
        f"{len(result.token_ids)} tokens, {stats.tokens_per_second:.1f} tokens per second, "
        f"{stats.tokens_per_pass:.2f} tokens per pass "
        f"(prefill {stats.prefill_seconds:.1f} s, seed {result.seed}, finish: {result.finish_reason})"
    )
    if predicted := stats.accepted_prediction_tokens + stats.rejected_prediction_tokens:
        line += f"; it copied {stats.accepted_prediction_tokens} of the prediction's {predicted} tokens"
    return f"{line}. Verification was relaxed, which is lossy." if result.relaxed else line


def as_record(result: Result) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    record["stats"].update(
        tokens_per_second=result.stats.tokens_per_second, tokens_per_pass=result.stats.tokens_per_pass
    )
    return record
