"""Checks what a caller asks for, and makes a request of it."""

import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from drafttree.drafters.foreign import ForeignDrafter
from drafttree.drafters.hidden import HiddenStateSink
from drafttree.engine.output import OutputStream
from drafttree.engine.request import Request
from drafttree.errors import Cancelled, DrafttreeError, PromptTooLong
from drafttree.models.base import Model
from drafttree.models.generation import AnswerRules, GenerationDefaults
from drafttree.params import Prompt, SamplingParams, Speculation, Stats, check_integer
from drafttree.sampling.constraint import Grammar
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.seq2seq import Seq2SeqRules
from drafttree.speculation.methods import METHODS, build_strategy
from drafttree.speculation.proposers.conversations import ChatKeys, Turn
from drafttree.speculation.proposers.prediction import PredictedText, Prediction
from drafttree.speculation.resources import Resources
from drafttree.speculation.strategy import Drafting, Strategy
from drafttree.structure import Structure
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.json_calls import QWEN
from drafttree.text.output_parser import OutputParser
from drafttree.text.stream import TextStream
from drafttree.text.tokenizer import LONG_TEXT, Tokenizer

if TYPE_CHECKING:
    from drafttree.text.grammar import Compiled, Grammars

ENDING_TOKENS = 32  # Enough of a prompt to hold any marker that it ends with.
RETRIEVING = [name for name, recipe in METHODS.items() if "min_match" in recipe.settings]


class Prepared(NamedTuple):
    """The costly part of a request, which several choices for one prompt share."""

    params: SamplingParams
    speculation: Speculation
    structure: Structure
    tokens: list[int]
    is_chat: bool
    form: AnswerForm
    grammar: "Compiled | None"
    started: float
    predicted: PredictedText | None = None  # None too if the method would not use it.
    own_prompt: list[int] | None = None  # As in `DrafterContext`.
    chat_keys: ChatKeys | None = None

    @property
    def warnings(self) -> list[str]:
        """What was asked for, and is not applied."""
        messages = list(self.grammar.warnings) if self.grammar else []
        if self.params.prediction and not self.predicted:
            messages.append(
                f"prediction has no effect, as {self.speculation.method!r} makes no guesses by retrieval here; "
                f"these methods do, unless drafting is off: {', '.join(RETRIEVING)}."
            )
        return messages


class Intake:
    """Any thread may call it, also while a step runs."""

    def __init__(
        self,
        target: Model,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        resources: Resources,
        max_context: int,
        limited_by: str,
        parse_special: bool = False,
    ) -> None:
        self._target = target
        self._tokenizer = tokenizer
        self.defaults = defaults
        self._resources = resources
        self.max_context = max_context
        self._limited_by = limited_by  # The setting that `max_context` comes from, for messages.
        self._parse_special = parse_special

    @cached_property
    def _grammars(self) -> "Grammars":
        from drafttree.text.grammar import Grammars

        return Grammars(self._tokenizer, self._target.vocab_size, self.defaults.end_tokens)

    def _check_length(self, tokens: int, exact: bool = True) -> None:
        source = self._target.max_source
        if 0 < source < tokens:
            limit, reason = source, f"this model's encoder reads {source}"
        elif tokens + bool(self.defaults.answer) >= self.max_context:
            limit, reason = self.max_context, f"{self._limited_by} allows {self.max_context} with the answer"
        else:
            return
        raise PromptTooLong(
            f"This model's maximum context length is {limit} tokens. "  # Clients know an overflow by these words.
            f"The prompt has {'' if exact else 'at least '}{tokens} tokens, and {reason}; shorten the prompt."
        )

    def _check_text(self, text: str, cancel: threading.Event | None) -> None:
        """Refuses a text that is far too long without tokenizing all of it."""
        if len(text) > max(LONG_TEXT, self.max_context):
            for count in self._tokenizer.count_up(text):
                Cancelled.check(cancel)
                self._check_length(count, exact=False)

    def encode(
        self,
        prompt: Prompt,
        options: Mapping[str, Any] | None,
        tools: Sequence[dict[str, Any]] = (),
        cancel: threading.Event | None = None,
    ) -> list[int]:
        if not isinstance(options, Mapping | None):
            raise DrafttreeError(f"chat_template_kwargs is {options!r:.80}; give a dict.")
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise DrafttreeError(f"The prompt is {prompt!r:.80}; give a string, chat messages or token ids.")
        tokens: Sequence[Any] = prompt
        if prompt and all(isinstance(item, Mapping) for item in prompt):
            if len(prompt) > self.max_context:
                self._check_length(len(prompt), exact=False)
            rendered = self._tokenizer.render_chat(tokens, options or {}, tools, self._parse_special, cancel)
            self._check_text(self._tokenizer.readable(rendered), cancel)
            tokens = self._tokenizer.encode_rendered(rendered)
        elif tools:
            raise DrafttreeError(f"Tools need a chat, and the prompt is {prompt!r:.40}; give a list of messages.")
        elif options and options.get("continue_final_message"):
            raise DrafttreeError(f"continue_final_message is set, and the prompt is {prompt!r:.40}; give a chat.")
        elif prompt and isinstance(prompt, str):
            self._check_text(prompt, cancel)
            tokens = self._tokenizer.encode(prompt)
        if not tokens:
            raise DrafttreeError("The prompt is empty; give at least one token.")
        self._check_length(len(tokens))
        last = self._target.vocab_size - 1
        return [check_integer("A token id in the prompt", token, 0, last) for token in tokens]

    def _encode_prediction(self, text: str, cancel: threading.Event | None) -> list[int]:
        def check_length(tokens: int, exact: bool) -> None:
            if tokens > self.max_context:
                raise DrafttreeError(
                    f"prediction has {'' if exact else 'at least '}{tokens} tokens, and {self._limited_by} allows "
                    f"{self.max_context}; give only the part that the answer will resemble."
                )

        if len(text) > max(LONG_TEXT, self.max_context):
            for count in self._tokenizer.count_up(text):
                Cancelled.check(cancel)
                check_length(count, exact=False)
        # An invalid character could only cost a guess.
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
        check_length(len(tokens), exact=True)
        return [token for token in tokens if token < self._target.vocab_size]

    def _predicted(
        self, text: str | None, speculation: Speculation, cancel: threading.Event | None
    ) -> PredictedText | None:
        """A prediction, ready to guess from. None if there is none, or if the request will not retrieve."""
        drafts = self._target.verifies != "nothing" and 0 not in (speculation.budget, speculation.depth)
        if not text or not drafts or speculation.method not in RETRIEVING:
            return None
        return PredictedText(self._encode_prediction(text, cancel))

    def with_start(self, tokens: Sequence[int]) -> list[int]:
        """An encoder-decoder's source is followed by the token that its decoder starts from."""
        return [*tokens, self.defaults.answer.start_token] if self.defaults.answer else list(tokens)

    def _strategy(self, prepared: Prepared, prediction: Prediction | None, uses_prefix_cache: bool) -> Strategy:
        params, speculation = prepared.params, prepared.speculation
        if params.prompt_logprobs is not None and self._target.max_source:
            raise DrafttreeError("prompt_logprobs is set, and an encoder does not predict its source; leave it out.")
        resources = dataclasses.replace(
            self._resources,
            prediction=prediction,
            turn=Turn(prepared.chat_keys, writes_json=prepared.structure.constrains),
            conversations=self._resources.conversations if uses_prefix_cache else None,
        )
        strategy = build_strategy(speculation, resources, params.temperature == 0)
        if self._target.verifies != "nothing":
            return strategy
        if strategy.policy and not strategy.adaptive:
            raise DrafttreeError(f"This model cannot verify drafts, so {speculation.method!r} cannot run; use 'plain'.")
        return Strategy()

    def _rules(self, params: SamplingParams, limit: int) -> AnswerRules | None:
        """An encoder-decoder's rules for its answer, without the forced end token if the caller has ruled that out."""
        rules = self.defaults.answer
        if rules is None or rules.last_token is None:
            return rules
        banned = (params.logit_bias or {}).get(rules.last_token) == -math.inf
        return rules._replace(last_token=None) if banned or params.ignore_eos or params.min_tokens >= limit else rules

    def _answer_form(self, prompt: Prompt, options: Mapping[str, Any] | None, tokens: Sequence[int]) -> AnswerForm:
        template = self._tokenizer.template
        if not template or not isinstance(prompt[0], Mapping):
            return AnswerForm(QWEN)  # Raw text has neither reasoning nor tools.
        ending = self._tokenizer.decode(tokens[-ENDING_TOKENS:], skip_special_tokens=False)
        return template.answer_form(cast(Any, prompt), options or {}, ending)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        speculation: Speculation | None,
        options: Mapping[str, Any] | None,
        cancel: threading.Event | None = None,
        predicted: PredictedText | None = None,
    ) -> Prepared:
        """Renders, tokenizes and compiles. Setting `cancel` ends that work with `Cancelled`.

        `predicted` saves tokenizing the prediction again, for a further prompt with the same `params`.
        """
        started = time.perf_counter()
        Cancelled.check(cancel)
        for name, value, kind in (("params", params, SamplingParams), ("speculation", speculation, Speculation)):
            if value is not None and not isinstance(value, kind):
                raise DrafttreeError(f"{name} is {value!r:.80}; give a {kind.__name__}.")
        params = self.defaults.fill(params or SamplingParams())
        for token in params.stop_token_ids or ():
            check_integer("A token id in stop_token_ids", token, 0, self._target.vocab_size - 1)
        structure = params._structure()
        tokens = self.encode(prompt, options, structure.tools, cancel)
        is_chat = isinstance(prompt[0], Mapping)
        form = self._answer_form(prompt, options, tokens)
        grammar = self._grammars.compile(structure, form, cancel) if structure.constrains else None
        speculation = speculation or Speculation()
        predicted = predicted or self._predicted(params.prediction, speculation, cancel)
        prepared = Prepared(params, speculation, structure, tokens, is_chat, form, grammar, started, predicted)
        if is_chat:
            prepared = prepared._replace(chat_keys=ChatKeys.of(cast(Any, prompt), (structure.tools, options)))
        drafter = self._resources.drafter
        if is_chat and not (structure.tools or form.written) and isinstance(drafter, ForeignDrafter):
            return prepared._replace(own_prompt=drafter.own_prompt(cast(Any, prompt), cancel))
        return prepared

    def begin(
        self,
        prepared: Prepared,
        choice: int = 0,
        *,
        uses_prefix_cache: bool = True,
        records_steps: bool = False,
        sink: HiddenStateSink | None = None,
    ) -> Request:
        """One answer to a prepared prompt. Each choice after the first has the next seed."""
        params, target = prepared.params, self._target
        prompt = self.with_start(prepared.tokens)
        prediction = Prediction(prepared.predicted, len(prompt)) if prepared.predicted else None
        strategy = self._strategy(prepared, prediction, uses_prefix_cache)
        source_length = len(prepared.tokens) if target.max_source else 0
        max_tokens = min(filter(None, (self.max_context - len(prompt), params.max_tokens, target.max_source)))
        max_length = len(prompt) + max_tokens

        sampler = Sampler(target.ops, params, prompt, target.vocab_size, self.defaults.end_tokens, source_length)
        sampler.end_tokens |= frozenset(params.stop_token_ids or ())
        if choice:
            sampler.seed = (sampler.seed + choice) % 2**64
        rules = None if prepared.grammar else self._rules(params, max_tokens)
        if prepared.grammar:
            sampler.constraint = Grammar(prepared.grammar.matcher.deep_copy())
        elif rules:
            sampler.constraint = Seq2SeqRules(rules, target.vocab_size, sampler.end_tokens, max_tokens)

        output = OutputStream(
            sampler,
            *self._text_and_parser(prepared, sampler.seed),
            max_length=max_length,
            ends_by_force=bool(rules and rules.last_token is not None),
            relaxed=strategy.relaxed is not None,
            started=prepared.started,
        )
        stats = Stats(prompt_tokens=len(prepared.tokens))
        drafting = Drafting(strategy, sampler, max_length, stats, uses_prefix_cache, [] if records_steps else None)
        drafting.own_prompt = prepared.own_prompt
        return Request(sampler, output, drafting, stats, sink, prediction)

    def _text_and_parser(self, prepared: Prepared, seed: int) -> tuple[TextStream, OutputParser]:
        form, params = prepared.form, prepared.params
        tools = prepared.grammar.types if prepared.grammar else {}
        markers = form.calls.shown_markers(bool(tools))
        if form.reasoning and form.thinking != "no":
            markers += form.reasoning.markers
        continues_prompt = (bool(form.written) or not prepared.is_chat) and not self._target.max_source
        text = TextStream(
            self._tokenizer,
            params.stop or (),
            context=prepared.tokens if continues_prompt else (),
            markers=markers,
            parser=OutputParser(form, tools) if params.stop else None,
            skip_special_tokens=params.skip_special_tokens,
        )
        salt = f"{seed} {hash(tuple(prepared.tokens))}" if tools else ""
        return text, OutputParser(form, tools, salt)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        speculation: Speculation | None,
        options: Mapping[str, Any] | None,
        records_steps: bool = False,
    ) -> Request:
        """`prepare` and `begin`, with Python's warnings for what is not applied."""
        prepared = self.prepare(prompt, params, speculation, options)
        for warning in prepared.warnings:
            warnings.warn(warning, stacklevel=3)
        return self.begin(prepared, records_steps=records_steps)
