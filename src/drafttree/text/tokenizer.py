"""A checkpoint's tokenizer, with its chat template."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from drafttree.errors import DrafttreeError
from drafttree.text.control_tokens import ControlTokens
from drafttree.text.forms.reasoning import REASONING_FORMS
from drafttree.text.messages import Message, normalized
from drafttree.text.template import ChatTemplate

LONG_TEXT = 20_000  # Characters.
CUT_TOKENS = 16  # More than cutting a text in two adds to its tokens.
REASONING_MARKERS = tuple(marker for form in REASONING_FORMS for marker in form.markers)

# Byte-level BPE spells a printable byte as itself, and numbers the others from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
BYTE_LEVEL |= {chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DrafttreeError(
            f"The prompt has the invalid character {text[error.start]!r} at {error.start}; give valid UTF-8 text."
        ) from error


class Tokenizer:
    def __init__(
        self,
        core: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        template: str | None,
        tool_template: str | None = None,
        response_template: Any = None,
    ) -> None:
        core.no_truncation()
        core.no_padding()
        self._core = core
        self._named_tokens = special_tokens
        self.template = ChatTemplate(template, special_tokens, tool_template, response_template) if template else None
        self.end_token: int | None = core.token_to_id(special_tokens.get("eos_token", ""))

    def use_template(self, source: str) -> None:
        """Replaces the checkpoint's templates, and with them its forms of calls and reasoning."""
        self.template = ChatTemplate(source, self._named_tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        if len(text) > LONG_TEXT:  # This call gives up the GIL, so that steps go on meanwhile.
            encoding = self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        else:
            encoding = self._core.encode(text, add_special_tokens=add_special_tokens)
        tokens = list(encoding.ids)
        # A text that spells the start token itself does not get a second one.
        doubled = len(tokens) > 1 and tokens[0] == tokens[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return tokens[1:] if doubled else tokens

    def count_up(self, text: str) -> Iterator[int]:
        """Rising lower bounds on a text's tokens. Encoding it whole would take 150 times its size in memory."""
        count = 0
        for start in range(0, len(text), LONG_TEXT):
            piece = text[start : start + LONG_TEXT].encode(errors="replace").decode()
            count += len(self._core.encode_batch_fast([piece], add_special_tokens=False)[0]) - CUT_TOKENS
            yield count

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._core)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        tools: Sequence[Message] = (),
        parse_special: bool = False,
        cancel: threading.Event | None = None,
    ) -> str:
        """A chat's text, for `encode_rendered`. Unless `parse_special`, only the template can write a control token."""
        if self.template is None:
            raise DrafttreeError("This model has no chat template; give the prompt as a string, or use a chat model.")
        if not parse_special:
            reasoning = self.template.reasoning
            markers = (*(reasoning.markers if reasoning else REASONING_MARKERS), *self.template.form.message_markers)
            hide = self._controls.hide

            def hidden(turn: Message) -> Message:
                """The content of the assistant's turns holds the markers that it wrote itself."""
                content = hide(turn["content"], markers if turn["role"] == "assistant" else ())
                return {**hide({**turn, "content": ""}), "content": content}

            try:
                messages = list(map(hidden, normalized(messages)))
                options = {
                    name: value if str(name).endswith("_token") else hide(value) for name, value in options.items()
                }
            except RecursionError:
                raise DrafttreeError("The messages nest too deeply; flatten their fields and arguments.") from None
            tools = hide(tools)
        return self.template.render(messages, options, tools, cancel)

    def readable(self, rendered: str) -> str:
        """What a rendered chat says."""
        return self._controls.reveal(rendered)

    def encode_rendered(self, rendered: str) -> list[int]:
        if not self._controls.hides_any(rendered):
            return self.encode(rendered, add_special_tokens=False)
        _check_unicode(rendered)
        return self._controls.encode(rendered)

    def encode_as_text(self, text: str) -> list[int]:
        """Without special tokens: none is added, and one that the text spells stays text."""
        return self.encode_rendered(self._controls.hide(text))

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and after it."""
        tokens, bare = self.encode("a"), self.encode("a", add_special_tokens=False)
        start = next(index for index in range(len(tokens) + 1) if tokens[index : index + len(bare)] == bare)
        return tokens[:start], tokens[start + len(bare) :]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], tools: Sequence[Message] = ()
    ) -> list[int]:
        return self.encode_rendered(self.render_chat(messages, options, tools))

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._core.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. It may be a part of a character."""
        before = self.decode([self._anchor])
        text = self.decode([self._anchor, token], skip_special_tokens=False)[len(before) :]
        piece = self._core.id_to_token(token) or ""
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(BYTE_LEVEL.get(character, ord("?")) for character in piece)

    def byte_table(self) -> dict[int, bytes]:
        """`token_bytes` for the whole vocabulary, and far quicker. It knows byte-level BPE and SentencePiece."""
        pieces = self._core.get_vocab(with_added_tokens=False)
        if "ByteLevel" in repr(self._core.decoder):
            as_latin = {ord(character): byte for character, byte in BYTE_LEVEL.items()}
            table = {id: piece.translate(as_latin).encode("latin-1", "replace") for piece, id in pieces.items()}
        else:
            table = {id: piece.replace("\u2581", " ").encode() for piece, id in pieces.items()}
            table |= {pieces[name]: bytes([byte]) for byte in range(256) if (name := f"<0x{byte:02X}>") in pieces}
        return table | {id: token.content.encode() for id, token in self._core.get_added_tokens_decoder().items()}

    @cached_property
    def _anchor(self) -> int:
        return self.encode("a", add_special_tokens=False)[-1]

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """Those that `decode` skips, with their spellings."""
        return {id: token.content for id, token in self._core.get_added_tokens_decoder().items() if token.special}

    def piece(self, token: int) -> str:
        """How the vocabulary spells a token."""
        return str(self._core.id_to_token(token) or "")

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._core.token_to_id(piece)
        return token

    @property
    def size(self) -> int:
        return int(max(self._core.get_vocab().values())) + 1

    def to_json(self) -> str:
        return str(self._core.to_str())

    def added_tokens(self) -> list[int]:
        return sorted(self._core.get_added_tokens_decoder())

    def fingerprint(self) -> str:
        """Identifies what the ids mean. Stored files hold it, so it must never change."""
        vocabulary = sorted(self._core.get_vocab(with_added_tokens=False).items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()

    def difference(self, other: "Tokenizer") -> str | None:
        """Names an id that means different things. Added tokens may differ, as they do within a family."""
        vocabularies = [side._core.get_vocab(with_added_tokens=False) for side in (self, other)]
        if vocabularies[0] == vocabularies[1]:
            return None
        ours, theirs = ({id: token for token, id in vocabulary.items()} for vocabulary in vocabularies)
        added = {*self.added_tokens(), *other.added_tokens()}
        differing = {id for id, _ in ours.items() ^ theirs.items()} - added
        if not differing:
            return None
        first = min(differing)
        return f"token {first} is {ours.get(first)!r} in one and {theirs.get(first)!r} in the other"
