"""Checks what a caller asks for, and makes a request of it."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from drafttree.drafters.knowledge import Knowledge
from drafttree.engine.methods import Method, build_method
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError, PromptTooLong
from drafttree.models.base import Model
from drafttree.models.generation import AnswerRules, GenerationDefaults
from drafttree.params import Prompt, SamplingParams, Speculation, check_integer
from drafttree.sampling.constraint import Grammar
from drafttree.sampling.conventions import Conventions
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
        if 0 < self._target.max_source < len(tokens):
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, and this model's encoder reads {self._target.max_source}; "
                "shorten the prompt."
            )
        if len(self.with_start(tokens)) >= self.max_context:
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, and {self._limited_by} allows {self.max_context} "
                "with the answer; shorten the prompt."
            )
        last = self._target.vocab_size - 1
        return [check_integer("A token id in the prompt", token, 0, last) for token in tokens]

    def with_start(self, tokens: Sequence[int]) -> list[int]:
        """An encoder-decoder's source is followed by the token that its decoder starts from."""
        return [*tokens, self.defaults.answer.start_token] if self.defaults.answer else list(tokens)

    def _method(self, speculation: Speculation, params: SamplingParams) -> Method:
        if params.prompt_logprobs is not None and self._target.max_source:
            raise DrafttreeError("prompt_logprobs is set, and an encoder does not predict its source; leave it out.")
        method = build_method(speculation, self._knowledge, params.temperature == 0)
        if self._target.verifies != "nothing":
            return method
        if method.policy and not method.odds:
            raise DrafttreeError(f"This model cannot verify drafts, so {speculation.method!r} cannot run; use 'plain'.")
        return Method()

    def _rules(self, params: SamplingParams, limit: int) -> AnswerRules | None:
        """The checkpoint's, without its forced end if the caller has ruled that out."""
        rules = self.defaults.answer
        if rules is None or rules.last_token is None:
            return rules
        banned = (params.logit_bias or {}).get(rules.last_token) == -math.inf
        return rules._replace(last_token=None) if banned or params.ignore_eos or params.min_tokens >= limit else rules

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

        method = self._method(speculation or Speculation(), params)
        target, whole = self._target, self.with_start(tokens)
        source = len(tokens) if target.max_source else 0
        sampler = Sampler(target.ops, params, whole, target.vocab_size, self.defaults.end_tokens, source)
        limit = min(filter(None, (self.max_context - len(whole), params.max_tokens, target.max_source)))
        rules = None if structure.constrains else self._rules(params, limit)
        if structure.constrains:
            sampler.constraint = Grammar(self._grammars.compile(structure, form, thinking))
        elif rules:
            sampler.constraint = Conventions(rules, target.vocab_size, sampler.end_tokens, limit)
        markers = (THINK, END_THINK) * (thinking != "no") + form.markers * bool(structure.callable and form.opener)
        text = TextStream(self._tokenizer, params.stop or (), () if chat or source else tokens, markers)
        salt = f"{sampler.seed} {hash(tuple(tokens))}" if structure.callable else ""
        reply = Reply(thinking, form if structure.callable else None, structure.callable, salt)
        request = Request(sampler, method, text, reply, len(whole) + limit, started)
        request.stats.prompt_tokens, request.ends_by_force = len(tokens), bool(rules and rules.last_token is not None)
        return request
