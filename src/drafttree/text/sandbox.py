"""Runs a chat template as transformers does, inside jinja2's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from drafttree.errors import DrafttreeError, first_line
from drafttree.text.worker import OverLimit

MAX_CHARACTERS = 8_000_000  # About two million tokens.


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


@lru_cache(8)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    pieces, characters = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            characters += len(piece)
            if characters > MAX_CHARACTERS:
                raise OverLimit(f"writes over {MAX_CHARACTERS} characters")
    except (OverLimit, MemoryError):
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise DrafttreeError(
            f"The model's chat template failed on these messages ({first_line(error):.500}); "
            "change them, or give the prompt as raw text."
        ) from error
    return "".join(pieces)
