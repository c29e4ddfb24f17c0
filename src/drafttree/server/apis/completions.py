"""OpenAI's Completions API."""

import codecs
from collections.abc import Sequence
from typing import Any, Literal

from drafttree.params import Prompt
from drafttree.server.apis.choices import LEAST_LOGPROB, Alternatives, ChoicesBody, ChoicesWriter, token_name
from drafttree.server.failure import Failure
from drafttree.server.service import Accepted, Delta, ScoredToken, Spec
from drafttree.server.writer import Json, Writer

COMPLETION_TOKENS = 16  # OpenAI's default.
COLUMNS = ("tokens", "text_offset", "token_logprobs", "top_logprobs")


class CompletionBody(ChoicesBody):
    prompt: Any
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Alternatives | bool | None = None
    add_special_tokens: Literal[True] | None = None

    def _prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = list(self.prompt) if several else [self.prompt]
        for prompt in prompts:
            if not isinstance(prompt, str | list) or (isinstance(prompt, list) and dict in map(type, prompt)):
                raise Failure(400, f"prompt is {prompt!r:.80}; give text or token ids, or a list of either.", "prompt")
        return prompts

    def make_spec(self) -> Spec:
        """With max_tokens of 0, the one token that the prompt's pass yields is left out of the answer."""
        if self.echo and self.suffix:
            raise Failure(400, "echo cannot be combined with suffix; leave one of them out.", "echo")
        logprobs = None if self.logprobs is False else 0 if self.logprobs is True else self.logprobs
        fields = {
            "max_tokens": 1 if self.token_limit == 0 else None,
            "logprobs": logprobs,
            "prompt_logprobs": logprobs if self.echo else None,
        }
        return self.spec_of(
            self._prompts(),
            fields,
            n=self.n or 1,
            suffix=self.suffix or None,
            default_max_tokens=COMPLETION_TOKENS if self.token_limit is None else None,
            returns_prompts=True,
        )

    def writer(self, model: str, accepted: Accepted) -> Writer:
        return CompletionWriter(self, model, accepted)


class Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self, start: int) -> None:
        self._next, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> int:
        start, self._next = self._next, self._next + len(self._decoder.decode(data))
        return max(0, start)


def _row(token: ScoredToken, offsets: Offsets) -> tuple[Any, ...]:
    """One token's entry in each of the `COLUMNS`."""
    offset = offsets.add(b"" if token.is_special else token.data)
    if token.logprob is None:
        return token_name(token.data), offset, None, None
    candidates = (*token.alternatives, (token.data, token.logprob))
    alternatives = {token_name(data): max(LEAST_LOGPROB, logprob) for data, logprob in candidates}
    return token_name(token.data), offset, max(LEAST_LOGPROB, token.logprob), alternatives


class CompletionWriter(ChoicesWriter):
    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str, accepted: Accepted) -> None:
        super().__init__(body, model, accepted)
        self._echo = bool(body.echo)
        self._silent = body.token_limit == 0
        self._offsets = [Offsets(len(prompt)) for prompt in accepted.prompts for _ in range(self.spec.n)]

    @property
    def generated_tokens(self) -> int:
        return 0 if self._silent else super().generated_tokens

    def _prompt_rows(self, tokens: Sequence[ScoredToken], prompt: str) -> list[tuple[Any, ...]]:
        opening = next((token.data for token in tokens if not token.is_special), b"")
        has_added_space = opening.startswith(b" ") and not prompt.startswith(" ")  # By SentencePiece.
        offsets = Offsets(-1 if has_added_space else 0)
        return [_row(token, offsets) for token in tokens]

    def _choices(self, delta: Delta, is_first: bool) -> list[Json]:
        prompt = self.accepted.prompts[delta.choice // self.spec.n]
        echoes = self._echo and is_first
        logprobs = None
        if delta.scored is not None:
            rows = self._prompt_rows(delta.scored_prompt, prompt) if echoes else []
            if not self._silent:
                rows += [_row(token, self._offsets[delta.choice]) for token in delta.scored]
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(COLUMNS)}
        text = prompt if echoes else ""
        if not self._silent:
            text += delta.text
        reason = delta.result and ("length" if self._silent else delta.result.finish_reason)
        return [{"text": text, "logprobs": logprobs, "finish_reason": reason}]
