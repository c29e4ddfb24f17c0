"""What shape an answer must have: OpenAI's `response_format`, `tools` and `tool_choice`, checked and made plain."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError, first_line

MAX_SCHEMA_DEPTH = 32  # Levels of nested objects and arrays.
MAX_SCHEMA_PARTS = 5000  # Objects and arrays, in a response_format or in one tool.
MAX_KEYS = 500  # Keys in one object, and names in one `required`.
MAX_VALUES = 100_000  # JSON values of any type, in a response_format or in all tools.
MAX_TOOLS = 512
TOOL_NAME = r"[\w.-]{1,64}"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Schema = dict[str, Any]


class Structure(NamedTuple):
    schema: Schema | None  # What an answer that calls no tool must fit.
    strict: bool | None  # That schema's "strict", if it has one.
    tools: list[dict[str, Any]]  # As the model is told of them.
    callable: dict[str, Schema]  # The tools that it may call, with their parameters.
    strict_tools: list[str]
    must_call: bool
    parallel: bool

    @property
    def constrains(self) -> bool:
        return self.schema is not None or bool(self.callable)


def _count_values(name: str, value: Mapping[str, Any]) -> int:
    """Counts level by level, and stops at the first limit that is passed."""
    level: list[Any] = [value]
    parts = values = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        parts, values = parts + len(level), values + sum(map(len, level))
        tables = [part for part in level if isinstance(part, Mapping)]
        required = [part["required"] for part in tables if isinstance(part.get("required"), list | tuple)]
        if parts > MAX_SCHEMA_PARTS or values > MAX_VALUES or any(len(keys) > MAX_KEYS for keys in tables + required):
            raise DrafttreeError(
                f"{name} is too large; keep to {MAX_SCHEMA_PARTS} objects and arrays, {MAX_VALUES} values, "
                f"and {MAX_KEYS} keys in each object or list of required names."
            )
        inner = (item for part in level for item in (part.values() if isinstance(part, Mapping) else part))
        level = [item for item in inner if not isinstance(item, str) and isinstance(item, Mapping | list | tuple)]
    if level:
        raise DrafttreeError(f"{name} nests deeper than {MAX_SCHEMA_DEPTH} levels; flatten it with $defs and $ref.")
    return values


def _plain(name: str, value: Any) -> Schema:
    """A copy that is known to be JSON."""
    if not isinstance(value, Mapping):
        raise DrafttreeError(f"{name} is {value!r:.80}; give a JSON object.")
    _count_values(name, value)
    try:
        return dict(json.loads(json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise DrafttreeError(f"{name} is not JSON ({first_line(error)}); use plain dicts, lists and values.") from error


def _schema(response_format: Any) -> tuple[Schema | None, bool | None]:
    """The schema and its "strict". OpenAI's chat API wraps them; llama.cpp and the Responses API need not."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None:
        return None, None
    if kind not in ("text", "json_object", "json_schema"):
        return _plain("response_format", response_format), None
    wrapper = response_format.get("json_schema")
    if not isinstance(wrapper, Mapping):
        wrapper = response_format
    schema, strict = wrapper.get("schema"), wrapper.get("strict")
    if schema is None and wrapper is not response_format and not wrapper.keys() <= {"name", "description", "strict"}:
        schema = {key: value for key, value in wrapper.items() if key != "schema"}  # It stands in the wrapper's place.
    if kind == "text" and schema is None:
        return None, None
    if kind == "json_object" and not schema:
        return {"type": "object"}, None
    return _plain("response_format.json_schema.schema", schema), strict if isinstance(strict, bool) else None


def _wrapped(tool: Any) -> Any:
    """A tool or a choice of the Responses API or of Anthropic's, in the form of OpenAI's chat API."""
    if not isinstance(tool, Mapping) or "function" in tool:
        return tool
    if tool.get("type") not in ("function", "tool") and "input_schema" not in tool:
        return tool
    fields = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": fields}


def _name(where: str, given: Any) -> str:
    tool = _wrapped(given)
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function = tool.get("function") if is_function else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name, re.ASCII):
        raise DrafttreeError(
            f'{where} is {given!r:.120}; give {{"type": "function", "function": {{"name": ...}}}}, '
            "with a name of up to 64 letters, digits, dots, dashes and underscores."
        )
    return name


def _choice(choice: Any, names: Sequence[str]) -> tuple[Sequence[str], bool, bool]:
    """The tools that may be called, whether one must be, and whether the choice is of one call."""
    if isinstance(choice, Mapping) and choice.keys() == {"type"} and choice["type"] in ("auto", "none", "any"):
        choice = choice["type"]
    if choice == "any" and choice not in names:  # Mistral's and Anthropic's word.
        choice = "required"
    if choice in (None, "auto", "none", "required"):
        return [] if choice == "none" else names, choice == "required", False
    if isinstance(choice, str):
        return [choice], True, True
    allowed = choice.get("allowed_tools", choice) if isinstance(choice, Mapping) else None
    if isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list):
        chosen, must_call = (
            [_name("An allowed tool", tool) for tool in allowed["tools"]],
            allowed.get("mode") == "required",
        )
        return chosen, must_call, must_call and len(chosen) == 1
    return [_name("tool_choice", choice)], True, True


def _parameters(name: str, function: Schema) -> Schema:
    parameters = function.get("parameters") or NO_PARAMETERS
    if not isinstance(parameters, dict):
        raise DrafttreeError(f"The parameters of {name} are {parameters!r:.80}; give a JSON object.")
    takes_none = parameters.get("properties") == {} and not parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    closed = {"additionalProperties": False} if takes_none and not parameters.get("required") else {}
    return {"type": "object", **closed, **parameters}


def read_structure(response_format: Any, tools: Any, tool_choice: Any, parallel: bool | None) -> Structure:
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise DrafttreeError(f"tools is {tools!r:.80}; give a list of at most {MAX_TOOLS} functions.")
    described: dict[str, Schema] = {}
    values = 0
    for index, tool in enumerate(tools or ()):
        name = _name(f"tools[{index}]", tool)
        if name in described:
            raise DrafttreeError(f"Two tools are named {name!r}; give each its own name.")
        values += _count_values(f"The tool {name}", tool)
        if values > MAX_VALUES:
            raise DrafttreeError(f"tools has more than {MAX_VALUES} values; send fewer or smaller tools.")
        described[name] = _plain(f"The tool {name}", _wrapped(tool))
    parameters = {name: _parameters(name, tool["function"]) for name, tool in described.items()}
    chosen, must_call, one_call = _choice(tool_choice, list(described))
    if not set(chosen) <= set(described) or (must_call and not chosen):
        raise DrafttreeError(
            f"tool_choice is {tool_choice!r:.120}, and the tools are {list(described)!r:.400}; "
            "give 'auto', 'none', 'required' or one of the tools."
        )
    return Structure(
        *_schema(response_format),
        tools=list(described.values()) if chosen else [],
        callable={name: parameters[name] for name in chosen},
        strict_tools=[name for name in chosen if described[name]["function"].get("strict") is True],
        must_call=must_call,
        parallel=parallel is not False and not one_call,
    )
