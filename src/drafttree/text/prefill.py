"""`continue_final_message`: the chat's last message is the start of the answer, and the model goes on from it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drafttree.errors import DrafttreeError
from drafttree.text.forms.reasoning import ReasoningForm
from drafttree.text.messages import normalized

OPTION = "continue_final_message"


class Prefill(NamedTuple):
    text: str
    in_reasoning: bool  # Whether the text follows the opener of the reasoning. It may go on past the closer.


def find_prefill(
    messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], reasoning: ReasoningForm | None
) -> Prefill | None:
    """What the last message has written of the answer. None unless it is to be continued."""
    wanted = options.get(OPTION)
    if wanted not in (True, False, None):
        raise DrafttreeError(f"{OPTION} is {wanted!r:.80}; give true or false.")
    if not wanted:
        return None
    if options.get("add_generation_prompt"):
        raise DrafttreeError(f"{OPTION} and add_generation_prompt are both set; leave one out.")
    (final,) = normalized(messages[-1:])
    if final["role"] != "assistant" or "tool_calls" in final:
        has = "tool calls" if "tool_calls" in final else f"the role {final['role']!r:.40}"
        raise DrafttreeError(f"{OPTION} is set, and the last message has {has}; end with the assistant's text.")
    content, thought = final["content"], final.get("reasoning_content")
    if thought:
        if not reasoning:
            raise DrafttreeError("The message to continue has reasoning, and this model writes none; leave it out.")
        if content:
            return Prefill(reasoning.write(thought).removeprefix(reasoning.opener) + content, in_reasoning=True)
        return Prefill(f"{reasoning.padding}{thought}", in_reasoning=True)
    if reasoning and reasoning.markers and content.lstrip().startswith(reasoning.opener):
        return Prefill(content.lstrip().removeprefix(reasoning.opener), in_reasoning=True)
    return Prefill(content, in_reasoning=False)
