"""What the bodies of all APIs share. The values of sampling fields are checked by `SamplingParams`."""

import codecs
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic_core import from_json

from drafttree.params import Prompt
from drafttree.runtime import Runtime
from drafttree.server.failure import Failure
from drafttree.server.fields import check_unused, respell
from drafttree.server.service import Accepted, Spec
from drafttree.server.settings import LARGE_BODY_BYTES, MAX_CHOICES, MAX_WARNINGS, Defaults
from drafttree.server.writer import Json, Writer

AS_NAMED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format", "skip_special_tokens"),
)

Limit = Annotated[int, Field(ge=-2)]  # llama.cpp's -1 and -2 mean no limit.


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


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


class Warnings:
    """What a request asks for and is not applied, for its answer to name."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        if len(self.messages) >= MAX_WARNINGS:
            self.messages[MAX_WARNINGS:] = ["There are more warnings than these."]
        elif message not in self.messages:
            self.messages.append(message)


class Body(BaseModel):
    """A request's JSON. A null stands for a field that was left out."""

    model_config = ConfigDict(strict=True, extra="allow")
    known: ClassVar[tuple[str, ...]] = ()  # Undeclared fields that are applied, or that cannot change the answer.
    is_logged: ClassVar[bool] = True  # Whether a success is in the log and the metrics. A failure always is.

    model: str | None = None

    _bytes: int = PrivateAttr(0)

    @property
    def is_large(self) -> bool:
        return self._bytes > LARGE_BODY_BYTES

    @cached_property
    def warnings(self) -> Warnings:
        return Warnings()

    def check(self) -> None:
        extra = self.model_extra or {}
        for name, value in extra.items():
            if name not in self.known:
                check_unused(name, value, extra)


class Query(Body):
    """A request that generates nothing, such as one to count tokens."""

    def answer(self, runtime: Runtime, defaults: Defaults, cancel: threading.Event) -> Json:
        """Runs on a replica, as a `Task`."""
        raise NotImplementedError


class Generation(Body):
    """A request to generate. These fields work in every API."""

    known: ClassVar[tuple[str, ...]] = AS_NAMED

    stream: bool | None = None
    max_tokens: Limit | None = None
    logit_bias: dict[str, float] | None = None
    cache_prompt: bool | None = None
    speculate: bool | None = None
    prediction: Any = None

    def make_spec(self) -> Spec:
        raise NotImplementedError

    def writer(self, model: str, accepted: Accepted) -> Writer:
        raise NotImplementedError

    @cached_property
    def spec(self) -> Spec:
        return self.make_spec()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def spec_of(self, prompts: Sequence[Prompt], fields: Json, **settings: Any) -> Spec:
        """A spec with the shared fields. `fields` are the API's own ones of `SamplingParams`, and None is unset."""
        shared = {name: value for name, value in (self.model_extra or {}).items() if name in AS_NAMED}
        if self.logit_bias:
            biases = self.logit_bias.items()
            shared["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: b for key, b in biases}
        shared["prediction"] = _predicted_text(self.prediction)
        shared["max_tokens"] = None if (self.token_limit or 0) < 0 else self.token_limit
        spec = Spec(
            prompts=prompts,
            fields=without_nulls(shared) | without_nulls(fields),
            uses_prefix_cache=self.cache_prompt is not False,
            speculates=self.speculate is not False,
            is_large=self.is_large,
            **settings,
        )
        if spec.choices > MAX_CHOICES:
            raise Failure(400, f"The request asks for {spec.choices} answers; ask for at most {MAX_CHOICES}.", "n")
        return spec


class TemplateFields(Body):
    """The fields that go to the chat template."""

    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def template_options(self, **own: Any) -> Json:
        """`own` are the options that the API's own fields stand for, and None is unset."""
        options = without_nulls(own)
        if self.reasoning_effort:
            options |= effort_options(self.reasoning_effort)
        names = ("verbosity", "enable_thinking", "add_generation_prompt", "continue_final_message")
        options |= without_nulls({name: getattr(self, name) for name in names})
        return options | (self.chat_template_kwargs or {})


def effort_options(effort: str | None) -> Json:
    """The template's options for OpenAI's effort of reasoning."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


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
            raise Failure(400, f"The field {'.'.join(map(str, error['loc']))} is missing; add it.", name) from None
        raise Failure(400, f"{name} is {error['input']!r:.80}. {error['msg']}.", name) from None
    body._bytes = len(data)
    body.check()
    return body
