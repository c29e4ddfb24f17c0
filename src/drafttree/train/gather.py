"""Has the target answer its examples in a rolling batch, and stores the hidden states that it computes on the way."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from drafttree.backends.ops import Matrix
from drafttree.cache.prefixes import common_length
from drafttree.drafters.hidden import HiddenStates
from drafttree.engine.loop import RequestGroup
from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.errors import DrafttreeError
from drafttree.formats.features import FeatureStore, Halves
from drafttree.llm import LLM, runtime_of
from drafttree.models.decoder import Decoder
from drafttree.params import SamplingParams, Speculation
from drafttree.runtime import Runtime


class Example(NamedTuple):
    """A text for the target to continue."""

    prompt: list[int]
    params: SamplingParams
    held_out: bool = False
    followup: Callable[[str], "Example"] | None = None  # If set, the target is writing the prompt of that example.
    number: int = 0  # Its place among the run's examples. A followup takes it over.


class Recording:
    """Keeps one request's hidden states. Those that the prefix cache spares it come from the recording `before`."""

    def __init__(
        self, runtime: Runtime, target: Decoder, example: Example, before: "Recording | None", reuses: bool
    ) -> None:
        self.example = example
        self._target = target
        self._before = before
        # A full batch is bound by arithmetic, so drafting could not pay.
        prepared = runtime.intake.prepare(example.prompt, example.params, Speculation("plain"), None)
        self.request = runtime.intake.begin(prepared, uses_prefix_cache=reuses, sink=self)
        self._states: dict[int, Halves] = {}  # By position.
        self._source: Halves | None = None

    def _halves(self, x: Matrix) -> Halves:
        limit = np.finfo(np.float16).max
        return self._target.ops.to_numpy(x).clip(-limit, limit).astype(np.float16)

    def on_hidden(self, text: Sequence[int], hidden: HiddenStates) -> None:
        target = self._target
        if hidden.rows:
            features = self._halves(target.features(target.ops.take(hidden.last, hidden.rows)))
            self._states.update(enumerate(features, hidden.state.length - len(hidden.rows)))
        if self._source is None and (source := target.source_features(hidden.state)) is not None:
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
    """Yields after each token, until the examples or the room run out. Closing it stores the unfinished texts too.

    Unless it `reuses` cached prefixes, every text is stored from its first token.
    """
    runtime = runtime_of(llm)
    group = RequestGroup(runtime.loop)
    running: dict[int, Recording] = {}  # By their numbers in the group.

    def begin(example: Example, before: Recording | None = None) -> None:
        recording = running[group.submitted] = Recording(runtime, target, example, before, reuses)
        group.submit([recording.request])

    def has_room(tokens: int) -> bool:
        return store.rows + sum(recording.request.max_length for recording in running.values()) + tokens <= most_rows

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
            group.wait()
            for number, item in group.poll():
                if isinstance(item, DrafttreeError):
                    raise item
                if item.result:
                    recording = running.pop(number)
                    if followup := recording.example.followup:
                        followups.append(
                            (followup(item.result.text)._replace(number=recording.example.number), recording)
                        )
                    else:
                        recording.save(store)
            yield
    except GeneratorExit:
        for recording in running.values():
            recording.save(store)
    finally:
        group.close()


def _length(example: Example) -> int:
    return len(example.prompt) + 1 + (example.params.max_tokens or 0)
