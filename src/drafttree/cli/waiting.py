"""Bars for the two waits before the first token: loading, and a long prefill. Only a terminal gets them."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from drafttree.formats.terminal import STDERR, shown
from drafttree.params import Chunk

if TYPE_CHECKING:
    from rich.progress import Progress

    from drafttree.llm import LLM

PATIENCE_SECONDS = 1.0  # A shorter wait gets no bar.
REFRESH_SECONDS = 0.1


class _Bar:
    """It appears once the wait has grown long, and leaves no trace."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._label = ""
        self._next_refresh = 0.0

    def update(self, label: str, done: int, total: int) -> None:
        """A new label begins a new wait."""
        now = monotonic()
        if label != self._label or done >= total:
            self.close()
            self._label = label
            self._next_refresh = now + PATIENCE_SECONDS
        if now >= self._next_refresh and done < total:
            self._next_refresh = now + REFRESH_SECONDS
            progress = self._progress or self._open(done, total)
            progress.update(progress.task_ids[0], completed=done, refresh=True)

    def _open(self, done: int, total: int) -> "Progress":
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        self._progress = Progress(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._progress.add_task(escape(shown(self._label, STDERR)), total=total, completed=done)
        self._progress.start()
        return self._progress

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
        self._progress = None


@contextmanager
def loading_bar() -> Iterator[None]:
    """Shows how much is read of each model that loads inside it."""
    from drafttree.models.loader import WATCHER

    with closing(_Bar()) as bar:

        def show(name: str, done: int, total: int) -> None:
            bar.update(f"Loading {os.path.basename(name)}", done, total)

        token = WATCHER.set(show if os.isatty(STDERR) else None)
        try:
            yield
        finally:
            WATCHER.reset(token)


@contextmanager
def _prefill_bar(llm: "LLM") -> Iterator[None]:
    """Shows how much is read of the prompt. The caller's thread takes the steps, so another one looks on."""
    from drafttree.llm import runtime_of

    scheduler = runtime_of(llm).engine.scheduler
    has_ended = threading.Event()

    def watch() -> None:
        with closing(_Bar()) as bar:
            while not has_ended.wait(REFRESH_SECONDS):
                for request in scheduler.running[:1]:
                    if state := request.state:
                        cached = request.stats.cached_tokens
                        total = request.sampler.prompt_length - cached
                        bar.update(f"Reading {total:,} tokens", state.length - cached, total)

    watcher = threading.Thread(target=watch if os.isatty(STDERR) else None, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def with_prefill_bar(llm: "LLM", chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """The same stream, with a bar until its first chunk."""
    with _prefill_bar(llm):
        first = next(chunks)
    yield first
    yield from chunks
