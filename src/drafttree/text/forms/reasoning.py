"""The markers between which models reason, before they answer."""

from typing import Literal, NamedTuple

# Whether an answer starts with reasoning. "has begun" means that the prompt holds its opener.
Thinking = Literal["no", "may", "has begun"]


class ReasoningForm(NamedTuple):
    opener: str
    closer: str
    markers: tuple[str, ...]  # The parts that a tokenizer may hold as special tokens, and a message's text may hold.
    padding: str = ""  # What the model writes on each side of its reasoning...
    joint: str = ""  # ...and between the closer and the content.

    def write(self, reasoning: str) -> str:
        """The start of a turn, up to its content."""
        return f"{self.opener}{self.padding}{reasoning}{self.padding}{self.closer}{self.joint}"

    def thinking_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        return "has begun" if ending.endswith(self.opener) else "no" if ending.endswith(self.closer) else "may"


def between(opener: str, closer: str) -> ReasoningForm:
    return ReasoningForm(opener, closer, (opener, closer))


THINK = between("<think>", "</think>")._replace(padding="\n", joint="\n\n")

REASONING_FORMS = (
    THINK,
    between("[THINK]", "[/THINK]"),  # Mistral
    ReasoningForm("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), padding="\n"),  # Gemma 4
    between("<seed:think>", "</seed:think>"),  # Seed-OSS
    between("<mm:think>", "</mm:think>"),  # MiniMax-M3
    between("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)
