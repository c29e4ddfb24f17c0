"""Chat templates, rendered as transformers renders them, inside jinja2's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from drafttree.errors import DrafttreeError, first_line
from drafttree.text.calls import find_form
from drafttree.text.messages import Message, normalized, with_tools_as_text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's own filter, this leaves HTML characters and the order of keys alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], for_tools: str | None = None) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self.form = find_form(for_tools or source)
        self._for_tools = ChatTemplate(for_tools, special_tokens) if for_tools and self.form else None

    @cached_property
    def _template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return sandbox.from_string(self._source)

    def mentions(self, text: str) -> bool:
        return text in self._source

    def render(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], tools: Sequence[Message] = ()
    ) -> str:
        plain = normalized(messages)
        if self._for_tools and tools:
            return self._for_tools.render(messages, options, tools)
        if (self.form and not self._for_tools) or (self.mentions("tool_calls") and not tools):
            return self._render(plain, {**options, "tools": list(tools)} if tools else options)
        try:
            return self._render(with_tools_as_text(plain, tools, "system"), options)
        except DrafttreeError:  # Some templates know no system message either.
            return self._render(with_tools_as_text(plain, tools, "user"), options)

    def _render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**self._special_tokens, **defaults, **options, "messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise DrafttreeError(
                f"The model's chat template failed on these messages ({first_line(error)}); "
                "change them, or give the prompt as raw text."
            ) from error
