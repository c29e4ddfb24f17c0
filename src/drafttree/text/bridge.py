"""Translates between a target's tokens and those of a drafter with another tokenizer, by their bytes.

Here a token is always the target's, and a piece the drafter's.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from drafttree.text.tokenizer import Tokenizer

NO_TWIN = -1
LONGEST_PIECE = 64  # Bytes.


class Vocabulary:
    """A tokenizer's ids and their bytes, both ways."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """Only the ids below `size` have embeddings."""
        self.bytes = {id: spelling for id, spelling in tokenizer.byte_table().items() if id < size and spelling}
        # SentencePiece has a fallback for every byte, before its real tokens. Of two ids, the higher is the usual one.
        self.ids = {self.bytes[id]: id for id in sorted(self.bytes)}

    def longest_at(self, text: bytes, start: int = 0) -> int | None:
        """The id of the longest spelling at this place in a text."""
        ends = range(min(len(text), start + LONGEST_PIECE), start, -1)
        return next((self.ids[text[start:end]] for end in ends if text[start:end] in self.ids), None)


class Bridge:
    def __init__(self, target: Tokenizer, target_size: int, drafter: Tokenizer, drafter_size: int) -> None:
        self._drafter = drafter
        self._tokens = tokens = Vocabulary(target, target_size)
        self._pieces = pieces = Vocabulary(drafter, drafter_size)
        self._unknown = pieces.ids.get(b"?", 0)
        self._spellings: dict[int, tuple[int, ...]] = {}

        # For each token, the piece with the same bytes.
        self.twins = np.full(target_size, NO_TWIN, np.int32)
        for spelling in tokens.ids.keys() & pieces.ids.keys():
            self.twins[tokens.ids[spelling]] = pieces.ids[spelling]
        if drafter.end_token in pieces.bytes and target.end_token in tokens.bytes:
            self.twins[self.twins == drafter.end_token] = NO_TWIN
            self.twins[target.end_token] = drafter.end_token

        # Tokenizers cut whitespace in different places. Such a piece without a twin speaks for its first token.
        self.aliases = {
            piece: token
            for spelling, piece in pieces.ids.items()
            if spelling.isspace() and spelling not in tokens.ids and (token := tokens.longest_at(spelling)) is not None
        }

    def _spell_bytes(self, text: bytes) -> list[int]:
        """As the drafter's tokenizer would, or else piece by longest piece: the bytes may end inside a character."""
        with suppress(UnicodeDecodeError):
            pieces = self._drafter.encode(text.decode(), add_special_tokens=False)
            if b"".join(self._pieces.bytes.get(piece, b"") for piece in pieces) == text:
                return pieces
        pieces, start = [], 0
        while start < len(text):
            piece = self._pieces.longest_at(text, start)
            pieces.append(self._unknown if piece is None else piece)
            start += 1 if piece is None else len(self._pieces.bytes[piece])
        return pieces

    def spell(self, token: int) -> tuple[int, ...]:
        """A token's pieces. There is at least one."""
        if token not in self._spellings:
            text, twin = self._tokens.bytes.get(token, b""), int(self.twins[token])
            pieces = self._spell_bytes(text) if twin == NO_TWIN else [twin]
            if text.endswith(b"\n\n"):  # Some tokenizers part the last line break from the others, if a word follows.
                *before, word = self._spell_bytes(text + b"A")
                pieces = before if self._pieces.bytes.get(word) == b"A" else pieces
            self._spellings[token] = tuple(pieces or [self._unknown])
        return self._spellings[token]

    def follow(self, last_piece: int, token: int) -> tuple[int, ...]:
        """The pieces that replace a text's last one when a token follows it. An indent joins its line break."""
        first, *rest = self.spell(token)
        run = self._pieces.bytes.get(last_piece, b"?") + self._pieces.bytes.get(first, b"?")
        if run.isspace() and run.endswith(b" ") and run in self._pieces.ids:
            return self._pieces.ids[run], *rest
        return last_piece, first, *rest

    def spell_text(self, tokens: Sequence[int]) -> list[int]:
        pieces = list(self.spell(tokens[0]))
        for token in tokens[1:]:
            pieces[-1:] = self.follow(pieces[-1], token)
        return pieces

    def join(self, first: int, second: int) -> int | None:
        """The one token that spells two, which the target would say in their place."""
        spellings = self._tokens.bytes
        return (
            self._tokens.ids.get(spellings[first] + spellings[second]) if {first, second} <= spellings.keys() else None
        )
