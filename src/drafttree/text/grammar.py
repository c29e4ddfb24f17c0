"""Compiles the grammars of answers for one tokenizer, with llguidance, and keeps the latest."""

import json
import pickle
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from drafttree.errors import Cancelled, DrafttreeError, first_line
from drafttree.structure import Structure
from drafttree.text.answer_grammar import write_grammar
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.transcript import ArgumentTypes
from drafttree.text.schema.lark import on_deep_stack, parser_limits, short_reason, split_at
from drafttree.text.tokenizer import Tokenizer
from drafttree.text.worker import OverLimit, run_limited

GRAMMARS_KEPT = 8
SECONDS, SECONDS_PER_TOOL = 1.5, 0.02  # The processor time allowed to write and check one grammar.


class Compiled(NamedTuple):
    matcher: LLMatcher  # Shared, so a request advances a copy.
    warnings: list[str]
    types: dict[str, ArgumentTypes]  # By tool, for the parser.


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise DrafttreeError("This model has no end token to finish structured output; give it an eos_token_id.")
        self._tokenizer = tokenizer
        self._kept: dict[str, Compiled] = {}  # The least recently used comes first.
        size = max(vocabulary, tokenizer.size, max(end_tokens) + 1)
        try:
            self._tokens = LLTokenizer(tokenizer.to_json(), size, sorted(end_tokens))
        except ValueError as error:
            raise DrafttreeError(
                f"llguidance cannot use this tokenizer ({first_line(error)}); leave out response_format and tools."
            ) from error

    def compile(self, structure: Structure, form: AnswerForm, cancel: threading.Event | None = None) -> Compiled:
        """The grammar of an answer, advanced past what the prompt holds of it."""
        markers = (*(form.reasoning.markers if form.reasoning else ()), *form.calls.markers)
        ids = {marker: self._tokenizer.token_id(marker) for marker in markers}
        special = {marker: id for marker, id in ids.items() if id is not None and self._tokens.is_special_token(id)}
        fields, unwritten = tuple(structure._replace(tools=[])), form._replace(written="")
        job = fields, pickle.dumps(unwritten), special
        key = json.dumps([fields, repr(unwritten)])
        compiled = self._kept.pop(key, None)
        if not compiled:
            try:
                seconds = SECONDS + SECONDS_PER_TOOL * len(structure.callable)
                source, warnings, types = run_limited(write_grammar, job, seconds, cancel)
            except OverLimit as limit:
                field = "tools" if structure.callable else "response_format"
                raise DrafttreeError(f"{field} cannot be enforced, as its grammar {limit}; simplify it.") from None
            compiled = Compiled(on_deep_stack(lambda: self._start(source)), warnings, types)
        self._kept[key] = compiled
        for old in list(self._kept)[:-GRAMMARS_KEPT]:
            self._kept.pop(old, None)
        if form.written:
            return compiled._replace(matcher=self._advanced(compiled.matcher, form.written, special, cancel))
        return compiled

    def _advanced(
        self, start: LLMatcher, text: str, special: Mapping[str, int], cancel: threading.Event | None
    ) -> LLMatcher:
        matcher = start.deep_copy()
        for part in split_at(special, text):
            for token in [special[part]] if part in special else self._tokens.greedy_tokenize(part):
                Cancelled.check(cancel)
                if not matcher.consume_token(token):
                    raise DrafttreeError(
                        f"The message to continue, {text!r:.80}, cannot begin an answer that fits response_format, "
                        "tools and tool_choice; change it, or leave them out."
                    )
        return matcher

    def _start(self, source: str) -> LLMatcher:
        """The worker has shown that this grammar compiles within the limits."""
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=parser_limits())
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some schemas fail only now.
        if matcher.is_error():
            raise DrafttreeError(
                f"The schema cannot be enforced ({short_reason(matcher.get_error())}); "
                "simplify response_format or the tools' parameters."
            )
        return matcher
