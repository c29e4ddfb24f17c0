"""The bodies of requests. The values of sampling fields are checked by `SamplingParams`."""

import dataclasses
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from drafttree.params import Prompt, SamplingParams
from drafttree.server.failure import Failure
from drafttree.server.settings import MAX_ALTERNATIVES, MAX_CHOICES, MAX_STOP_CHARACTERS, MAX_STOPS

AS_NAMED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
)
# They change no token. Any other unknown field is refused, so that nothing is silently dropped.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Body(BaseModel):
    """A null stands for a field that was left out."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logit_bias: dict[str, float] | None = None
    cache_prompt: bool | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def template_options(self) -> dict[str, Any]:
        return {}

    def _own_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def choices(self) -> int:
        return (self.n or 1) * len(self.prompts())

    @property
    def has_schema(self) -> bool:
        return bool(getattr(self, "response_format", None) or getattr(self, "tools", None))

    def check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in (*AS_NAMED, *IGNORED):
                raise Failure(400, f"The field {name!r:.80} is not supported; leave it out.", name[:80])
        if self.choices > MAX_CHOICES:
            raise Failure(400, f"The request asks for {self.choices} answers; ask for at most {MAX_CHOICES}.", "n")

    def params(self, defaults: SamplingParams) -> SamplingParams:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in AS_NAMED}
        if given.get("top_k") == -1:
            given["top_k"] = 0
        if self.logit_bias:
            biases = self.logit_bias.items()
            given["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: b for key, b in biases}
        given |= self._own_fields(defaults)
        params = dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})
        stops = params.stop or ()
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limits = f"at most {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters"
            raise Failure(400, f"stop is {stops!r:.80}; give {limits}.", "stop")
        return params


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] | None = None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def template_options(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return options | (self.chat_template_kwargs or {})

    def _own_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, f"top_logprobs is {self.top_logprobs}; set logprobs to true as well.", "top_logprobs")
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class CompletionBody(Body):
    prompt: Any
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if several else [self.prompt]

    def check(self) -> None:
        super().check()
        for prompt in self.prompts():
            if not isinstance(prompt, str | list) or (isinstance(prompt, list) and dict in map(type, prompt)):
                raise Failure(400, f"prompt is {prompt!r:.80}; give text or token ids, or a list of either.", "prompt")

    def _own_fields(self, defaults: SamplingParams) -> dict[str, Any]:
        """With max_tokens of 0, the one token that the prompt's pass yields is left out of the answer."""
        limit = (defaults.max_tokens or COMPLETION_TOKENS) if self.max_tokens is None else max(1, self.max_tokens)
        return {"max_tokens": limit, "logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        body = kind.model_validate_json(data)
    except ValidationError as invalid:
        error = invalid.errors(include_url=False)[0]
        name = ".".join(map(str, error["loc"]))[:80]
        if not name:
            raise Failure(400, f"The body is not a JSON object ({error['msg']}); send one, in UTF-8.") from None
        if error["type"] == "missing":
            raise Failure(400, f"The field {name} is missing; add it.", name) from None
        raise Failure(400, f"{name} is {error['input']!r:.80}. {error['msg']}.", name) from None
    body.check()
    return body
