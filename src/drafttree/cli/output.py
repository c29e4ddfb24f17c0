"""What the commands print."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from drafttree.params import Chunk, Result


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each item. Shows a bar on a terminal, and a line per tenth elsewhere."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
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
            print(chunk.text, end="", flush=True)
    finally:
        print(flush=True)
    assert chunk.result
    note(summary(chunk.result))
    return chunk.result


def summary(result: Result) -> str:
    stats = result.stats
    return (
        f"{len(result.token_ids)} tokens, {stats.tokens_per_second:.1f} tokens per second, "
        f"{stats.tokens_per_pass:.2f} tokens per pass "
        f"(prefill {stats.prefill_seconds:.1f} s, seed {result.seed}, finish: {result.finish_reason})"
        + ". Verification was relaxed, which is lossy."
        * result.relaxed
    )


def as_record(result: Result) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    record["stats"].update(
        tokens_per_second=result.stats.tokens_per_second, tokens_per_pass=result.stats.tokens_per_pass
    )
    return record
