"""An answer of the Responses API."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from drafttree.events import CallStart, Reasoning
from drafttree.server.apis.parts import Part, PartsWriter
from drafttree.server.apis.responses.store import item_id
from drafttree.server.apis.responses.tools import CustomInput, Tool
from drafttree.server.encoding import encode
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Spec
from drafttree.server.writer import Json

# For each type of item: the prefix of its id, the name of the events of its text, and that text's field.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def _content(part: Part, text: str) -> Json:
    if isinstance(part.start, Reasoning):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponsesWriter(PartsWriter):
    def __init__(
        self,
        spec: Spec,
        streams: bool,
        model: str,
        accepted: Accepted,
        echoed: Json,
        tools: Mapping[str, Tool],
        keep: Callable[[Json], None],
    ) -> None:
        """`keep` gets the finished response before the client does, so that the client can refer to it at once."""
        super().__init__(spec, streams, model, accepted)
        self._id = f"resp_{secrets.token_hex(16)}"
        self._header = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": model, **echoed}
        self._tools = tools
        self._keep = keep
        self._inputs: dict[int, CustomInput] = defaultdict(CustomInput)  # By the part's index.
        self._output: list[Json] = []  # The items that are closed.
        self._numbers = itertools.count()

    def events(self, *payloads: Json) -> bytes:
        return super().events(*({**payload, "sequence_number": next(self._numbers)} for payload in payloads))

    def _response(self, status: str, **fields: object) -> Json:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._header, "status": status, "output": self._output, **unset, **fields, **self.warnings}

    def _type(self, part: Part) -> str:
        if isinstance(part.start, CallStart):
            return "custom_tool_call" if self._tool(part.start).is_custom else "function_call"
        return "reasoning" if isinstance(part.start, Reasoning) else "message"

    def _tool(self, call: CallStart) -> Tool:
        return self._tools.get(call.name) or Tool(call.name)  # The operator's default tools are not the request's.

    def _item(self, part: Part, text: str, status: str) -> Json:
        kind = self._type(part)
        prefix, _, field = ITEMS[kind]
        item: Json = {"id": item_id(prefix, self._id, part.index), "type": kind, "status": status}
        if isinstance(part.start, CallStart):
            tool = self._tool(part.start)
            namespace = {"namespace": tool.namespace} if tool.namespace else {}
            return {**item, "call_id": part.start.id, "name": tool.name, **namespace, field: text}
        item["content"] = [] if status == "in_progress" else [_content(part, text)]
        return {**item, "summary": []} if kind == "reasoning" else {**item, "role": "assistant"}

    def _event(self, part: Part, name: str, /, **fields: object) -> Json:
        """An event about the inside of an item."""
        prefix = ITEMS[self._type(part)][0]
        place = {"item_id": item_id(prefix, self._id, part.index), "output_index": part.index}
        if not isinstance(part.start, CallStart):
            place["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return {"type": f"response.{name}", **place, **fields}

    def begin(self) -> bytes:
        return self.events({"type": "response.created", "response": self._response("in_progress")}) + self.keep_alive()

    def opened(self, part: Part) -> list[Json]:
        item = self._item(part, "", "in_progress")
        added = {"type": "response.output_item.added", "output_index": part.index, "item": item}
        if isinstance(part.start, CallStart):
            return [added]
        return [added, self._event(part, "content_part.added", part=_content(part, ""))]

    def extended(self, part: Part, text: str) -> list[Json]:
        kind = self._type(part)
        if kind == "custom_tool_call":
            text = self._inputs[part.index].add(text)
        return [self._event(part, f"{ITEMS[kind][1]}.delta", delta=text)] if text else []

    def closed(self, part: Part) -> list[Json]:
        kind = self._type(part)
        _, name, field = ITEMS[kind]
        text = self._inputs[part.index].text if kind == "custom_tool_call" else part.text
        item = self._item(part, text, "completed" if part.is_whole else "incomplete")
        self._output.append(item)
        done = self._event(part, f"{name}.done", **{field: text})
        item_done = {"type": "response.output_item.done", "output_index": part.index, "item": item}
        if not isinstance(part.start, CallStart):
            return [done, self._event(part, "content_part.done", part=_content(part, text)), item_done]
        # Agents run a call as soon as it is done, so one that was cut short never is.
        return [done | {"name": item["name"]}, item_done] if part.is_whole else []

    def end(self) -> bytes:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        status = "incomplete" if self.is_cut_short else "completed"
        details = {"reason": "max_output_tokens"} if self.is_cut_short else None
        response = self._response(status, incomplete_details=details, usage=usage, timings=self.timings)
        self._keep(response)
        return self.events({"type": f"response.{status}", "response": response}) if self.streams else encode(response)

    def keep_alive(self) -> bytes:
        """An event, since Codex's timeout takes no notice of comments."""
        return self.events({"type": "response.in_progress", "response": self._response("in_progress")})

    def fail(self, failure: Failure) -> bytes:
        """OpenAI's package raises an error for the first event. Other clients wait for the second."""
        error = {"code": "server_error", "message": failure.message}
        return self.events(
            {"type": "error", **error, "param": failure.param, **failure.for_openai},
            {"type": "response.failed", "response": self._response("failed", error=error)},
        )
