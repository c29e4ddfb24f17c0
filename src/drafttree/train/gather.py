"""Has the target answer its lessons in a rolling batch, and stores the hidden states that it computes on the way."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Matrix
from drafttree.cache.prefixes import common_length
from drafttree.engine.request import Request
from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.errors import DrafttreeError
from drafttree.formats.features import FeatureStore, Halves
from drafttree.llm import LLM, runtime_of
from drafttree.models.base import State
from drafttree.models.decoder import Decoder
from drafttree.params import SamplingParams, Speculation


class Example(NamedTuple):
    """A text for the target to continue."""

    prompt: list[int]
    params: SamplingParams
    held_out: bool = False
    followup: Callable[[str], "Example"] | None = None  # If set, the target is writing the prompt of that example.
    number: int = 0  # Its place among the run's examples. A followup takes it over.


class Recording:
    """Reads one request. What the cache spares it is taken from the recording `before`, if that has it."""

    whole = True

    def __init__(self, target: Decoder, example: Example, request: Request, before: "Recording | None") -> None:
        self.example, self.request, self._target, self._before = example, request, target, before
        self._states: dict[int, Halves] = {}  # By position.
        self._source: Halves | None = None

    def _halves(self, x: Matrix) -> Halves:
        limit = np.finfo(np.float16).max
        return self._target.ops.to_numpy(x).clip(-limit, limit).astype(np.float16)

    def read(self, state: State, text: Sequence[int], hidden: Matrix, rows: Sequence[int]) -> None:
        target = self._target
        if rows:
            features = self._halves(target.features(target.ops.take(hidden, rows)))
            self._states.update(enumerate(features, state.length - len(rows)))
        if self._source is None and (source := target.source_features(state)) is not None:
            self._source = self._halves(source)

    def save(self, store: FeatureStore) -> None:
        tokens, states = self.request.tokens, self._states
        if before := self._before:
            shared = common_length(before.request.tokens, tokens)
            states = {position: row for position, row in before._states.items() if position < shared} | states
        start = end = min(max(states, default=0) + 1, len(tokens) - 1)
        while start - 1 in states:
            start -= 1
        if end - start > 1:
            rows = np.stack([states[position] for position in range(start, end)])
            prompt_rows = min(max(0, self.request.sampler.prompt_length - 1 - start), len(rows))
            source = rows[:0] if self._source is None else self._source
            store.add(source, rows, tokens[start + 1 : end + 1], prompt_rows, self.example.held_out)
            store.examples.add(self.example.number)
            store.prompts += [self.example.prompt] * self.example.held_out


def gather(
    llm: LLM, target: Decoder, examples: Iterator[Example], store: FeatureStore, most_rows: int, reuses: bool
) -> Generator[None, None, None]:
    """Yields after each pass, until the lessons or the room run out. Closing it stores the unfinished texts too.

    Unless it `reuses` cached prefixes, every text is stored from its first token.
    """
    running: list[Recording] = []

    def begin(example: Example, before: Recording | None = None) -> None:
        # A full batch is bound by arithmetic, so drafting could not pay.
        request = runtime_of(llm).intake.request(example.prompt, example.params, Speculation("plain"), None)
        running.append(Recording(target, example, request, before))
        request.reader, request.reuses = running[-1], reuses
        runtime_of(llm).engine.submit([request])

    def has_room(tokens: int) -> bool:
        return store.rows + sum(recording.request.max_length for recording in running) + tokens <= most_rows

    followups: deque[tuple[Example, Recording]] = deque()  # They go first, also when room is short.
    waiting = next(examples, None)
    try:
        while True:
            while followups and has_room(_length(followups[0][0])):
                begin(*followups.popleft())
            while waiting and not followups and len(running) < MAX_RUNNING and has_room(_length(waiting)):
                begin(waiting)
                waiting = next(examples, None)
            if not running:
                return
            runtime_of(llm).engine.advance()
            for recording in [recording for recording in running if recording.request.closed]:
                running.remove(recording)
                last, followup = recording.request.outbox[-1], recording.example.followup
                if isinstance(last, DrafttreeError):
                    raise last
                if not followup:
                    recording.save(store)
                elif last.result:
                    followups.append((followup(last.result.text)._replace(number=recording.example.number), recording))
            yield
    except GeneratorExit:
        for recording in running:
            recording.save(store)
    finally:
        for recording in running:
            recording.request.closed = True


def _length(example: Example) -> int:
    return len(example.prompt) + 1 + (example.params.max_tokens or 0)
