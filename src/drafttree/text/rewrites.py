"""Finds where a chat template rewrites the history: the places at which a chat's next prompt may leave this one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError
from drafttree.text.endings import ANSWERS, CALL, QUESTION, RESULT, TOOLS, common_length, dropped_endings
from drafttree.text.tokenizer import Tokenizer

HEADER_TOKENS = 2  # Of the turn's header. They tell a reasoning that begins from a text that mentions its marker.


class Rewrites(NamedTuple):
    """What a template leaves out of later prompts."""

    endings: Sequence[Sequence[int]] = ()  # The ends of prompts, such as an opening <think>.
    # How reasoning begins that stays during a loop of tools, and goes with the user's next message.
    # The first `HEADER_TOKENS` stay.
    opening: Sequence[int] = ()

    def next_turn_start(self, text: Sequence[int]) -> int:
        """How much of a prompt the chat's next one will repeat."""
        # A target's `text` lacks the prompt's last token, and a drafter's has it.
        endings = (list(part) for ending in self.endings for part in (ending[:-1], ending))
        dropped = (len(ending) for ending in endings if list(text[len(text) - len(ending) :]) == ending)
        return len(text) - max(dropped, default=0)

    def tool_loop_start(self, text: Sequence[int]) -> int | None:
        """How much of a prompt will be left after the user's next message, if it has reasoning that goes then."""
        if opening := list(self.opening):
            for index, token in enumerate(text):
                if token == opening[0] and list(text[index : index + len(opening)]) == opening:
                    return index + HEADER_TOKENS
        return None


def _dropped_opening(tokenizer: Tokenizer) -> list[int]:
    def encode(reasoning: str, content: str, *later: dict[str, Any]) -> list[int]:
        turn = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": [CALL]}
        return tokenizer.encode_chat([QUESTION, turn, RESULT, *later], {"enable_thinking": True}, TOOLS)

    in_loop = encode("Maybe.", "")
    ending = [{"role": "assistant", "content": "No."}, QUESTION]
    afterwards = [encode("Maybe.", "", *ending)]
    for answer in ANSWERS:
        with suppress(DrafttreeError):  # Some templates refuse text beside a call.
            afterwards.append(encode("Maybe.", answer, *ending))
    start = common_length(in_loop, *afterwards)
    end = common_length(in_loop, encode("Surely.", ""))
    if end == len(in_loop) or common_length(in_loop, afterwards[0]) > end:  # It is never written, or never dropped.
        return []
    while end > start and not tokenizer.token_bytes(in_loop[end - 1]).strip():  # It merges with what follows.
        end -= 1
    return in_loop[start - HEADER_TOKENS : end] if HEADER_TOKENS <= start < end else []


def find_rewrites(tokenizer: Tokenizer) -> Rewrites:
    """Learns them by rendering a few small chats."""
    opening: list[int] = []
    with suppress(DrafttreeError):  # There is no template, or it refuses such a chat.
        opening = _dropped_opening(tokenizer)
    return Rewrites(dropped_endings(tokenizer), opening)
