"""Text from tokens, one token at a time."""

from collections.abc import Sequence

from drafttree.text.output_parser import OutputParser
from drafttree.text.stops import Stops
from drafttree.text.tokenizer import Tokenizer

UNFINISHED = "\ufffd"  # What a decoder prints for a character whose last bytes are still to come.
MOST_UNFINISHED = 3  # One character prints at most this many. Any before them stand for invalid bytes.
LONGEST_WINDOW, SHORTENED_WINDOW = 64, 16  # Tokens.
STAND_INS = range(0xD800, 0xE000)  # Lone surrogates, which no decoded text holds.


class Decoder:
    """Decodes in a short window, which starts with some tokens whose text is already known."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        """`context` is the text being continued. SentencePiece drops a first token's leading space without it."""
        self._decode = tokenizer.decode
        # The window must start on a character: a decoder with byte tokens gives up on a whole run that does not.
        endings = (list(context[-count:]) for count in range(4, 8))
        self._window = next((ending for ending in endings if not self._decode(ending).endswith(UNFINISHED)), [])
        self._known_tokens = len(self._window)
        self._known_characters = len(self._decode(self._window))

    def add(self, token: int) -> str:
        """The characters that this token finishes."""
        self._window.append(token)
        decoded, is_overlong = self._decode(self._window), len(self._window) > LONGEST_WINDOW
        end = len(decoded.rstrip(UNFINISHED))
        if is_overlong:
            end = max(end, len(decoded) - MOST_UNFINISHED)
        fresh = decoded[self._known_characters : end]
        self._known_characters += len(fresh)
        if is_overlong:
            pending = len(decoded) - self._known_characters
            self._window, self._known_tokens = self._window[-SHORTENED_WINDOW:], 0
            self._known_characters = len(self._decode(self._window)) - pending
        elif fresh and end == len(decoded):
            self._window = self._window[self._known_tokens :]
            self._known_tokens = len(self._window)
            self._known_characters = len(self._decode(self._window))
        return fresh

    def rest(self) -> str:
        return self._decode(self._window)[self._known_characters :]


class TextStream:
    """Holds back unfinished characters, and text that may be the start of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        markers: Sequence[str] = (),
        *,
        parser: OutputParser | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        """`markers` are shown even if they are special tokens. `parser`, a fresh one, tells which text is content."""
        self._decoder, self._special = Decoder(tokenizer, context), tokenizer.special_tokens
        self._shown = {id: text for id, text in self._special.items() if text in markers or not skip_special_tokens}

        # A special token that a stop string names leaves an invisible stand-in in the text, for that string to match.
        all_stops = "\0".join(stops)
        named = {id: text for id, text in self._special.items() if text in all_stops} if stops else {}
        stand_ins = dict(zip((id for id in named if id not in self._shown), map(chr, STAND_INS), strict=False))
        respelled = list(stops)
        for id, stand_in in stand_ins.items():
            respelled = [stop.replace(named[id], stand_in) for stop in respelled]
        self._shown |= stand_ins
        self._invisible = dict.fromkeys(map(ord, stand_ins.values()))

        self._as_given = dict(zip([*stops, *respelled], [*stops, *stops], strict=True))
        self._stops = Stops(list(self._as_given), [*markers, *named.values(), *stand_ins.values()], parser)
        self._text, self._released = "", 0
        self._may_stop = True
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def text(self) -> str:
        return self._text.translate(self._invisible)

    def add(self, token: int, may_stop: bool = True) -> None:
        self._text += self._shown.get(token, "") if token in self._special else self._decoder.add(token)
        self._may_stop = may_stop
        self._cut(final=False)

    def _cut(self, final: bool) -> None:
        found = self._stops.find(self._text, final)
        if found and self._may_stop:
            at, string = found
            self._text = self._text[:at]
            self.stop_string = self._as_given[string]

    def release(self, final: bool) -> str:
        """The text since the last release that can no longer change."""
        if final and not self.stopped:
            self._cut(final=True)
        if final and not self.stopped:
            self._text += self._decoder.rest()
        end = len(self._text) if final else self._stops.safe_end(self._text, self._released)
        start, self._released = self._released, end
        return self._text[start:end].translate(self._invisible)
