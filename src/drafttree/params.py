"""The public records: what a request asks for, and what it gets back."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from drafttree.errors import DrafttreeError
from drafttree.events import Event
from drafttree.structure import Structure, read_structure

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_BUDGET = 1024
MAX_DEPTH = 256


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise DrafttreeError(f"{name} is {value!r}; give a whole number {limits}.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= number <= high:
        raise DrafttreeError(f"{name} is {value!r}; give a number from {low:g} to {high:g}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise DrafttreeError(f"{name} is {value!r}; choose one of: {', '.join(map(str, choices))}.")


def _check_fields(record: Any, check: Callable[..., float], limits: Mapping[str, tuple[float, float]]) -> None:
    """Checks fields against their limits, and stores them as plain numbers. One whose default is None may be None."""
    for name, (low, high) in limits.items():
        value = getattr(record, name)
        if value is not None or getattr(type(record), name) is not None:
            object.__setattr__(record, name, check(name, value, low, high))


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop. Fields left at None come from the checkpoint's generation config.

    A `seed` of None or -1 is a random one. A `prediction` is text that the answer probably resembles, such as the file
    that it rewrites. It is a source of guesses, and changes no token.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prediction: str | None = None

    def __post_init__(self) -> None:
        numbers = {
            "temperature": (0.0, 1e6),
            "top_p": (0.0, 1.0),
            "min_p": (0.0, 1.0),
            "repetition_penalty": (0.01, 100.0),
            "presence_penalty": (-100.0, 100.0),
            "frequency_penalty": (-100.0, 100.0),
        }
        _check_fields(self, check_number, numbers)
        integers = {
            "top_k": (0, 2**31 - 1),
            "seed": (-(2**63), 2**64 - 1),
            "max_tokens": (1, math.inf),
            "min_tokens": (0, self.max_tokens or math.inf),
            "logprobs": (0, 2**31 - 1),
            "prompt_logprobs": (0, 2**31 - 1),
        }
        _check_fields(self, check_integer, integers)
        check_choice("ignore_eos", self.ignore_eos, (True, False))
        check_choice("skip_special_tokens", self.skip_special_tokens, (True, False))
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, Sequence):
                raise DrafttreeError(f"stop_token_ids is {self.stop_token_ids!r:.80}; give a list of token ids.")
            ids = tuple(check_integer("A token id in stop_token_ids", token, 0) for token in self.stop_token_ids)
            object.__setattr__(self, "stop_token_ids", ids)
        if self.stop is not None:
            stops = (self.stop,) if isinstance(self.stop, str) else self.stop
            if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
                raise DrafttreeError(f"stop is {self.stop!r}; give a list of strings, none of them empty.")
            object.__setattr__(self, "stop", tuple(stops))
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise DrafttreeError(f"logit_bias is {self.logit_bias!r}; give a dict from token id to bias.")
            biases = {
                check_integer("A token id in logit_bias", token, 0): (
                    bias if bias == -math.inf else check_number(f"logit_bias[{token}]", bias, -1e30, 1e30)
                )
                for token, bias in self.logit_bias.items()
            }
            object.__setattr__(self, "logit_bias", biases)
        if not isinstance(self.prediction, str | None):
            raise DrafttreeError(f"prediction is {self.prediction!r:.80}; give text.")
        check_choice("parallel_tool_calls", self.parallel_tool_calls, (True, False, None))
        if self._structure().constrains and (self.ignore_eos or self.min_tokens):
            raise DrafttreeError(
                "With response_format or tools, the grammar decides where the answer ends; "
                "leave out ignore_eos and min_tokens."
            )

    def _structure(self) -> Structure:
        return read_structure(self.response_format, self.tools, self.tool_choice, self.parallel_tool_calls)


@dataclass(frozen=True)
class Speculation:
    """How to draft. A setting left at None is the method's own choice; one that the method lacks is refused.

    Attributes:
        budget: Draft nodes per pass.
        depth: The longest guess.
        width: The beam of rsd-s; the chains of spectr; the nodes expanded per pass in tree, staged and rasd.
        branching: For rsd-c, the children per node at each depth.
        threshold: For dyspec, draws every slot worth this much, with one draft pass per layer.
        verifier: "match", or for sampled trees "rrs", "traversal" or "kseq". "relaxed" is lossy.
        beta: For "relaxed", a guess must be among this many of the target's top tokens...
        tau: ...and its logit at most this far below the best.
        draft_temperature: For sampled trees, the temperature of the draws. By default, the request's.
        min_match: For retrieval, the fewest tokens that must match.
        prune: For rasd, a retrieved guess must start with one of this many of the drafter's top tokens.
        retrieved: For rasd, the nodes of the budget that are set aside for retrieval.
        trim: VocabTrim: the size of the drafter's vocabulary, True for the default size, or False for all of it.
        draft_model: False makes auto work without the draft model.
        share: Lets retrieval and recycling use the text of earlier requests that shared theirs.
    """

    method: str = "auto"
    budget: int | None = None
    depth: int | None = None
    _: KW_ONLY
    width: int | None = None
    branching: Sequence[int] | None = None
    threshold: float | None = None
    verifier: str | None = None
    draft_temperature: float | None = None
    min_match: int | None = None
    prune: int | None = None
    retrieved: int | None = None
    trim: bool | int | None = None
    draft_model: bool | None = None
    share: bool | None = None
    beta: int | None = None
    tau: float | None = None

    def __post_init__(self) -> None:
        numbers = {
            "threshold": (1e-6, 1.0),
            "draft_temperature": (0.01, 100.0),
            "tau": (0.0, math.inf),
        }
        _check_fields(self, check_number, numbers)
        integers = {
            "budget": (0, MAX_BUDGET),
            "depth": (0, MAX_DEPTH),
            "width": (1, MAX_BUDGET),
            "min_match": (1, 32),
            "prune": (1, MAX_BUDGET),
            "retrieved": (0, MAX_BUDGET),
            "beta": (1, MAX_BUDGET),
        }
        _check_fields(self, check_integer, integers)
        if not isinstance(self.trim, bool):
            _check_fields(self, check_integer, {"trim": (1, math.inf)})
        for name in ("draft_model", "share"):
            check_choice(name, getattr(self, name), (True, False, None))
        if self.branching is not None:
            if not isinstance(self.branching, Sequence) or not 0 < len(self.branching) <= MAX_DEPTH:
                raise DrafttreeError(f"branching is {self.branching!r:.80}; give one factor per depth, such as [3, 2].")
            factors = tuple(check_integer("A branching factor", factor, 1, MAX_BUDGET) for factor in self.branching)
            object.__setattr__(self, "branching", factors)


def parse_setting(name: str, text: str) -> Any:
    """A field of Speculation, as a flag spells it. What cannot be parsed stays text, for Speculation to refuse."""
    if name == "branching":
        return [parse_setting("", factor) for factor in re.split("[x,]", text)]
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


@dataclass(kw_only=True)
class Stats:
    """Where a request's time went. The first token belongs to prefill, and so does the drafter's own prefill."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    decode_tokens: int = 0
    decode_passes: int = 0
    draft_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    accepted_prediction_tokens: int = 0  # The tokens of the prediction that the answer copied...
    rejected_prediction_tokens: int = 0  # ...and its others. Both are 0 if the method does not use it.

    @property
    def tokens_per_pass(self) -> float:
        return self.decode_tokens / self.decode_passes if self.decode_passes else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object that fits the tool's parameters.

    def _as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished request. `token_ids` includes an end token; `text` leaves it and any stop string out.

    `reasoning`, `content` and `tool_calls` are the parts of `text`.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    seed: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    stats: Stats
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None  # From the prompt's second token on.
    prompt_top_logprobs: list[dict[int, float]] | None = None
    relaxed: bool = False  # Verification was lossy, so this may not be the target's own text.
    stop_string: str | None = None  # The one that ended the answer.

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, in OpenAI's form, to add to the chat."""
        calls = [call._as_openai() for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in optional.items() if part}


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What one step added to a stream. The last chunk carries the result."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    reasoning: str = ""
    content: str = ""
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    result: Result | None = None
    events: list[Event] = field(default_factory=list)  # Its reasoning, content and pieces of calls, in order.
