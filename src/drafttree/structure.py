"""What shape an answer must have: OpenAI's `response_format`, `tools` and `tool_choice`, checked and made plain."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError, first_line

MAX_SCHEMA_DEPTH = 32  # Of nested objects and arrays.
MAX_SCHEMA_PARTS = 5000  # Objects and arrays, in a response_format or in all tools.
MAX_KEYS = 500  # Of one object. The time to compile grows with their square.
MAX_TOOLS = 128
TOOL_NAME = r"[\w.-]{1,64}"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Schema = dict[str, Any]


class Structure(NamedTuple):
    schema: Schema | None  # Of an answer that calls no tool.
    tools: list[dict[str, Any]]  # As the model is told of them.
    callable: dict[str, Schema]  # The tools that it may call, with their parameters.
    must_call: bool
    parallel: bool

    @property
    def constrains(self) -> bool:
        return self.schema is not None or bool(self.callable)


def _check_size(name: str, value: Any) -> None:
    level, count = [value], 0
    for _ in range(MAX_SCHEMA_DEPTH):
        count += len(level)
        if count > MAX_SCHEMA_PARTS or any(isinstance(part, Mapping) and len(part) > MAX_KEYS for part in level):
            raise DrafttreeError(
                f"{name} is too large; keep to {MAX_SCHEMA_PARTS} objects and arrays, and {MAX_KEYS} keys in each."
            )
        inner = (item for part in level for item in (part.values() if isinstance(part, Mapping) else part))
        level = [item for item in inner if isinstance(item, Mapping | list | tuple)]
    if level:
        raise DrafttreeError(f"{name} nests deeper than {MAX_SCHEMA_DEPTH} levels; flatten it with $defs and $ref.")


def _plain(name: str, value: Any) -> Schema:
    """A copy that is known to be JSON."""
    if not isinstance(value, Mapping):
        raise DrafttreeError(f"{name} is {value!r:.80}; give a JSON object.")
    _check_size(name, value)
    try:
        return dict(json.loads(json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise DrafttreeError(f"{name} is not JSON ({first_line(error)}); use plain dicts, lists and values.") from error


def _schema(response_format: Any) -> Schema | None:
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        return _plain("response_format", response_format)
    wrapper = response_format.get("json_schema")
    schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else None
    return _plain("response_format.json_schema.schema", schema)


def _name(where: str, tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name, re.ASCII):
        raise DrafttreeError(
            f'{where} is {tool!r:.120}; give {{"type": "function", "function": {{"name": ...}}}}, '
            "with a name of up to 64 letters, digits, dots, dashes and underscores."
        )
    return name


def _choice(choice: Any, names: Sequence[str]) -> tuple[Sequence[str], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none", "required"):
        return [] if choice == "none" else names, choice == "required"
    if isinstance(choice, str):
        return [choice], True
    allowed = choice.get("allowed_tools") if isinstance(choice, Mapping) else None
    if isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list):
        return [_name("An allowed tool", tool) for tool in allowed["tools"]], allowed.get("mode") == "required"
    return [_name("tool_choice", choice)], True


def read_structure(response_format: Any, tools: Any, tool_choice: Any, parallel: bool | None) -> Structure:
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise DrafttreeError(f"tools is {tools!r:.80}; give a list of at most {MAX_TOOLS} functions.")
    _check_size("tools", tools or ())
    described, parameters = [], {}
    for index, tool in enumerate(tools or ()):
        name = _name(f"tools[{index}]", tool)
        if name in parameters:
            raise DrafttreeError(f"Two tools are named {name!r}; give each its own name.")
        described.append(_plain(f"The tool {name}", tool))
        own = _plain(f"The parameters of {name}", described[-1]["function"].get("parameters") or NO_PARAMETERS)
        parameters[name] = {"type": "object", **own}
    chosen, must_call = _choice(tool_choice, list(parameters))
    if not set(chosen) <= set(parameters) or (must_call and not chosen):
        raise DrafttreeError(
            f"tool_choice is {tool_choice!r:.120}, and the tools are {list(parameters)}; "
            "give 'auto', 'none', 'required' or one of the tools."
        )
    one = must_call and tool_choice != "required" and len(chosen) == 1
    return Structure(
        _schema(response_format),
        described if chosen else [],
        {name: parameters[name] for name in chosen},
        must_call,
        parallel is not False and not one,
    )
