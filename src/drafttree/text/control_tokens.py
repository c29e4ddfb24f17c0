"""Keeps a message's text from becoming control tokens, such as `<|im_end|>`, which would forge a turn.

A rendered chat does not show which of its characters the template wrote. So each such spelling in the messages is
hidden behind a run of digits, which every template passes on unchanged. Those still spelled out after rendering are
the template's own.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

# Some checkpoints do not mark the tokens of their turns as special. Gemma 4's have one bar, as in <|turn> and <turn|>.
LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<\|\w+>|<\w+\|>|<(start|end)_of_turn>")
ID_DIGITS = 7


def any_of(words: Iterable[str]) -> str:
    """A regex for the longest of these words. Shared starts are written once, so that it is quick for thousands."""
    options = []
    for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        rests = [word[1:] for word in group]
        options.append(re.escape(first) + (any_of(rests) if len(rests) > 1 else re.escape(rests[0])))
    return f"(?:{'|'.join(options)})" if options else "(?!)"


def _replace(regex: re.Pattern[str], text: str, table: Mapping[str, str], keep: Collection[str] = ()) -> str:
    """Replaces each match by its entry in the table. The regex is one group."""
    parts = regex.split(text)
    parts[1::2] = [found if found in keep else table.get(found, found) for found in parts[1::2]]
    return "".join(parts)


class ControlTokens:
    def __init__(self, core: tokenizers.Tokenizer) -> None:
        self._core, self._added = core, core.get_added_tokens_decoder()
        self.ids = {
            token.content: id
            for id, token in self._added.items()
            if token.content.strip() and (token.special or LOOKS_LIKE_CONTROL.fullmatch(token.content))
        }
        self._spelling = re.compile(f"({any_of(self.ids)})")
        # Random, so that no message holds them. They never reach the model.
        self._hidden_prefix, alias_prefix = (f"{secrets.randbelow(10**20):020}" for _ in range(2))
        self._hidden = re.compile(f"({self._hidden_prefix}[0-9]{{{ID_DIGITS}}})")
        self._placeholders = {text: f"{self._hidden_prefix}{id:0{ID_DIGITS}}" for text, id in self.ids.items()}
        self._spellings = {placeholder: text for text, placeholder in self._placeholders.items()}
        self._aliases = {text: f"{alias_prefix}{id:0{ID_DIGITS}}" for text, id in self.ids.items()}

    def hide(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of JSON data, with every spelling of a control token hidden, except those to keep."""
        if isinstance(value, str):
            return _replace(self._spelling, value, self._placeholders, keep)
        if isinstance(value, Mapping):
            return {self.hide(key, keep): self.hide(inner, keep) for key, inner in value.items()}
        return [self.hide(inner, keep) for inner in value] if isinstance(value, list | tuple) else value

    def hides_any(self, text: str) -> bool:
        return self._hidden_prefix in text

    def reveal(self, text: str) -> str:
        return _replace(self._hidden, text, self._spellings)

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer, which knows control tokens only by aliases, and the real ids of its added tokens.

        Encoding the pieces between control tokens one by one would not do: SentencePiece starts each with a space.
        """
        twin = tokenizers.Tokenizer(self._core.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(self._core, stage) is not None:
                setattr(twin, stage, getattr(self._core, stage))
        added = {}
        for id, token in self._added.items():
            content = self._aliases.get(token.content, token.content)
            normalized = token.normalized and token.content not in self.ids
            added[id] = tokenizers.AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)
        twin.add_tokens(list(added.values()))
        ids = {token.content: id for id, token in twin.get_added_tokens_decoder().items()}
        return twin, {ids[token.content]: id for id, token in added.items()}

    def encode(self, text: str) -> list[int]:
        """The tokens of a rendered chat, with what was hidden in it as ordinary text."""
        twin, real_ids = self._twin
        text = self.reveal(_replace(self._spelling, text, self._aliases))
        encoding = twin.encode_batch([text], add_special_tokens=False)[0]
        tokens = []
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id in real_ids:
                tokens.append(real_ids[id])
            elif self.ids.get(text[start:end]) == id:  # The vocabulary has the spelling as a piece, too.
                tokens += [piece.id for character in text[start:end] for piece in twin.model.tokenize(character)]
            else:
                tokens.append(id)
        return tokens
