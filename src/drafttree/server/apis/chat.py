"""OpenAI's Chat Completions API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from drafttree.events import CallArguments, CallStart, Event, Reasoning, Text
from drafttree.params import Result
from drafttree.server.apis.choices import LEAST_LOGPROB, Alternatives, ChoicesBody, ChoicesWriter, token_name
from drafttree.server.bodies import TemplateFields
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Delta, ScoredToken, Spec
from drafttree.server.writer import Json, Writer


class ChatBody(ChoicesBody, TemplateFields):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool | Alternatives | None = None  # A number is that of the alternatives, as for completions.
    top_logprobs: Alternatives | None = None
    return_token_origins: bool | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    add_special_tokens: Literal[False] | None = None  # The template writes them.
    modalities: list[Literal["text"]] | None = None

    def make_spec(self) -> Spec:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, f"top_logprobs is {self.top_logprobs}; set logprobs to true as well.", "top_logprobs")
        alternatives = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        fields = {
            "logprobs": alternatives if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return self.spec_of(
            [self.messages],
            fields,
            n=self.n or 1,
            template=self.template_options(),
            returns_token_origins=bool(self.return_token_origins),
        )

    def writer(self, model: str, accepted: Accepted) -> Writer:
        return ChatWriter(self, model, accepted)


def _token(data: bytes, logprob: float | None) -> Json:
    return {"token": token_name(data), "logprob": max(LEAST_LOGPROB, logprob or 0.0), "bytes": list(data)}


def _logprobs(scored: Sequence[ScoredToken] | None) -> Json | None:
    if scored is None:
        return None
    content = [
        {**_token(token.data, token.logprob), "top_logprobs": [_token(*other) for other in token.alternatives]}
        for token in scored
    ]
    return {"content": content}


def _pieces(events: Sequence[Event]) -> list[Json]:
    """The `delta` of each chunk. Every call has its own, since clients take a new index for the last call's end."""
    pieces: list[Json] = []
    for event in events:
        match event:
            case Reasoning(text) | Text(text):
                if not pieces or "tool_calls" in pieces[-1]:
                    pieces.append({})
                name = "content" if isinstance(event, Text) else "reasoning_content"
                pieces[-1][name] = pieces[-1].get(name, "") + text
            case CallStart(index, id, name):
                function = {"name": name, "arguments": ""}
                pieces.append({"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]})
            case CallArguments(index, text):
                if not pieces:
                    pieces.append({"tool_calls": [{"index": index, "function": {"arguments": ""}}]})
                pieces[-1]["tool_calls"][0]["function"]["arguments"] += text
    return pieces or [{}]


def _finish_reason(result: Result) -> str:
    return "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason


class ChatWriter(ChoicesWriter):
    prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _choices(self, delta: Delta, is_first: bool) -> list[Json]:
        result = delta.result
        if result and not self.streams:
            message = result.message | ({"content": None} if result.tool_calls and not result.content else {})
            return [{"message": message, "logprobs": _logprobs(delta.scored), "finish_reason": _finish_reason(result)}]
        pieces = _pieces(delta.events)
        if is_first:
            pieces[0] = {"role": "assistant", "content": None if "tool_calls" in pieces[0] else "", **pieces[0]}
        if result and "tool_calls" in pieces[-1]:
            pieces.append({})  # OpenAI's client reports a call as done only if the finish comes after it.
        no_logprobs = None if delta.scored is None else _logprobs(())
        choices: list[Json] = [{"delta": piece, "logprobs": no_logprobs, "finish_reason": None} for piece in pieces]
        choices[0]["logprobs"] = _logprobs(delta.scored)
        if result:
            choices[-1]["finish_reason"] = "length" if delta.choice in self.open_calls else _finish_reason(result)
        return choices
