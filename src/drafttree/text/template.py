"""A chat template. It is a stranger's program, so it runs in a worker, with limits on its time and memory."""

import marshal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.calls import find_call_format
from drafttree.text.messages import Message, normalized, with_arguments_as_objects, with_tools_as_text
from drafttree.text.sandbox import run_template
from drafttree.text.worker import OverLimit, run_limited

# Processor time for one rendering: a base, and more for a long template and for each message and tool.
SECONDS, SECONDS_PER_CHARACTER, SECONDS_PER_ITEM, MOST_SECONDS = 0.5, 5e-5, 0.005, 10.0


def _is_plain_data(value: Any) -> bool:
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], for_tools: str | None = None) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self.form = find_call_format(for_tools or source)
        self._for_tools = ChatTemplate(for_tools, special_tokens) if for_tools and self.form else None

    def mentions(self, text: str) -> bool:
        return text in self._source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        tools: Sequence[Message] = (),
        cancel: threading.Event | None = None,
    ) -> str:
        if options.get("continue_final_message"):
            *earlier, final = normalized(messages)
            if final["role"] != "assistant":
                raise DrafttreeError("continue_final_message is set; end the chat with a message of the assistant.")
            options = {**options, "continue_final_message": False, "add_generation_prompt": True}
            return self.render(earlier, options, tools, cancel) + str(final["content"])
        if self._for_tools and tools:
            return self._for_tools.render(messages, options, tools, cancel)
        seconds = SECONDS + SECONDS_PER_CHARACTER * len(self._source) + SECONDS_PER_ITEM * (len(messages) + len(tools))
        defaults = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        failures = []
        for variables in self._attempts(normalized(messages), tools):
            job = self._source, {**defaults, **options, **variables}
            try:
                if not _is_plain_data(job):  # A program's own objects cannot be sent to a worker. A client has none.
                    return run_template(*job)
                return run_limited(run_template, job, min(seconds, MOST_SECONDS), cancel)
            except OverLimit as limit:
                raise DrafttreeError(
                    f"The model's chat template {limit} on these messages; send fewer, or give the prompt as raw text."
                ) from None
            except DrafttreeError as error:
                failures.append(error)
        raise failures[-1]

    def _attempts(self, messages: list[Message], tools: Sequence[Message]) -> Iterator[dict[str, Any]]:
        """The ways to hand a chat to the template, best first."""
        if (self.form and not self._for_tools) or (self.mentions("tool_calls") and not tools):
            offered = {"tools": list(tools)} if tools else {}
            yield {"messages": messages, **offered}
            if (mended := with_arguments_as_objects(messages)) != messages:
                yield {"messages": mended, **offered}
        else:
            yield {"messages": with_tools_as_text(messages, tools, "system")}
            if tools:  # Some templates know no system message either.
                yield {"messages": with_tools_as_text(messages, tools, "user")}
