"""Anthropic's Messages API."""

import json
import re
import secrets
import threading
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from drafttree.events import CallStart, Reasoning, Text
from drafttree.params import SamplingParams
from drafttree.runtime import Runtime
from drafttree.server.apis.history import History, function_tool, hosted_tool_warning, result_text, text_of
from drafttree.server.apis.parts import Part, PartsWriter
from drafttree.server.bodies import AS_NAMED, Generation, Query, TemplateFields
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Spec
from drafttree.server.settings import Defaults
from drafttree.server.writer import Json, Writer

# Claude Code opens its system prompt with this. It differs in every request, so nothing after it could be cached.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")
SIGNATURE = "unsigned"  # Clients send back only the reasoning that has a signature.
HINTS = ("cache_control", "inference_geo", "speed", "diagnostics", "user_profile_id", "workspace_id")


class Thinking(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None


class OutputConfig(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    effort: str | None = None
    format: dict[str, Any] | None = None


class Conversation(TemplateFields):
    """The fields that make the prompt."""

    known: ClassVar[tuple[str, ...]] = (*AS_NAMED, *HINTS)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    system: str | list[Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # The earlier name of `output_config.format`.
    context_management: dict[str, Any] | None = None

    def _add_block(self, history: History, where: str, role: str, block: Any) -> None:
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str() as text}:
                history.add_reasoning(text)
            case "assistant", {"type": "redacted_thinking"}:
                self.warnings.add("redacted_thinking cannot be read, and is left out.")
            case "assistant", {"type": "tool_use", "id": str() as id, "name": str() as name, "input": dict() as given}:
                history.add_call(id, name, given)
            case "user", {"type": "tool_result", "tool_use_id": str() as id}:
                text = result_text(block.get("content") or "", where, "messages", self.warnings.add)
                history.add_result(id, f"Error: {text}" if block.get("is_error") else text)
            case _:
                history.add_text(role, text_of([block], where, "messages"))

    def chat_and_options(self) -> tuple[list[Json], Json]:
        """The messages, and the template's options. A last message of the assistant is continued."""
        history = History()
        history.add_text("system", BILLING_HEADER.sub("", text_of(self.system or "", "system", "system")))
        for index, message in enumerate(self.messages):
            where = f"Message {index}"
            match message:
                case {"role": "user" | "assistant" | "system" as role, "content": str() as text}:
                    history.add_text(role, text)
                case {"role": "user" | "assistant" | "system" as role, "content": list() as blocks}:
                    for block in blocks:
                        self._add_block(history, where, role, block)
                case _:
                    remedy = "give it the role 'user' or 'assistant', and a content"
                    raise Failure(400, f"{where} is {message!r:.80}; {remedy}.", "messages")
        chat = history.messages()
        if chat[-1:] == [{"role": "assistant", "content": ""}]:
            chat.pop()
        if not chat:
            raise Failure(400, "The messages have no content; give at least one text.", "messages")
        options = self.template_options(
            continue_final_message=True if chat[-1]["role"] == "assistant" else None,
            enable_thinking={"enabled": True, "disabled": False}.get(self.thinking.type) if self.thinking else None,
            reasoning_effort=self.output_config and self.output_config.effort,
        )
        return chat, options

    def _tools(self) -> list[Json]:
        tools = []
        for tool in self.tools or ():
            if tool.get("type") not in (None, "custom"):
                self.warnings.add(hosted_tool_warning(tool["type"]))
                continue
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                description = f"{description or ''}\nExamples: {json.dumps(examples, ensure_ascii=False)}".lstrip()
            tools.append(function_tool(tool.get("name"), description, tool.get("input_schema"), tool.get("strict")))
        return tools

    def structure_fields(self) -> Json:
        """The fields of `SamplingParams` for the tools and the schema."""
        choice = dict(self.tool_choice or {})
        is_serial = choice.pop("disable_parallel_tool_use", None)
        return {
            "tools": self._tools() or None,
            "tool_choice": choice or None,
            "parallel_tool_calls": False if is_serial else None,
            "response_format": (self.output_config and self.output_config.format) or self.output_format,
        }


class CountBody(Conversation, Query):
    def answer(self, runtime: Runtime, defaults: Defaults, cancel: threading.Event) -> Json:
        chat, options = self.chat_and_options()
        tools = SamplingParams(**self.structure_fields())._structure().tools
        return {"input_tokens": len(runtime.intake.encode(chat, defaults.template_options(options), tools, cancel))}


class MessagesBody(Conversation, Generation):
    def make_spec(self) -> Spec:
        if self.thinking and self.thinking.budget_tokens:
            self.warnings.add("thinking.budget_tokens is not enforced; max_tokens limits the reasoning too.")
        for name in (self.output_config and self.output_config.model_extra) or ():
            self.warnings.add(f"output_config.{name:.60} is not applied.")
        match self.context_management:
            case None | {"edits": [] | [{"keep": "all"}]}:
                pass
            case _:
                self.warnings.add("context_management is not applied; the model reads the messages as they are.")
        chat, options = self.chat_and_options()
        return self.spec_of([chat], self.structure_fields(), template=options)

    def writer(self, model: str, accepted: Accepted) -> Writer:
        return MessagesWriter(self.spec, bool(self.stream), model, accepted)


def _input(part: Part) -> Any:
    """A call's arguments. One that was cut short has those that are complete."""
    if part.is_whole:
        return json.loads(part.text)
    try:
        return from_json(part.text, allow_partial=True)
    except ValueError:
        return {}


def _block(part: Part, is_empty: bool = False) -> Json:
    text = "" if is_empty else part.text
    match part.start:
        case Reasoning():
            return {"type": "thinking", "thinking": text, "signature": "" if is_empty else SIGNATURE}
        case CallStart(_, id, name):
            return {"type": "tool_use", "id": id, "name": name, "input": {} if is_empty else _input(part)}
    return {"type": "text", "text": text}


class MessagesWriter(PartsWriter):
    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": content, **ending, "usage": usage, **self.warnings}

    def begin(self) -> bytes:
        """How much of the prompt is cached is not known yet. The last event corrects the usage."""
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return self.events({"type": "message_start", "message": message})

    def opened(self, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": part.index, "content_block": _block(part, is_empty=True)}]

    def extended(self, part: Part, text: str) -> list[Json]:
        match part.start:
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": text}
            case Text():
                delta = {"type": "text_delta", "text": text}
            case CallStart():
                delta = {"type": "input_json_delta", "partial_json": text}
        return [{"type": "content_block_delta", "index": part.index, "delta": delta}]

    def closed(self, part: Part) -> list[Json]:
        stop = {"type": "content_block_stop", "index": part.index}
        if not isinstance(part.start, Reasoning):
            return [stop]
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return [{"type": "content_block_delta", "index": part.index, "delta": signature}, stop]

    def _stop_reason(self) -> str:
        if self.is_cut_short:
            return "max_tokens"
        if self.result.tool_calls:
            return "tool_use"
        return "stop_sequence" if self.result.stop_string else "end_turn"

    def end(self) -> bytes:
        reason = self._stop_reason()
        ending = {
            "stop_reason": reason,
            "stop_sequence": self.result.stop_string if reason == "stop_sequence" else None,
        }
        usage = {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }
        if self.streams:
            last = {"type": "message_delta", "delta": ending, "usage": usage, "timings": self.timings}
            return self.events(last, {"type": "message_stop"})
        return encode(self._message(list(map(_block, self.parts)), ending, usage) | {"timings": self.timings})

    def keep_alive(self) -> bytes:
        return self.events({"type": "ping"})

    def fail(self, failure: Failure) -> bytes:
        return self.events(failure.for_anthropic)
