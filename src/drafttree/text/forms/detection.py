"""Tells the forms of a checkpoint from the markers in its chat template, or from its response template."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from drafttree.text.forms.base import CallForm
from drafttree.text.forms.gemma import GEMMA, QUOTE
from drafttree.text.forms.harmony import ANALYSIS, CHANNEL, HARMONY, MESSAGE, START
from drafttree.text.forms.json_calls import LLAMA, MISTRAL, MISTRAL_LIST, QWEN, JsonList
from drafttree.text.forms.python_calls import PYTHON
from drafttree.text.forms.reasoning import REASONING_FORMS, ReasoningForm, between
from drafttree.text.forms.tagged import GLM, XML

MOST_MARKER_CHARACTERS = 64
LISTS = (JsonList("<TOOLCALL>", "</TOOLCALL>"), JsonList("<tool_calls>", "</tool_calls>"))  # Nemotron Nano 2, Apriel

_LITERAL_RUN = re.compile(r"(?:\\[^\w\s]|[^\\.^$*+?()\[\]{}|])+")
_SPACING = re.compile(r"\\[sn][*+?]?")


def find_forms(template: str, response_template: Any = None) -> tuple[CallForm | None, ReasoningForm | None]:
    """The forms of calls and of reasoning. What the response template declares wins, where we know it."""
    taught = _taught_form(template)
    if taught == HARMONY:
        return HARMONY, ANALYSIS
    reasoning = next((form for form in REASONING_FORMS if form.closer in template), None)
    return _declared_form(response_template) or taught, _declared_reasoning(response_template) or reasoning


def _taught_form(template: str) -> CallForm | None:
    """The form of call that a chat template teaches, if it is one of ours."""

    def has(*signs: str) -> bool:
        return all(sign in template for sign in signs)

    if has(START, CHANNEL, MESSAGE):
        return HARMONY
    if not has("tools"):
        return None
    if has(GEMMA.opener, QUOTE):
        return GEMMA
    if has(PYTHON.opener) or has("List of tools: ", "<|im_start|>"):  # LFM2's leaves the form to the model.
        return PYTHON
    if has(MISTRAL.opener, "[ARGS]"):
        return replace(MISTRAL, has_ids=has("[CALL_ID]"))
    if has(MISTRAL_LIST.opener):
        return replace(MISTRAL_LIST, lead=" " if has(f"{MISTRAL_LIST.opener} [") else "")
    for form in LISTS:
        if has(f"{form.opener}[", '"arguments"'):
            return form
    if has(XML.opener, "<function=", "<parameter="):
        return XML
    if has(GLM.opener, "<arg_key>"):
        return GLM
    if has(QWEN.opener, "arguments") and not re.search("<function=|<invoke", template):
        return QWEN
    return LLAMA if has("<|start_header_id|>", '"parameters"') else None


def _field(response_template: Any, *names: str) -> Mapping[str, Any]:
    fields = response_template.get("fields") if isinstance(response_template, Mapping) else None
    found = (fields.get(name) for name in names) if isinstance(fields, Mapping) else ()
    return next((field for field in found if isinstance(field, Mapping)), {})


def _literals(field: Mapping[str, Any], side: str) -> list[str]:
    """The fixed texts in a field's "open" or "close". A pattern is a stranger's program, so it is read and not run."""
    given, pattern = field.get(side), field.get(f"{side}_pattern")
    if isinstance(given, list) and given:
        given = given[0]
    if isinstance(given, str):
        texts = [given]
    elif isinstance(pattern, str):
        runs = (_LITERAL_RUN.match(part) for part in _SPACING.split(pattern))
        texts = [re.sub(r"\\(.)", r"\1", run[0]) for run in runs if run]
    else:
        texts = []
    return [text for text in map(str.strip, texts) if 0 < len(text) <= MOST_MARKER_CHARACTERS and text.isprintable()]


def _declared_form(response_template: Any) -> CallForm | None:
    """The form of call in a `response_template` as transformers defines it, if it is one of ours with any markers."""
    field = _field(response_template, "tool_calls")
    openers, closers = _literals(field, "open"), _literals(field, "close")
    if not openers or not closers:
        return None
    kind, described = field.get("content"), repr(field)
    markers: dict[str, Any] = {"opener": openers[0], "closer": closers[-1]}
    if kind == "python-call-list":
        return replace(PYTHON, **markers)
    if kind == "xml-inline" and openers[1:] == ["<function="] and "<parameter=" in described:
        return replace(XML, **markers)
    if kind == "xml-inline" and len(openers) == 1 and "<arg_key>" in described:
        return replace(GLM, **markers)
    if kind == "json" and QUOTE in described and openers[0].endswith("call:"):
        return replace(GEMMA, opener=openers[0].removesuffix("call:") or GEMMA.opener, closer=closers[-1])
    if kind == "json" and field.get("transform") == {"type": "function", "function": "{content}"}:
        return replace(QWEN, **markers)
    return None


def _declared_reasoning(response_template: Any) -> ReasoningForm | None:
    field = _field(response_template, "reasoning_content", "thinking", "reasoning")
    openers, closers = _literals(field, "open"), _literals(field, "close")
    if len(openers) != 1 or len(closers) != 1:
        return None
    known = (form for form in REASONING_FORMS if form.closer == closers[0])
    return next(known, between(openers[0], closers[0]))
