"""The Responses API's tools. The model sees each as a function with a flat name.

A custom tool, whose input is free text, is a function of one string.
"""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from drafttree.server.apis.history import function_tool, hosted_tool_warning
from drafttree.server.failure import Failure
from drafttree.server.writer import Json
from drafttree.structure import MAX_TOOLS

MAX_NAME = 64
ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The characters of a JSON string, as far as they are complete. A high surrogate waits for what follows it.
CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})*')


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: Any) -> str:
    if not namespace:
        return name
    joined = f"{str(namespace).rstrip('_')}__{name}"
    if len(joined) <= MAX_NAME:
        return joined
    return f"{hashlib.sha256(joined.encode()).hexdigest()[:7]}_{joined[8 - MAX_NAME :]}"


class Toolbox:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.functions: list[Json] = []  # In the form of Chat Completions.
        self.by_flat_name: dict[str, Tool] = {}
        self._warn = warn

    def add(self, tool: Any, namespace: str | None = None, preface: Any = None) -> None:
        match tool:
            case {"type": "function", "name": str() as name}:
                self._add(Tool(name, namespace), (preface, tool.get("description")), tool.get("parameters"), tool)
            case {"type": "custom", "name": str() as name}:
                texts = preface, tool.get("description"), self._grammar(name, tool.get("format"))
                self._add(Tool(name, namespace, is_custom=True), texts, ONE_STRING, tool)
            case {"type": "namespace", "name": str() as name, "tools": list() as inner} if namespace is None:
                for index, member in enumerate(inner):
                    self.add(member, name, None if index else tool.get("description"))
            case {"type": str() as kind} if kind not in ("function", "custom", "namespace"):
                self._warn(hosted_tool_warning(kind))
            case _:
                raise Failure(400, f'A tool is {tool!r:.80}; give {{"type": "function", "name": ...}}.', "tools")

    def _add(self, tool: Tool, texts: tuple[Any, ...], parameters: Any, given: Json) -> None:
        if len(self.functions) == MAX_TOOLS or len(tool.namespace or "") > 4 * MAX_NAME:
            limits = f"at most {MAX_TOOLS} tools, in namespaces of up to {4 * MAX_NAME} characters"
            raise Failure(400, f"tools is too large; give {limits}.", "tools")
        name = flat_name(tool.name, tool.namespace)
        description = "\n\n".join(str(text) for text in texts if text) or given.get("description")
        self.functions.append(function_tool(name, description, parameters, given.get("strict")))
        self.by_flat_name[name] = tool

    def _grammar(self, name: str, format: Any) -> str | None:
        match format:
            case {"type": "grammar", "syntax": str() as syntax, "definition": str() as definition}:
                self._warn(f"The grammar of the tool {name:.64} is shown to the model, and is not enforced.")
                return f"The input must fit this {syntax} grammar:\n{definition}"
        return None

    def choice(self, given: Any) -> Any:
        """`tool_choice`, in terms of the functions."""
        match given:
            case {"type": "allowed_tools", "tools": list() as allowed}:
                return {**given, "tools": list(map(self._chosen, allowed))}
        return self._chosen(given)

    def _chosen(self, given: Any) -> Any:
        match given:
            case {"type": "function" | "custom", "name": str() as name}:
                return {"type": "function", "name": flat_name(name, given.get("namespace"))}
        return given


class CustomInput:
    """Decodes a custom tool's input from the pieces of `{"input": "..."}`."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held = ""
        self._is_open = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, arguments: str) -> str:
        """Returns the new text."""
        self._held += arguments
        if not self._is_open:
            if not (opening := OPENING.match(self._held)):
                return ""
            self._held = self._held[opening.end() :]
            self._is_open = True
        characters = CHARACTERS.match(self._held)
        assert characters  # It matches the empty string.
        self._held = self._held[characters.end() :]
        self._pieces.append(json.loads(f'"{characters[0]}"', strict=False))
        return self._pieces[-1]
