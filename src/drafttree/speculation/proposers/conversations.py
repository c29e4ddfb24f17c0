"""Keeps each conversation's index from one turn to the next.

A turn then indexes only what is new, and can still copy what the template has dropped, such as earlier reasoning.
A request gets an index only by repeating every message that went into it, and the answer that it ended with. So it
learns nothing of another conversation, even from timing.
"""

import hashlib
import secrets
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafttree.cache.prefixes import common_length
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.proposers.retrieval import TAIL, Retrieval, TextIndex
from drafttree.speculation.proposers.spellings import escaped, respellings
from drafttree.text.messages import Message, normalized
from drafttree.text.tokenizer import Tokenizer

MOST_CONVERSATIONS = 64
MOST_BYTES = 256 * 2**20  # For all kept indexes together: some 250,000 tokens.
ENTRY_BYTES = 130
RESPELLED_TOGETHER = 24  # Tokens of an answer.


def _digest(before: bytes, value: object) -> bytes:
    try:
        return hashlib.sha256(before + ascii(value).encode()).digest()
    except (RecursionError, ValueError):  # It nests too deeply, or has a huge number. Then it matches nothing.
        return secrets.token_bytes()


def _said(message: Message) -> object:
    """A message, without what clients and templates drop or change: reasoning, outer white space and ids."""
    if message["role"] != "assistant":
        return message
    return message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]


class ChatKeys(NamedTuple):
    """Digests of a chat's beginnings."""

    answered: Collection[bytes]  # Up to each of the assistant's messages.
    whole: bytes

    @classmethod
    def of(cls, messages: Sequence[Mapping[str, Any]], settings: object) -> "ChatKeys":
        """`settings` is all else that the template was given."""
        key = _digest(b"", settings)
        answered = set()
        for message in normalized(messages):
            key = _digest(key, _said(message))
            if message["role"] == "assistant":
                answered.add(key)
        return cls(answered, key)

    def after(self, answer: Mapping[str, Any]) -> bytes:
        return _digest(self.whole, _said(normalized([answer])[0]))


@dataclass(eq=False)
class Conversation:
    """What a finished turn leaves for the next."""

    index: TextIndex
    key: bytes | None  # None for a raw prompt.
    text: "array[int]"  # The turn's prompt and answer.
    prompt_length: int

    @property
    def bytes(self) -> int:
        return ENTRY_BYTES * len(self.index) + self.text.itemsize * len(self.text)


class Conversations:
    """The conversations that wait for their next turn, oldest first. Only the engine's step uses them."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = min(most_bytes, MOST_BYTES)
        self.forget()

    def forget(self) -> None:
        """Requests that are running leave theirs in the old list, which is never searched again."""
        self.waiting: list[Conversation] = []

    def take(self, keys: ChatKeys | None, prompt: Sequence[int]) -> Conversation | None:
        """The one that a prompt continues: by its messages, or token for token. No other request will get it."""
        tokens = array("i", prompt)
        for conversation in reversed(self.waiting):
            if (keys and conversation.key in keys.answered) or tokens[: len(conversation.text)] == conversation.text:
                self.waiting.remove(conversation)
                return conversation
        return None

    def keep(self, conversation: Conversation, waiting: list[Conversation]) -> None:
        """`waiting` is the list that there was when its turn began."""
        if conversation.bytes <= self._most_bytes:
            waiting.append(conversation)
        while len(waiting) > MOST_CONVERSATIONS or sum(kept.bytes for kept in waiting) > self._most_bytes:
            del waiting[0]


class Turn(NamedTuple):
    """What retrieval is told of a request."""

    keys: ChatKeys | None = None  # None for a raw prompt.
    writes_json: bool = False  # Whether the answer may hold text inside JSON strings.


class LiveRetrieval(Retrieval):
    """Adds its request's text to an index as it comes, along with the text's other spellings."""

    def __init__(
        self,
        index: TextIndex,
        min_match: int,
        turn: Turn,
        tokenizer: Tokenizer,
        encode: Callable[[str], Iterable[int]],
        conversations: Conversations | None,
    ) -> None:
        """If `conversations` has the one that this turn continues, its index takes the place of `index`."""
        super().__init__(index, min_match)
        self._live = index
        self._turn = turn
        self._decode = tokenizer.decode
        self._encode: Callable[[str], list[int]] = lambda text: list(encode(text))
        self._conversations = conversations
        self._waiting: list[Conversation] = []  # Where it leaves the conversation.
        self._prompt_length = 0
        self._indexed = 0
        self._respelled = 0

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        if self._prompt_length:
            self.note_edit(scored.sampler.tokens)
        self._read(scored.sampler.tokens, scored.sampler.prompt_length)

    def _read(self, text: Sequence[int], prompt_length: int) -> None:
        """Other spellings go in first, since the latest occurrence wins a tie."""
        if not self._prompt_length:
            self._begin(text[:prompt_length])
        if self._turn.writes_json and len(text) - self._respelled >= RESPELLED_TOGETHER:
            self._escape_answer(text)
        self._live.add(text, self._indexed)
        self._indexed = len(text)

    def _begin(self, prompt: Sequence[int]) -> None:
        new = 0  # Where the text begins that has not been respelled.
        if self._conversations:
            self._waiting = self._conversations.waiting
            if earlier := self._conversations.take(self._turn.keys, prompt):
                self._index = self._live = earlier.index
                self._indexed = common_length(earlier.text, prompt)
                new = min(self._indexed, earlier.prompt_length)
        for spelling in respellings(self._decode(prompt[new:]), self._turn.writes_json):
            self._live.add(self._encode(spelling), 0)
        self._prompt_length = self._respelled = len(prompt)

    def _escape_answer(self, text: Sequence[int]) -> None:
        """For code that the model drafts in its reasoning, and then writes into a call."""
        start, self._respelled = self._respelled, len(text)
        before, new = self._decode(text[max(0, start - TAIL) : start]), self._decode(text[start:])
        if "\n" in new:
            known = len(self._encode(escaped(before)))
            self._live.add(self._encode(escaped(before + new)), max(0, known - 1))

    def finish(self, text: Sequence[int], answer: Mapping[str, Any]) -> None:
        """Leaves the index for the conversation's next turn."""
        if not self._conversations or not self._prompt_length:
            return
        self._read(text, self._prompt_length)
        key = self._turn.keys.after(answer) if self._turn.keys else None
        self._conversations.keep(Conversation(self._live, key, array("i", text), self._prompt_length), self._waiting)
