"""A request to the Responses API."""

from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr
from pydantic_core import from_json

from drafttree.server.apis.history import History, result_text, text_of
from drafttree.server.apis.responses.store import ResponseStore, Stored
from drafttree.server.apis.responses.tools import Toolbox, flat_name
from drafttree.server.apis.responses.writer import ResponsesWriter
from drafttree.server.bodies import AS_NAMED, Generation, TemplateFields, effort_options, parse_body, without_nulls
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Spec
from drafttree.server.writer import Json, Writer

# `max_tool_calls` limits only the tools that a server runs.
HINTS = ("stream_options", "client_metadata", "access_programs", "storage_routing", "max_tool_calls")


class TextOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningOptions(BaseModel):
    """The reasoning itself is returned, so there is no summary to choose."""

    model_config = ConfigDict(strict=True, extra="allow")

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ResponsesBody(Generation, TemplateFields):
    known: ClassVar[tuple[str, ...]] = (*AS_NAMED, *HINTS)

    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    context_management: list[Any] | None = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    _store: ResponseStore = PrivateAttr()
    _items: list[Json] = PrivateAttr(default_factory=list)  # The whole conversation.

    def recall(self, store: ResponseStore, max_bytes: int) -> None:
        """Fetches the stored items that the request refers to. They count as part of the body."""

        def load(data: bytes) -> Any:
            self._bytes += len(data)
            if self._bytes > max_bytes:
                raise Failure(413, f"The conversation has more than {max_bytes} bytes; begin a shorter one.")
            return from_json(data)

        self._store = store
        if self.previous_response_id:
            previous = store.get(self.previous_response_id, "previous_response_id")
            self._items += [*load(previous.input), *map(load, previous.output)]
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or ():
            id = str(item.get("id"))
            is_reference = item.get("type") == "item_reference" or without_nulls(item).keys() == {"id"}
            is_emptied = item.get("type") == "reasoning" and not item.get("content")  # Some clients keep only its id.
            stored = store.find_item(id) if is_reference or is_emptied else None
            if is_reference and not stored:
                raise Failure(404, f"The item {id!r:.80} is not stored, or no longer; send the item itself.", "input")
            self._items.append(load(stored) if stored else item)

    @cached_property
    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox(self.warnings.add)
        for tool in self.tools or ():
            toolbox.add(tool)
        return toolbox

    def _add_item(self, history: History, where: str, item: Json) -> None:
        match item:
            case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
                history.add_text(role, text_of(content, where, "input"))
            case {"type": "reasoning"}:
                text = text_of(item.get("content") or item.get("summary") or "", where, "input")
                if not text and item.get("encrypted_content"):
                    self.warnings.add("Encrypted reasoning cannot be read, and is left out.")
                history.add_reasoning(text)
            case {"type": "function_call", "call_id": str() as id, "name": str() as name, "arguments": str() as given}:
                history.add_call(id, flat_name(name, item.get("namespace")), given)
            case {"type": "custom_tool_call", "call_id": str() as id, "name": str() as name, "input": str() as given}:
                history.add_call(id, flat_name(name, item.get("namespace")), {"input": given})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str() as id, "output": output}:
                history.add_result(id, result_text(output, where, "input", self.warnings.add))
            case {"type": "additional_tools", "tools": list() as tools}:
                for tool in tools:
                    self._toolbox.add(tool)
            case _:
                remedy = "give a message, reasoning, a call of a function or custom tool, or a call's output"
                raise Failure(400, f"{where} is {item!r:.120}; {remedy}.", "input")

    def _warn_of_options(self) -> None:
        if self.truncation == "auto" or self.context_management:
            self.warnings.add(
                "truncation and context_management are not applied; input that is too long gets an error."
            )
        if "message.output_text.logprobs" in (self.include or ()):
            self.warnings.add("Logprobs are not included; /v1/chat/completions has them.")
        for name, value in ((self.reasoning and self.reasoning.model_extra) or {}).items():
            if value not in (None, "auto", "standard"):
                self.warnings.add(f"reasoning.{name:.60} is not applied.")

    def make_spec(self) -> Spec:
        history = History()
        history.add_text("system", self.instructions or "")
        for index, item in enumerate(self._items):
            self._add_item(history, f"Input item {index}", item)
        if not (chat := history.messages()):
            raise Failure(400, "The input is empty; give a text, or a list of items.", "input")
        self._warn_of_options()
        fields = {
            "tools": self._toolbox.functions or None,
            "tool_choice": self._toolbox.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text and self.text.format,
        }
        effort = effort_options(self.reasoning.effort if self.reasoning else None)
        options = self.template_options(**effort, verbosity=self.text and self.text.verbosity)
        return self.spec_of([chat], fields, template=options)

    def _echoed(self) -> Json:
        """The fields of the request that a response repeats."""
        extra = self.model_extra or {}
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store is not False,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (self.text and self.text.format) or {"type": "text"}},
            "reasoning": {"effort": self.reasoning_effort or (self.reasoning and self.reasoning.effort)},
            "max_output_tokens": self.max_tokens,
            "temperature": extra.get("temperature"),
            "top_p": extra.get("top_p"),
            "metadata": extra.get("metadata", {}),
            "truncation": "disabled",
        }

    def _keep(self, response: Json) -> None:
        if self.store is not False:
            stored = Stored(encode(response), encode(self._items), list(map(encode, response["output"])))
            self._store.put(response["id"], stored)

    def writer(self, model: str, accepted: Accepted) -> Writer:
        tools = self._toolbox.by_flat_name
        return ResponsesWriter(self.spec, bool(self.stream), model, accepted, self._echoed(), tools, self._keep)


def parse_responses_body(store: ResponseStore, max_bytes: int, data: bytes) -> ResponsesBody:
    body = parse_body(ResponsesBody, data)
    body.recall(store, max_bytes)
    return body
