"""The bodies of requests. The values of sampling fields are checked by `SamplingParams`."""

import codecs
import dataclasses
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic_core import from_json

from drafttree.params import Prompt, SamplingParams
from drafttree.server.failure import Failure
from drafttree.server.fields import check_unused, respell
from drafttree.server.settings import (
    CHOICES_AT_ONCE,
    LARGE_BODY_BYTES,
    MAX_ALTERNATIVES,
    MAX_CHOICES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)

AS_NAMED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format", "skip_special_tokens"),
)
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.

Limit = Annotated[int, Field(ge=-2)]  # llama.cpp's -1 and -2 mean no limit.
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _predicted_text(prediction: Any) -> str | None:
    match prediction:
        case None | str():
            return prediction
        case {"type": "content", "content": str() as text}:
            return text
        case {"type": "content", "content": list() as parts} if all(map(_is_text_part, parts)):
            return "".join(part["text"] for part in parts)
    form = '{"type": "content", "content": ...}, with text or a list of text parts'
    raise Failure(400, f"prediction is {prediction!r:.80}; give {form}.", "prediction")


class Body(BaseModel):
    """A null stands for a field that was left out."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=CHOICES_AT_ONCE)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logit_bias: dict[str, float] | None = None
    cache_prompt: bool | None = None
    prediction: Any = None

    _bytes: int = PrivateAttr(0)

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def template_options(self) -> dict[str, Any]:
        return {}

    def _route_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def choices(self) -> int:
        return (self.n or 1) * len(self.prompts())

    @property
    def slots(self) -> int:
        """The choices that are in the engine at once."""
        return min(self.choices, CHOICES_AT_ONCE)

    @property
    def is_large(self) -> bool:
        return self._bytes > LARGE_BODY_BYTES

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def has_schema(self) -> bool:
        return bool(getattr(self, "response_format", None) or getattr(self, "tools", None))

    def check(self) -> None:
        extra = self.model_extra or {}
        for name, value in extra.items():
            if name not in AS_NAMED:
                check_unused(name, value, extra)
        if self.choices > MAX_CHOICES:
            raise Failure(400, f"The request asks for {self.choices} answers; ask for at most {MAX_CHOICES}.", "n")

    def params(self, defaults: SamplingParams) -> SamplingParams:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in AS_NAMED}
        if self.logit_bias:
            biases = self.logit_bias.items()
            given["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: b for key, b in biases}
        given["prediction"] = _predicted_text(self.prediction)
        given |= self._route_fields(defaults)
        params = dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})
        stops = params.stop or ()
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limits = f"at most {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"
            raise Failure(400, f"stop is {stops!r:.80}; give {limits}.", "stop")
        return params


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool | Alternatives | None = None  # A number is that of the alternatives, as for completions.
    top_logprobs: Alternatives | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] | None = None  # The template writes them.
    modalities: list[Literal["text"]] | None = None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def template_options(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        named = {name: getattr(self, name) for name in ("verbosity", "enable_thinking", "add_generation_prompt")}
        options |= {name: value for name, value in named.items() if value is not None}
        return options | (self.chat_template_kwargs or {})

    def _route_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, f"top_logprobs is {self.top_logprobs}; set logprobs to true as well.", "top_logprobs")
        alternatives = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        return {
            "max_tokens": None if (self.token_limit or 0) < 0 else self.token_limit,
            "logprobs": alternatives if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class CompletionBody(Body):
    prompt: Any
    echo: bool | None = None
    logprobs: Alternatives | bool | None = None
    add_special_tokens: Literal[True] | None = None

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if several else [self.prompt]

    def check(self) -> None:
        super().check()
        for prompt in self.prompts():
            if not isinstance(prompt, str | list) or (isinstance(prompt, list) and dict in map(type, prompt)):
                raise Failure(400, f"prompt is {prompt!r:.80}; give text or token ids, or a list of either.", "prompt")

    def _route_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        """With max_tokens of 0, the one token that the prompt's pass yields is left out of the answer."""
        limit = self.token_limit
        if limit is None:
            limit = defaults.max_tokens or COMPLETION_TOKENS
        logprobs = None if self.logprobs is False else 0 if self.logprobs is True else self.logprobs
        return {
            "max_tokens": None if limit < 0 else max(1, limit),
            "logprobs": logprobs,
            "prompt_logprobs": logprobs if self.echo else None,
        }


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        given = from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as reason:
        raise Failure(400, f"The body is not a JSON object ({reason}); send one, in UTF-8.") from None
    if not isinstance(given, dict):
        raise Failure(400, f"The body is not a JSON object, but {given!r:.80}; send one.")
    try:
        body = kind.model_validate(respell(given))
    except ValidationError as invalid:
        error = invalid.errors(include_url=False)[0]
        name = str(error["loc"][0])
        if error["type"] == "missing":
            raise Failure(400, f"The field {name} is missing; add it.", name) from None
        raise Failure(400, f"{name} is {error['input']!r:.80}. {error['msg']}.", name) from None
    body._bytes = len(data)
    body.check()
    return body
