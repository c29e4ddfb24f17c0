"""Who guessed each token of an answer, for a client that asks."""

from collections.abc import Sequence
from typing import NamedTuple

from drafttree.engine.request import Request
from drafttree.params import Chunk
from drafttree.text.stream import TextStream
from drafttree.text.tokenizer import Tokenizer


class TokenOrigin(NamedTuple):
    id: int
    text: str  # The characters that the token finishes. An end token has none.
    origin: str  # As in a trace: "target", "draft model", "retrieval", ...


class TokenOrigins:
    """Follows a request that records its steps. It uses them up, so a long answer's trees do not pile up."""

    def __init__(self, request: Request, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        """`context` is the text that the answer continues, if any."""
        assert request.drafting.steps is not None
        self._steps = request.drafting.steps
        self._end_tokens = request.sampler.end_tokens
        self._text = TextStream(tokenizer, context=context, skip_special_tokens=False)

    def take(self, chunk: Chunk) -> list[TokenOrigin]:
        """The tokens of the request's next chunk, which is what one step emitted."""
        step = self._steps.pop(0)
        tokens = []
        for count, (token, origin) in enumerate(zip(chunk.token_ids, step.origins, strict=True), 1):
            if token not in self._end_tokens:
                self._text.add(token)
            is_last = chunk.result is not None and count == len(chunk.token_ids)
            tokens.append(TokenOrigin(token, self._text.release(final=is_last), origin))
        return tokens
