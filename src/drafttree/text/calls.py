"""The forms in which models call tools. One description serves the grammar, the parser and earlier turns."""

import json
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from drafttree.structure import TOOL_NAME

_GAP = r"[ \t\r\n]{0,80}"


def bare_head(names: str) -> str:
    """A regex for the start of a call that has no opener, up to its arguments. Python and Rust read it alike."""
    kind = f'(?:"type" ?:{_GAP}"function",{_GAP})?'
    return rf'\{{{_GAP}{kind}"name" ?:{_GAP}"({names})",{_GAP}"parameters" ?:'


def may_be_bare_call(text: str) -> bool:
    """Whether an answer that starts like this may be such a call."""
    start = "".join(text.lstrip()[:256].split())
    return any(head.startswith(start[: len(head)]) for head in ('{"name":"', '{"type":"function"'))


class ToolCallFormat(NamedTuple):
    """Calls read: opener, lead, (before, NAME, between, ARGUMENTS, after) joined by the separator, closer."""

    opener: str  # Tells calls from text. If it is empty, only a whole answer can be a call.
    lead: str
    before: str
    between: str
    after: str
    separator: str | None  # None allows one call.
    closer: str = ""
    markers: tuple[str, ...] = ()  # The parts that a tokenizer may hold as special tokens.

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        parts = (f"{self.before}{name}{self.between}{arguments}{self.after}" for name, arguments in calls)
        return self.opener + self.lead + (self.separator or "").join(parts) + self.closer

    def read(self, text: str, names: Container[str]) -> tuple[list[tuple[str, str]], str]:
        """The whole calls at the start of a text, as names and arguments, and what is left of it."""
        head = re.compile(f"{re.escape(self.before)}({TOOL_NAME}){re.escape(self.between)}")
        tail = re.compile(re.escape(self.after))
        if not self.opener:
            head, tail = re.compile(bare_head(TOOL_NAME) + _GAP), re.compile(_GAP + re.escape(self.after))
        calls, end = [], 0
        joint: str | None = self.opener + self.lead
        if not text.startswith(self.opener + self.lead):  # SentencePiece drops the first space of a text.
            joint = self.opener + self.lead.lstrip(" ")
        while joint is not None and text.startswith(joint, end):
            found = head.match(text, end + len(joint))
            if not found or found[1] not in names or not text[found.end() :].lstrip().startswith("{"):
                break
            try:
                _, stop = json.JSONDecoder(parse_int=str).raw_decode(text, found.end())
            except (ValueError, RecursionError):
                break
            if not (ending := tail.match(text, stop)):
                break
            calls.append((found[1], text[found.end() : stop]))
            end, joint = ending.end(), self.separator
        return calls, text[end:].removeprefix(self.closer)


_NAMED, _CALLS = '{"name": "', "[TOOL_CALLS]"
_TAGS = ("<tool_call>", "</tool_call>")

QWEN = ToolCallFormat(_TAGS[0], "\n", _NAMED, '", "arguments": ', f"}}\n{_TAGS[1]}", f"\n{_TAGS[0]}\n", markers=_TAGS)
LLAMA = ToolCallFormat("", "", _NAMED, '", "parameters": ', "}", None, markers=("<|python_tag|>",))
MISTRAL_LIST = ToolCallFormat(_CALLS, "[", _NAMED, '", "arguments": ', "}", ", ", "]", (_CALLS,))
MISTRAL = ToolCallFormat(_CALLS, "", "", "[ARGS]", "", _CALLS, markers=(_CALLS, "[ARGS]"))


def find_call_format(template: str) -> ToolCallFormat | None:
    """The form that a chat template teaches, if it is one of ours."""
    if "tools" not in template:
        return None
    if _CALLS in template:
        if "[ARGS]" in template:
            return MISTRAL
        return MISTRAL_LIST._replace(lead=" [" if f"{_CALLS} [" in template else "[")
    if _TAGS[0] in template and "arguments" in template and not re.search("<function=|<arg_key>", template):
        return QWEN
    return LLAMA if "<|start_header_id|>" in template and '"parameters"' in template else None
