"""Finds what a chat template writes before an answer, and leaves out once that answer is an earlier turn."""

from contextlib import suppress
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.text.tokenizer import Tokenizer

OPTIONS: list[dict[str, Any]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
ANSWERS = ("Yes.", "\nYes.", " Yes.")  # Whitespace can merge with the end of the turn's header.


def dropped_endings(tokenizer: Tokenizer) -> list[list[int]]:
    """The tokens at the end of a prompt that the chat's next prompt may lack, with thinking on and off."""
    endings = []
    question = {"role": "user", "content": "Well?"}
    for options in OPTIONS:
        with suppress(DrafttreeError):  # There is no template, or it refuses such a chat.
            prompt = tokenizer.encode_chat([question], options)
            chats = [[question, {"role": "assistant", "content": answer}, question] for answer in ANSWERS]
            later = [tokenizer.encode_chat(chat, options) for chat in chats]
            differs = (index for index, tokens in enumerate(zip(prompt, *later, strict=False)) if len(set(tokens)) > 1)
            endings.append(prompt[next(differs, len(prompt)) :])
    return endings
