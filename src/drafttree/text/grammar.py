"""Writes the grammar of an answer, and compiles it with llguidance."""

import json
import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from drafttree.errors import DrafttreeError, first_line
from drafttree.structure import Schema, Structure
from drafttree.text.calls import CallForm
from drafttree.text.reply import END_THINK, THINK, Thinking
from drafttree.text.tokenizer import Tokenizer

# One spelling of the spaces: a model cannot then pad for ever, and more of its tokens are forced.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
TERMINALS = [r"PROSE: /\s*[^{\s](?s:.*)/", r"SPACE: /[ \n]{1,2}/"]

# llguidance follows a chain of $ref by recursion, and a thousand links would overflow an ordinary stack.
STACK_BYTES = 256 << 20
GRAMMARS_KEPT = 8

_stack_lock = threading.Lock()


def _json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_STYLE})


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise DrafttreeError("This model has no end token to finish structured output; give it an eos_token_id.")
        self._tokenizer, self._compiled = tokenizer, lru_cache(GRAMMARS_KEPT)(self._compile)
        size = max(vocabulary, tokenizer.size, max(end_tokens) + 1)
        try:
            self._tokens = LLTokenizer(tokenizer.to_json(), size, sorted(end_tokens))
        except ValueError as error:
            raise DrafttreeError(
                f"llguidance cannot use this tokenizer ({first_line(error)}); leave out response_format and tools."
            ) from error

    def _special(self, marker: str) -> str | None:
        token = self._tokenizer.token_id(marker)
        return f"<[{token}]>" if token is not None and self._tokens.is_special_token(token) else None

    def _literal(self, text: str, markers: Collection[str]) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text)
        return " ".join((part in markers and self._special(part)) or json.dumps(part) for part in parts if part)

    def _until(self, rule: str, marker: str) -> list[str]:
        """Any text, up to and with the marker. That text is also a terminal, named like the rule.

        It may not spell the marker in ordinary tokens, which a reader of the text could not tell from the real one.
        """
        text = f"{rule.upper()}: /(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(marker)} /(?s:.*)/)"
        if token := self._special(marker):
            return [f"{rule}: {rule.upper()}? {token}", text]
        return [f"{rule}[lazy]: /(?s:.*)/ {json.dumps(marker)}", f"{rule.upper()}: /(?s:.+)/"]

    def _answer(self, structure: Structure, form: CallForm) -> list[str]:
        def literal(text: str) -> str:
            return self._literal(text, form.markers)

        rules = [] if structure.schema is None else [f"document: {_json(structure.schema)}"]
        if not structure.callable:
            return ["answer: document", *rules]
        for index, (name, parameters) in enumerate(structure.callable.items()):
            head = literal(form.before + name + form.between)
            rules += [f"call{index}: {head} arguments{index} {literal(form.after)}"]
            rules += [f"arguments{index}: {_json(parameters)}"]
        more = f"({literal(form.separator)} call)*" if structure.parallel and form.separator else ""
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(structure.callable))))
        rules.append(f"calls: {literal(form.lead)} call {more} {literal(form.closer)}")
        tag = self._special(form.markers[0])  # A form without an opener may still begin with its marker.
        opened = f"{literal(form.opener) or (f'{tag}?' if tag else '')} calls"
        if structure.must_call:
            return [f"answer: {opened}", *rules]
        if structure.schema is not None:
            return [f"answer: {opened} | document", *rules]
        if not form.opener:
            return [f"answer: {opened} | PROSE?", *rules]
        return ["answer: preface calls | PREFACE?", *self._until("preface", form.opener), *rules]

    def compile(self, structure: Structure, form: CallForm, thinking: Thinking) -> LLMatcher:
        start = {
            "no": "answer",
            "may": f"({self._literal(THINK, [THINK])} thought SPACE?)? answer",
            "has begun": "thought SPACE? answer",
        }[thinking]
        rules = [f"start: {start}", *self._until("thought", END_THINK), *self._answer(structure, form), *TERMINALS]
        return self._compiled("\n".join(rules)).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        def start() -> LLMatcher:
            matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            if not matcher.is_error():
                matcher.compute_bitmask()  # Some schemas fail only now.
            return matcher

        with ThreadPoolExecutor(1) as pool:
            with _stack_lock:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    started = pool.submit(start)
                finally:
                    threading.stack_size(usual)
            matcher = started.result()
        if matcher.is_error():
            reason = re.sub(r"^at \S+: ", "", first_line(ValueError(matcher.get_error())))
            raise DrafttreeError(
                f"The schema cannot be enforced ({reason:.300}); simplify response_format or the tools' parameters."
            )
        return matcher
