"""A replica's part in filling a gap: the prompt, and the limits that end the answer at a line."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.errors import PromptTooLong
from drafttree.params import Prompt, SamplingParams
from drafttree.runtime import Runtime
from drafttree.server.failure import Failure
from drafttree.text.infill import Infill, InfillPrompt, Snippet

ANSWER_TOKENS = 256  # The room that a cut prompt leaves to an answer without a limit.


class Editor(NamedTuple):
    """What an editor asks for beside the gap. Its prompt is cut to fit the context, and not refused."""

    snippets: Sequence[Snippet] = ()
    least_indent: int = 0  # The answer ends at a new line that is indented less...
    most_seconds: float = 0.0  # ...and at a line's end this long after its first token. 0 is no limit.


def _infill(runtime: Runtime) -> Infill:
    if runtime.infill is None:
        raise Failure(
            400,
            "This model has no tokens for fill-in-the-middle, which suffix and /infill need; "
            "serve a code model such as Qwen2.5-Coder, or send only a prompt to /v1/completions.",
            "suffix",
        )
    return runtime.infill


def gap_params(runtime: Runtime, params: SamplingParams) -> SamplingParams:
    """With the tokens that end the middle."""
    ends = () if params.ignore_eos else sorted(_infill(runtime).end_tokens)
    return dataclasses.replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends])


def gap_prompt(
    runtime: Runtime, prefix: Prompt, suffix: str, editor: Editor | None, params: SamplingParams
) -> InfillPrompt:
    infill, context = _infill(runtime), runtime.intake.max_context
    if not isinstance(prefix, str):
        raise Failure(400, "prompt has token ids, and suffix is set; give the prompt as text.", "prompt")
    if editor:
        return infill.prompt(
            prefix, suffix, editor.snippets, context - min(params.max_tokens or ANSWER_TOKENS, context // 2)
        )
    prompt = infill.prompt(prefix, suffix, (), context - 1)
    if prompt.is_cut:
        raise PromptTooLong(
            f"This model's maximum context length is {context} tokens. "
            "The prompt and the suffix leave no room for the answer; shorten them."
        )
    return prompt


class LineLimits:
    """Finds where an editor's limits end one answer."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._started: float | None = None
        self._indent: int | None = None  # Of the last line, while it is blank. The first line has its own.
        self.is_reached = False

    def cut(self, text: str) -> str:
        """The part of the answer's next piece that is within the limits."""
        if self.is_reached:
            return ""
        now = time.monotonic()
        if self._started is None:
            self._started = now
        is_late = 0 < self._editor.most_seconds < now - self._started
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._editor.least_indent:
                self.is_reached = True
                return text[:index]
            self._indent = 0 if character == "\n" else None
            if character == "\n" and is_late and "\n" not in text[index + 1 :]:  # The lines before it cost no more.
                self.is_reached = True
                return text[: index + 1]
        return text
