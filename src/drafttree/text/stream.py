"""Text from tokens, one token at a time."""

from collections.abc import Sequence

from drafttree.text.tokenizer import Tokenizer

UNFINISHED = "\ufffd"  # What a decoder prints for a character whose last bytes are still to come.


class TextStream:
    """Holds back unfinished characters, and text that may be the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), context: Sequence[int] = (), markers: Sequence[str] = ()
    ) -> None:
        """`context` is the text being continued. SentencePiece drops a first token's leading space without it.

        `markers` are shown even if they are special tokens.
        """
        self._markers = {tokenizer.token_id(marker): marker for marker in markers}
        self._tokenizer = tokenizer
        self._stops = stops
        self.text = ""
        self.stopped = False
        self._released = 0
        # Tokens are decoded in a short window that starts with some whose text is already known.
        # It must start on a character: a decoder with byte tokens gives up on a whole run that does not.
        endings = (list(context[-count:]) for count in range(4, 8))
        self._window = next((ending for ending in endings if not tokenizer.decode(ending).endswith(UNFINISHED)), [])
        self._known_tokens = len(self._window)
        self._known_characters = len(tokenizer.decode(self._window))

    def _decode(self, token: int) -> str:
        if token in self._tokenizer.special_tokens:
            return ""
        self._window.append(token)
        decoded = self._tokenizer.decode(self._window)
        fresh = decoded.rstrip(UNFINISHED)[self._known_characters :]
        self._known_characters += len(fresh)
        if fresh and not decoded.endswith(UNFINISHED):
            self._window = self._window[self._known_tokens :]
            self._known_tokens = len(self._window)
            self._known_characters = len(self._tokenizer.decode(self._window))
        return fresh

    def add(self, token: int, may_stop: bool = True) -> None:
        before = len(self.text)
        self.text += self._decode(token)
        if token in self._markers and not self._tokenizer.decode([token]):
            self.text += self._markers[token]
        found = [self.text.find(stop, max(0, before - len(stop) + 1)) for stop in self._stops if may_stop]
        if starts := [start for start in found if start >= 0]:
            self.text = self.text[: min(starts)]
            self.stopped = True

    def release(self, final: bool) -> str:
        """The text since the last release that can no longer change."""
        if final and not self.stopped:
            self.text += self._tokenizer.decode(self._window)[self._known_characters :]
        end = len(self.text)
        if not final:
            starts = range(self._released, end)
            end = next((i for i in starts if any(stop.startswith(self.text[i:]) for stop in self._stops)), end)
        start, self._released = self._released, end
        return self.text[start:end]
