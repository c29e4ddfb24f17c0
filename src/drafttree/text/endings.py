"""Finds what a chat template writes before an answer, and leaves out once that answer is an earlier turn."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.messages import Message
from drafttree.text.tokenizer import Tokenizer

OPTIONS: list[dict[str, Any]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
ANSWERS = ("Yes.", "\nYes.", " Yes.")  # Whitespace can merge with the end of the turn's header.

QUESTION = {"role": "user", "content": "Well?"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
RESULT = {"role": "tool", "name": "look", "tool_call_id": "a", "content": "Nothing."}


def common_length(*texts: Sequence[int]) -> int:
    columns = enumerate(zip(*texts, strict=False))
    return next((index for index, tokens in columns if len(set(tokens)) > 1), min(map(len, texts)))


def dropped_endings(tokenizer: Tokenizer) -> list[list[int]]:
    """The tokens at the end of a prompt that the chat's next prompt may lack, with thinking on and off."""
    starts: list[tuple[list[Message], list[Message]]] = [([QUESTION], [])]
    if tokenizer.template and not tokenizer.template.takes_tools:  # We remind the model after the latest result.
        starts.append(([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, RESULT], TOOLS))
    endings = []
    for (chat, tools), options in product(starts, OPTIONS):
        with suppress(DrafttreeError):  # There is no template, or it refuses such a chat.
            prompt = tokenizer.encode_chat(chat, options, tools)
            chats = [[*chat, {"role": "assistant", "content": answer}, QUESTION] for answer in ANSWERS]
            later = [tokenizer.encode_chat(longer, options, tools) for longer in chats]
            endings.append(prompt[common_length(prompt, *later) :])
    return endings
