"""Checks what a caller asks for, and makes a request of it."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from drafttree.drafters.knowledge import Knowledge
from drafttree.engine.methods import build_method
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError, PromptTooLong
from drafttree.models.base import Model
from drafttree.models.generation import GenerationDefaults
from drafttree.params import Prompt, SamplingParams, Speculation, check_integer
from drafttree.sampling.constraint import Constraint
from drafttree.sampling.sampler import Sampler
from drafttree.text.calls import QWEN
from drafttree.text.reply import END_THINK, THINK, Reply, Thinking
from drafttree.text.stream import TextStream
from drafttree.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from drafttree.text.grammar import Grammars


class Intake:
    """It touches nothing that a step uses, so any thread may call it."""

    def __init__(
        self,
        target: Model,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        knowledge: Knowledge,
        max_context: int,
        limited_by: str,
    ) -> None:
        self._target, self._tokenizer, self._knowledge, self._limited_by = target, tokenizer, knowledge, limited_by
        self.defaults, self.max_context = defaults, max_context

    @cached_property
    def _grammars(self) -> "Grammars":
        from drafttree.text.grammar import Grammars

        return Grammars(self._tokenizer, self._target.vocab_size, self.defaults.end_tokens)

    def encode(
        self, prompt: Prompt, options: Mapping[str, Any] | None, tools: Sequence[dict[str, Any]] = ()
    ) -> list[int]:
        if not isinstance(options, Mapping | None):
            raise DrafttreeError(f"chat_template_kwargs is {options!r:.80}; give a dict.")
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise DrafttreeError(f"The prompt is {prompt!r:.80}; give a string, chat messages or token ids.")
        tokens: Sequence[Any] = prompt
        if prompt and all(isinstance(item, Mapping) for item in prompt):
            tokens = self._tokenizer.encode_chat(tokens, options or {}, tools)
        elif tools:
            raise DrafttreeError(f"Tools need a chat, and the prompt is {prompt!r:.40}; give a list of messages.")
        elif prompt and isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt)
        if not tokens:
            raise DrafttreeError("The prompt is empty; give at least one token.")
        if len(tokens) >= self.max_context:
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, and {self._limited_by} allows {self.max_context} "
                "with the answer; shorten the prompt."
            )
        last = self._target.vocab_size - 1
        return [check_integer("A token id in the prompt", token, 0, last) for token in tokens]

    def _thinking(self, tokens: Sequence[int]) -> Thinking:
        if not self._tokenizer.template or not self._tokenizer.template.mentions(END_THINK):
            return "no"
        ending = self._tokenizer.decode(tokens[-16:], skip_special_tokens=False).rstrip()
        return "has begun" if ending.endswith(THINK) else "no" if ending.endswith(END_THINK) else "may"

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        speculation: Speculation | None,
        options: Mapping[str, Any] | None,
    ) -> Request:
        started = time.perf_counter()
        for name, value, kind in (("params", params, SamplingParams), ("speculation", speculation, Speculation)):
            if value is not None and not isinstance(value, kind):
                raise DrafttreeError(f"{name} is {value!r:.80}; give a {kind.__name__}.")
        params = self.defaults.fill(params or SamplingParams())
        structure, template = params._structure(), self._tokenizer.template
        tokens = self.encode(prompt, options, structure.tools)
        chat = isinstance(prompt[0], Mapping)
        thinking, form = self._thinking(tokens) if chat else "no", (template and template.form) or QWEN

        method = build_method(speculation or Speculation(), self._knowledge, params.temperature == 0)
        sampler = Sampler(self._target.ops, params, tokens, self._target.vocab_size, self.defaults.end_tokens)
        if structure.constrains:
            sampler.constraint = Constraint(self._grammars.compile(structure, form, thinking))
        markers = (THINK, END_THINK) * (thinking != "no") + form.markers * bool(structure.callable and form.opener)
        text = TextStream(self._tokenizer, params.stop or (), () if chat else tokens, markers)
        salt = f"{sampler.seed} {hash(tuple(tokens))}"
        reply = Reply(thinking, form if structure.callable else None, structure.callable, salt)
        return Request(sampler, method, text, reply, self.max_context, started)
