"""Fill-in-the-middle: the prompt from which a code model writes what belongs between a prefix and a suffix."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drafttree.text.tokenizer import Tokenizer

# The markers before the prefix, before the suffix and before the answer.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]")  # Codestral's. Its answer goes straight on from the prefix.
DECLARED = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # GGUF's roles, new and old.
REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>")
FILE_SEPARATOR = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
ENDS = ("<|endoftext|>", "<|end_of_text|>", "\u2581<EOT>", "<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>")

TOKEN_CHARACTERS = 32  # Code has fewer for each token, so what lies further from the gap is not even tokenized.
SUFFIX_FRACTION = 0.25  # Of the room, if both sides must be cut.
ANCHOR = "\u263a"  # No token spans it and the next character.


class Snippet(NamedTuple):
    """A part of another file, for context."""

    name: str
    text: str


class InfillPrompt(NamedTuple):
    tokens: list[int]
    is_cut: bool  # Whether some of the text had no room.


@dataclass(frozen=True)
class Infill:
    """One model's way to ask for the middle."""

    tokenizer: Tokenizer
    prefix: int
    suffix: int
    middle: int | None  # None if the suffix comes first.
    repository: int | None
    separator: int | None
    end_tokens: frozenset[int]  # All markers, and the ends of a document. A chat model's own end may be another.

    def _pieces(self, text: str, begins_file: bool = False) -> list[int]:
        """Only a file's beginning gets the space that SentencePiece puts before a text."""
        encode = self.tokenizer.encode_as_text
        anchor = encode(ANCHOR)
        if begins_file or not self.tokenizer.token_bytes(anchor[0]).startswith(b" "):
            return encode(text)
        return encode(ANCHOR + text)[len(anchor) :]

    def _encode(self, text: str, begins_file: bool = False) -> list[int]:
        """A marker's spelling stays text, even if the tokenizer does not know it for a control token."""
        tokens = self._pieces(text, begins_file)
        spelled = {}
        for marker in self.end_tokens.intersection(tokens):
            spelling = self.tokenizer.token_bytes(marker).decode(errors="replace")
            spelled[marker] = [piece for character in spelling for piece in self._pieces(character)]
        return [piece for token in tokens for piece in spelled.get(token, (token,))]

    def _context(self, snippets: Sequence[Snippet], room: int) -> tuple[list[int], bool]:
        """As many of the last snippets as fit, and whether any did not."""
        opening: list[int] = []
        separator: list[int] = []
        closing: list[int] = []
        if self.separator is not None:
            opening = [] if self.repository is None else [self.repository, *self._encode("project\n")]
            separator = [self.separator]
            closing = [self.separator, *self._encode("file\n")]
        room -= len(opening) + len(closing)
        parts: list[list[int]] = []
        for name, text in reversed(snippets):
            if len(name) + len(text) > TOKEN_CHARACTERS * room:
                break
            part = separator + self._encode(f"{name}\n{text}" if separator else f"{name}\n{text}\n")
            room -= len(part)
            if room < 0:
                break
            parts.append(part)
        tokens = [token for part in reversed(parts) for token in part]
        return [*opening, *tokens, *closing] if parts else [], len(parts) < len(snippets)

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet], most_tokens: int) -> InfillPrompt:
        """Where there is no room, the first snippets go, and then what is furthest from the gap."""
        start, _ = self.tokenizer.added_around
        room = max(0, most_tokens - len(start) - (2 if self.middle is None else 3))
        characters = TOKEN_CHARACTERS * room
        before = self._encode(prefix[max(0, len(prefix) - characters) :], begins_file=True)
        after = self._encode(suffix[:characters])
        is_cut = max(len(prefix), len(suffix)) > characters or len(before) + len(after) > room
        after = after[: max(int(SUFFIX_FRACTION * room), room - len(before))]
        before = before[max(0, len(before) + len(after) - room) :]

        context, lacks_snippets = self._context(snippets, room - len(before) - len(after))
        if self.separator is None:  # The model knows only single files, so the snippets open this one.
            context, before = [], context + before
        if self.middle is None:
            gap = [self.suffix, *after, self.prefix, *before]
        else:
            gap = [self.prefix, *before, self.suffix, *after, self.middle]
        return InfillPrompt([*start, *context, *gap], is_cut or lacks_snippets)


def find_infill(tokenizer: Tokenizer, declared: Mapping[str, int], vocab_size: int) -> Infill | None:
    """None if the model has no such markers. `declared` has the ids that a GGUF file gives to roles."""

    def ids(spellings: Iterable[str]) -> list[int]:
        return [token for token in map(tokenizer.token_id, spellings) if token is not None and token < vocab_size]

    candidates = [(ids(spellings), len(spellings)) for spellings in (*MARKERS, SUFFIX_FIRST)]
    candidates += [([declared[role] for role in roles if role in declared], len(roles)) for roles in DECLARED]
    markers = next((found for found, needed in candidates if len(found) == needed), None)
    if markers is None:
        return None
    repository = declared.get("fim_rep", next(iter(ids(REPOSITORY)), None))
    separator = declared.get("fim_sep", next(iter(ids(FILE_SEPARATOR)), None))
    ends = frozenset(token for token in (*markers, repository, separator, *ids(ENDS)) if token is not None)
    middle = markers[2] if len(markers) > 2 else None
    return Infill(tokenizer, markers[0], markers[1], middle, repository, separator, ends)
