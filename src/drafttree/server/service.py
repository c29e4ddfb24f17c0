"""What passes between the front and the replicas. It knows no API, and all of it can be pickled for Ray."""

import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from drafttree.engine.loop import Occupancy
from drafttree.events import Event
from drafttree.params import Prompt, Result, SamplingParams
from drafttree.runtime import Runtime
from drafttree.server.failure import Failure
from drafttree.server.gaps import Editor
from drafttree.server.settings import CHOICES_AT_ONCE, MAX_STOP_CHARACTERS, MAX_STOPS, Defaults
from drafttree.server.token_origins import TokenOrigin

T = TypeVar("T")
Task = Callable[[Runtime, Defaults, threading.Event], T]  # The event is set when the client leaves.


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A request to generate `n` choices for each prompt. Choice `i` belongs to prompt `i // n`."""

    prompts: Sequence[Prompt]
    fields: Mapping[str, Any]  # Those of `SamplingParams` that the client has set.
    template: Mapping[str, Any] = field(default_factory=dict)  # Options of the chat template.
    suffix: str | None = None  # The text after the gap that the answer fills.
    editor: Editor | None = None
    n: int = 1
    default_max_tokens: int | None = None  # For when neither the client nor the operator has set a limit.
    uses_prefix_cache: bool = True
    speculates: bool = True
    returns_prompts: bool = False
    returns_token_origins: bool = False
    is_large: bool = False

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def slots(self) -> int:
        """The choices that are in the engine at once."""
        return min(self.choices, CHOICES_AT_ONCE)

    @property
    def has_schema(self) -> bool:
        return bool(self.fields.get("response_format") or self.fields.get("tools"))

    @property
    def has_logprobs(self) -> bool:
        return self.fields.get("logprobs") is not None

    def params(self, defaults: SamplingParams) -> SamplingParams:
        fields = {"max_tokens": defaults.max_tokens or self.default_max_tokens, **self.fields}
        params = dataclasses.replace(defaults, **fields)
        stops = params.stop or ()
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limits = f"at most {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"
            raise Failure(400, f"stop is {stops!r:.80}; give {limits}.", "stop")
        return params


class Accepted(NamedTuple):
    """The prompts are prepared, and their choices are in the engine's queue."""

    prompt_tokens: Sequence[int]  # For each prompt.
    prompts: Sequence[str]  # Their texts, if the spec returns them.
    warnings: Sequence[str]
    is_cut: bool = False  # Whether an editor's prompt was cut to fit the context.


class ScoredToken(NamedTuple):
    data: bytes
    is_special: bool
    logprob: float | None  # None for a prompt's first token.
    alternatives: Sequence[tuple[bytes, float]]


class Delta(NamedTuple):
    """What one step added to one choice. The choice's last delta has its result."""

    choice: int
    events: Sequence[Event]
    text: str  # As the model wrote it, with any markers.
    scored: Sequence[ScoredToken] | None = None  # Without end tokens, which are not part of the text.
    scored_prompt: Sequence[ScoredToken] = ()  # In the choice's first delta.
    result: Result | None = None  # Without logprobs, which the deltas have.
    reasoning_tokens: int = 0  # In the whole choice. It comes with the result.
    token_origins: Sequence[TokenOrigin] | None = None


Update = Accepted | list[Delta] | Failure


class Service(Protocol):
    """What the front needs: one replica, or several."""

    @property
    def replicas(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    def generate(self, spec: Spec) -> AsyncGenerator[Update, None]:
        """Yields `Accepted`, and then lists of deltas. A failure is the last update. Closing it cancels the request.

        While nothing happens, an empty list comes every `QUIET_SECONDS`.
        """

    async def run(self, task: Task[T], is_large: bool) -> T | Failure:
        """Runs a small task that takes no step, such as tokenizing, on a thread that prepares requests."""

    async def occupancy(self) -> list[Occupancy]: ...
