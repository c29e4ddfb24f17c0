"""Writes chunks and results as OpenAI's objects."""

import codecs
import secrets
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from drafttree.engine.intake import Prepared
from drafttree.engine.request import Request
from drafttree.params import Chunk, Result
from drafttree.server.bodies import Body, ChatBody, CompletionBody
from drafttree.text.tokenizer import Tokenizer

Json = dict[str, Any]
ScoredToken = tuple[int, float, dict[int, float]]  # A token, its logprob and the alternatives.

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ResponseWriter:
    """All choices of one request. A whole answer is written like a stream of one chunk per choice."""

    prefix = whole_kind = chunk_kind = ""

    def __init__(self, body: Body, prompts: Sequence[Prepared], tokenizer: Tokenizer, model: str) -> None:
        self.requests: list[Request] = []  # One for each choice that has started.
        self._tokenizer, self._choices = tokenizer, body.choices
        self._warnings = prompts[0].warnings
        self._bytes = cache(tokenizer.token_bytes)
        self._streams, self._n = bool(body.stream), body.n or 1
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._header = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._results: dict[int, Result] = {}

    def _choice(self, index: int, part: Chunk | Result, first: bool, result: Result | None) -> Json:
        raise NotImplementedError

    def _generated(self, result: Result) -> int:
        return len(result.token_ids)

    def _scored(self, index: int, part: Chunk | Result) -> list[ScoredToken]:
        """The tokens with their logprobs, without end tokens, which are not part of the text."""
        tokens = zip(part.token_ids, part.logprobs or (), part.top_logprobs or (), strict=True)
        return [scored for scored in tokens if scored[0] not in self.requests[index].sampler.end_tokens]

    def _write(self, index: int, part: Chunk | Result, result: Result | None) -> Json:
        choice = {"index": index, **self._choice(index, part, index not in self._begun, result)}
        self._begun.add(index)
        return (
            choice
            | ({"seed": result.seed} if result else {})
            | ({"relaxed": True} if result and result.relaxed else {})
        )

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """What to send for this chunk. After the last one, that includes the usage or the whole answer."""
        if chunk.result:
            self._results[index] = chunk.result
        done = len(self._results) == self._choices
        warned = {"warnings": self._warnings} if self._warnings and not self._begun else {}
        if self._streams:
            header = {**self._header, "object": self.chunk_kind, **({"usage": None} if self._streams_usage else {})}
            usage = [{**header, "choices": [], "usage": self._usage()}] if done and self._streams_usage else []
            return [{**header, **warned, "choices": [self._write(index, chunk, chunk.result)]}, *usage]
        if not done:
            return []
        choices = [self._write(index, result, result) for index, result in sorted(self._results.items())]
        return [{**self._header, "object": self.whole_kind, "choices": choices, "usage": self._usage(), **warned}]

    def _usage(self) -> Json:
        prompts = [result.stats for index, result in self._results.items() if index % self._n == 0]
        read, written = sum(stats.prompt_tokens for stats in prompts), sum(map(self._generated, self._results.values()))
        choices = [result.stats for result in self._results.values()]
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(stats.accepted_prediction_tokens for stats in choices),
                "rejected_prediction_tokens": sum(stats.rejected_prediction_tokens for stats in choices),
            },
        }


class ChatWriter(ResponseWriter):
    prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _token(self, token: int, logprob: float) -> Json:
        data = self._bytes(token)
        return {"token": _name(data), "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}

    def _choice(self, index: int, part: Chunk | Result, first: bool, result: Result | None) -> Json:
        calls = result.message.get("tool_calls", []) if result else []
        message: Json = {"role": "assistant"} if first else {}
        if part.content or first:
            message["content"] = None if calls and not part.content else part.content
        if part.reasoning:
            message["reasoning_content"] = part.reasoning
        if calls:
            message["tool_calls"] = [{"index": n, **call} if self._streams else call for n, call in enumerate(calls)]
        logprobs = None
        if part.logprobs is not None:
            content = [
                {**self._token(token, logprob), "top_logprobs": [self._token(*other) for other in top.items()]}
                for token, logprob, top in self._scored(index, part)
            ]
            logprobs = {"content": content}
        reason = result and ("tool_calls" if calls and result.finish_reason == "stop" else result.finish_reason)
        return {"delta" if self._streams else "message": message, "logprobs": logprobs, "finish_reason": reason}


class Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self, start: int) -> None:
        self._next, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> int:
        start, self._next = self._next, self._next + len(self._decoder.decode(data))
        return max(0, start)


class CompletionWriter(ResponseWriter):
    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, prompts: Sequence[Prepared], tokenizer: Tokenizer, model: str) -> None:
        super().__init__(body, prompts, tokenizer, model)
        self._echo, self._silent = bool(body.echo), body.token_limit == 0
        self._prompts = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prepared.tokens)
            for prompt, prepared in zip(body.prompts(), prompts, strict=True)
        ]
        self._offsets = [Offsets(len(prompt)) for prompt in self._prompts for _ in range(self._n)]

    def _generated(self, result: Result) -> int:
        return 0 if self._silent else len(result.token_ids)

    def _rows(self, tokens: Iterable[ScoredToken], offsets: Offsets) -> list[tuple[Any, ...]]:
        rows = []
        for token, logprob, top in tokens:
            data = self._bytes(token)
            alternatives = {_name(self._bytes(t)): max(LEAST_LOGPROB, p) for t, p in {**top, token: logprob}.items()}
            offset = offsets.add(b"" if token in self._tokenizer.special_tokens else data)
            rows.append((_name(data), offset, max(LEAST_LOGPROB, logprob), alternatives))
        return rows

    def _prompt_rows(self, request: Request, prompt: str) -> list[tuple[Any, ...]]:
        scores, tokens = request.output.prompt_logprobs, request.prompt
        tops: list[dict[int, float]] = [{}, *(scores.top_logprobs or ())]
        opening = next((self._bytes(token) for token in tokens if token not in self._tokenizer.special_tokens), b"")
        added = opening.startswith(b" ") and not prompt.startswith(" ")  # By SentencePiece.
        first, *rest = self._rows(zip(tokens, [0.0, *(scores.logprobs or ())], tops, strict=True), Offsets(-added))
        return [(*first[:2], None, None), *rest]  # Nothing comes before the first token to predict it.

    def _choice(self, index: int, part: Chunk | Result, first: bool, result: Result | None) -> Json:
        prompt, echoes, logprobs = self._prompts[index // self._n], self._echo and first, None
        if part.logprobs is not None:
            rows = self._prompt_rows(self.requests[index], prompt) if echoes else []
            rows += [] if self._silent else self._rows(self._scored(index, part), self._offsets[index])
            fields = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(fields)}
        text = prompt if echoes else ""
        if not self._silent:
            text += part.text
        reason = result and ("length" if self._silent else result.finish_reason)
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}


def open_writer(body: Body, prompts: Sequence[Prepared], tokenizer: Tokenizer, model: str) -> ResponseWriter:
    if isinstance(body, CompletionBody):
        return CompletionWriter(body, prompts, tokenizer, model)
    assert isinstance(body, ChatBody)
    return ChatWriter(body, prompts, tokenizer, model)
