"""The state of `drafttree chat`: its turns, its settings, and which turns still fit in the context."""

import dataclasses
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from drafttree.errors import PromptTooLong
from drafttree.formats.chat import SavedChat
from drafttree.params import Chunk, SamplingParams, Speculation

if TYPE_CHECKING:
    from drafttree.llm import LLM

Message = dict[str, Any]

# The room that is kept for an answer, unless max_tokens is less.
ANSWER_FRACTION, MOST_ANSWER_TOKENS = 0.25, 4096


@dataclass(eq=False)
class Conversation:
    llm: "LLM"
    model: str
    params: SamplingParams
    speculation: Speculation
    template: dict[str, Any]
    system: str | None
    turns: list[list[Message]] = field(default_factory=list)  # Each is a user's message, and what followed it.
    dropped: int = 0  # The model no longer sees this many of the first turns.

    def _messages(self, turns: list[list[Message]]) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *(message for turn in turns for message in turn)]

    def _prompt(self, text: str, dropped: int) -> list[Message]:
        return self._messages([*self.turns[dropped:], [{"role": "user", "content": text}]])

    def _tokens(self, text: str, dropped: int) -> int:
        return len(
            self.llm.encode(self._prompt(text, dropped), chat_template_kwargs=self.template, tools=self.params.tools)
        )

    def make_room(self, text: str) -> int:
        """Drops old turns if this message and its answer would not fit. Returns how many.

        What is left must be read afresh, so it drops enough to free half of the context. The last turn stays if it can.
        """

        def fits(dropped: int, limit: int) -> bool:
            try:
                return self._tokens(text, dropped) <= limit
            except PromptTooLong:
                return False

        context, count = self.llm.max_context, len(self.turns)
        room = min(int(ANSWER_FRACTION * context), MOST_ANSWER_TOKENS, self.params.max_tokens or context)
        if fits(self.dropped, context - room):
            return 0
        self._tokens(text, count)  # A message that is too long by itself is refused, and costs no turn.
        before = self.dropped
        self.dropped = bisect_left(range(count), True, before, key=lambda dropped: fits(dropped, context // 2))
        if self.dropped == count > before and fits(count - 1, context - room):
            self.dropped -= 1
        return self.dropped - before

    def ask(self, text: str) -> Iterator[Chunk]:
        """Streams the answer. The turn is kept only if it ends."""
        prompt = self._prompt(text, self.dropped)
        for chunk in self.llm.stream(prompt, self.params, self.speculation, chat_template_kwargs=self.template):
            if chunk.result:
                self.turns.append([prompt[-1], chunk.result.message])
            yield chunk

    def clear(self) -> None:
        self.turns = []
        self.dropped = 0
        self.llm.reset()

    def saved(self) -> SavedChat:
        """With the turns that were dropped."""
        return SavedChat(self.model, changed_fields(self.params), self.template, self._messages(self.turns))

    def restore(self, chat: SavedChat) -> None:
        """Takes its messages in place of these, and its settings over these."""
        self.params = dataclasses.replace(self.params, **chat.params)
        self.template = self.template | chat.chat_template_kwargs
        messages = list(chat.messages)
        self.system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        self.turns = []
        self.dropped = 0
        for message in messages:
            if message["role"] == "user" or not self.turns:
                self.turns.append([])
            self.turns[-1].append(message)


def changed_fields(settings: SamplingParams | Speculation) -> dict[str, Any]:
    """Those that are not at their defaults."""
    defaults = dataclasses.asdict(type(settings)())
    return {name: value for name, value in dataclasses.asdict(settings).items() if value not in (defaults[name], ())}
