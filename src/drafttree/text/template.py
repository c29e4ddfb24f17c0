"""A chat template. It is a stranger's program, so it runs in a worker, with limits on its time and memory."""

import marshal
import re
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drafttree.errors import Cancelled, DrafttreeError
from drafttree.text import history
from drafttree.text.forms.base import AnswerForm, CallForm
from drafttree.text.forms.detection import find_forms
from drafttree.text.forms.json_calls import QWEN
from drafttree.text.messages import Message, normalized
from drafttree.text.prefill import OPTION, Prefill, find_prefill
from drafttree.text.sandbox import run_template
from drafttree.text.worker import OverLimit, run_limited

# Processor time for one rendering: a base, and more for a long template and for each message and tool.
SECONDS, SECONDS_PER_CHARACTER, SECONDS_PER_ITEM, MOST_SECONDS = 0.5, 5e-5, 0.005, 10.0

# A text that every template passes on unchanged, and that no message holds. It never reaches the model.
MARK = f"{secrets.randbelow(10**20):020}"

_REASONING_FIELD = re.compile(r"""\b(?:message|msg|m)(?:\.|\[["']|\.get\(["'])(thinking|reasoning)\b""")


def _is_plain_data(value: Any) -> bool:
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def _completed(tool: Message) -> Message:
    """A tool with the fields that OpenAI leaves optional and some templates need."""
    return {**tool, "function": {"description": "", "parameters": {}} | tool["function"]}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        for_tools: str | None = None,
        response_template: Any = None,
    ) -> None:
        self._source = source
        self._special_tokens = special_tokens
        own_form, self.reasoning = find_forms(source, response_template)
        self._for_tools = ChatTemplate(for_tools, special_tokens, None, response_template) if for_tools else None
        if self._for_tools and not self._for_tools.takes_tools:
            self._for_tools = None
        self.form: CallForm = self._for_tools.form if self._for_tools else own_form or QWEN
        self.takes_tools: bool = own_form is not None and "tools" in source  # If not, we describe them ourselves.
        field = _REASONING_FIELD.search(source)
        self._reasoning_field = "reasoning_content" if "reasoning_content" in source else field[1] if field else None
        self._keeps_calls: bool | None = None if "tool_calls" in source else False  # None until it is tried.

    def answer_form(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], ending: str) -> AnswerForm:
        """The layout of the answer to a chat, whose rendering ends like this."""
        prefill = find_prefill(messages, options, self.reasoning)
        if prefill and any(prefill):
            return self.form.after_prefill(self.reasoning, *prefill)
        return self.form.after_prompt(self.reasoning, ending)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        tools: Sequence[Message] = (),
        cancel: threading.Event | None = None,
    ) -> str:
        if prefill := find_prefill(messages, options, self.reasoning):
            return self._render_continued(messages, prefill, {**options, OPTION: False}, tools, cancel)
        if self._for_tools and tools:
            return self._for_tools.render(messages, options, tools, cancel)
        failures = []
        for variables in self._attempts(normalized(messages), tools, cancel):
            try:
                return self._run({**options, **variables}, len(messages) + len(tools), cancel)
            except OverLimit as limit:
                raise DrafttreeError(
                    f"The model's chat template {limit} on these messages; send fewer, or give the prompt as raw text."
                ) from None
            except DrafttreeError as error:
                failures.append(error)
        raise failures[-1]

    def _render_continued(
        self,
        messages: Sequence[Mapping[str, Any]],
        prefill: Prefill,
        options: Mapping[str, Any],
        tools: Sequence[Message],
        cancel: threading.Event | None,
    ) -> str:
        """A prompt that ends with the prefilled text."""
        *earlier, final = messages
        if prefill.in_reasoning and self.reasoning:
            thinking = {**options, "add_generation_prompt": True, "enable_thinking": True}
            prompt = self.render(earlier, thinking, tools, cancel)
            if self.reasoning.thinking_after(prompt) != "has begun":
                return prompt + self.reasoning.opener + prefill.text
            return prompt + prefill.text.removeprefix(self.reasoning.padding)
        if not prefill.text:
            return self.render(earlier, {**options, "add_generation_prompt": True}, tools, cancel)
        marked = [*earlier, {**final, "content": MARK}]
        head, found, _ = self.render(marked, {**options, "add_generation_prompt": False}, tools, cancel).partition(MARK)
        if not found:
            raise DrafttreeError("The model's chat template leaves out the message to continue; give raw text instead.")
        return head + prefill.text

    def _run(self, variables: Mapping[str, Any], items: int, cancel: threading.Event | None) -> str:
        defaults = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        job = self._source, {**defaults, **variables}
        if not _is_plain_data(job):  # A program's own objects cannot be sent to a worker. A client has none.
            return run_template(*job)
        seconds = SECONDS + SECONDS_PER_CHARACTER * len(self._source) + SECONDS_PER_ITEM * items
        return run_limited(run_template, job, min(seconds, MOST_SECONDS), cancel)

    def _shows_calls(self, cancel: threading.Event | None) -> bool:
        """Whether an earlier call's arguments reach the prompt. Some templates name `tool_calls`, and drop them."""
        if self._keeps_calls is None:
            call = {"id": "a", "function": {"name": "f", "arguments": {"key": MARK}}}
            result = {"role": "tool", "tool_call_id": "a", "name": "f", "content": "Done."}
            chat = normalized([{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}, result])
            try:
                self._keeps_calls = MARK in self._run({"messages": chat}, len(chat), cancel)
            except (DrafttreeError, OverLimit):  # It may need tools, or options.
                Cancelled.check(cancel)
                self._keeps_calls = True
        return self._keeps_calls

    def _attempts(
        self, messages: list[Message], tools: Sequence[Message], cancel: threading.Event | None
    ) -> Iterator[dict[str, Any]]:
        """The ways to hand a chat to the template, best first."""
        form = self.form
        shows_calls = any("tool_calls" in message for message in messages) and self._shows_calls(cancel)
        if not form.has_preface:
            messages = history.with_prefaces_as_reasoning(messages)
        if not form.is_parallel:
            messages = history.with_one_call_per_turn(messages)

        def shown(calls_as_text: bool) -> list[Message]:
            turns = history.with_calls_as_text(messages, form) if calls_as_text else messages
            return history.with_reasoning_in(turns, self._reasoning_field, self.reasoning)

        if self.takes_tools or (not tools and self._keeps_calls is not False):
            turns = shown(calls_as_text=not shows_calls)
            yield {"messages": turns, **self._offered(tools)}
            mended = history.with_results_named(history.with_arguments_as_objects(turns))
            completed = list(map(_completed, tools))
            if mended != turns or completed != list(tools):
                yield {"messages": mended, **self._offered(completed)}
        if not self.takes_tools and (tools or shows_calls or self._keeps_calls is False):
            turns = shown(calls_as_text=True)
            yield {"messages": history.with_tools_as_text(turns, tools, form, "system")}
            if tools:  # Some templates know no system message either.
                yield {"messages": history.with_tools_as_text(turns, tools, form, "user")}

    def _offered(self, tools: Sequence[Message]) -> dict[str, Any]:
        """The template's variables for the tools. SmolLM3's has a name of its own."""
        names = ("tools", "xml_tools") if "xml_tools" in self._source else ("tools",)
        return {name: list(tools) for name in names} if tools else {}
