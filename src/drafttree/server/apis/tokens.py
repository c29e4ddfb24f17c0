"""/tokenize and /detokenize. They take llama.cpp's fields and vLLM's, and their answers suit both."""

import threading
from typing import Annotated, Any

from pydantic import Field

from drafttree.errors import Cancelled
from drafttree.params import SamplingParams, check_integer
from drafttree.runtime import Runtime
from drafttree.server.bodies import Query, TemplateFields
from drafttree.server.failure import Failure
from drafttree.server.settings import Defaults
from drafttree.server.writer import Json
from drafttree.text.tokenizer import LONG_TEXT

LEAST_LIMIT = 100_000  # Tokens. Clients count a text in order to cut it, so the limit is well above the context.
CHAT_FIELDS = {"tools", *TemplateFields.model_fields} - {*Query.model_fields}


def _check_count(name: str, tokens: int, runtime: Runtime) -> None:
    limit = max(LEAST_LIMIT, 2 * runtime.intake.max_context)
    if tokens > limit:
        raise Failure(400, f"{name} has more than {limit} tokens; send it in parts.", name)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeError:
        return list(data)


class TokenizeBody(TemplateFields, Query):
    # llama.cpp's.
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    # vLLM's.
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    tools: Any = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def check(self) -> None:
        super().check()
        given = self.model_fields_set
        if len(given & {"content", "prompt", "messages"}) != 1:
            raise Failure(400, "The body must have exactly one of content, prompt and messages; give one.", "content")
        if {self.add_special, self.add_special_tokens} >= {True, False}:
            raise Failure(400, "add_special and add_special_tokens differ; send one of them.", "add_special")
        if self.messages is None and (unused := sorted(given & CHAT_FIELDS)):
            raise Failure(400, f"{unused[0]} applies only to a chat; give messages, or leave it out.", unused[0])
        if self.messages and (self.add_special or self.add_special_tokens or self.parse_special is not None):
            problem = "With messages, the template writes the special tokens"
            raise Failure(400, f"{problem}; leave out add_special_tokens and parse_special.", "add_special_tokens")

    def _encode_text(self, runtime: Runtime, cancel: threading.Event) -> list[int]:
        tokenizer = runtime.tokenizer
        name, text = ("content", self.content or "") if self.prompt is None else ("prompt", self.prompt)
        if len(text) > LONG_TEXT:
            for count in tokenizer.count_up(text):
                Cancelled.check(cancel)
                _check_count(name, count, runtime)
        choices = (self.add_special, self.add_special_tokens, name == "prompt")  # The two engines' defaults differ.
        adds_special = next(choice for choice in choices if choice is not None)
        if self.parse_special is not False:
            return tokenizer.encode(text, adds_special)
        before, after = tokenizer.added_around if adds_special else ([], [])
        return [*before, *tokenizer.encode_as_text(text), *after]

    def answer(self, runtime: Runtime, defaults: Defaults, cancel: threading.Event) -> Json:
        if self.messages:
            tools = SamplingParams(tools=self.tools)._structure().tools
            options = defaults.template_options(self.template_options())
            tokens = runtime.intake.encode(self.messages, options, tools, cancel)
        else:
            tokens = self._encode_text(runtime, cancel)
        answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": runtime.intake.max_context}
        if self.with_pieces:
            pieces = {token: _piece(runtime.tokenizer.token_bytes(token)) for token in set(tokens)}
            answer["tokens"] = [{"id": token, "piece": pieces[token]} for token in tokens]
        if self.return_token_strs:
            answer["token_strs"] = list(map(runtime.tokenizer.piece, tokens))
        return answer


class DetokenizeBody(Query):
    tokens: list[int]

    def answer(self, runtime: Runtime, defaults: Defaults, cancel: threading.Event) -> Json:
        _check_count("tokens", len(self.tokens), runtime)
        for token in set(self.tokens):
            check_integer("A token id in tokens", token, 0, runtime.target.vocab_size - 1)
        text = runtime.tokenizer.decode(self.tokens, skip_special_tokens=False)
        return {"content": text, "prompt": text}
