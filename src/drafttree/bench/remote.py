"""Another engine's OpenAI-compatible server, timed from the outside."""

import dataclasses
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.prompts import Entry
from drafttree.params import Prompt, Result, SamplingParams, Stats

PATIENCE_SECONDS = 900  # Between two pieces of an answer. A long prompt on a CPU takes minutes.
MOST_BYTES = 1 << 24  # The longest line that is read from a server.

# Fields beyond the standard ones are sent only when they would change something: at neither their default nor these.
IDLE = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
NOT_SENT = ("logprobs", "prompt_logprobs")  # Each route spells them differently, and no benchmark reads them.
STANDARD = ("temperature", "top_p", "seed", "max_tokens", "stop", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclasses.dataclass(frozen=True)
class Server:
    url: str
    key: str | None = dataclasses.field(default=None, repr=False)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Added to every request.

    def connect(self) -> "Server":
        """Checks that it answers, and finds the name of its model unless one was given."""
        if not self.url.startswith(("http://", "https://")):
            raise DrafttreeError(f"--against is {self.url!r}; give a URL such as http://127.0.0.1:8080/v1.")
        if "model" in self.fields:
            return self
        listing = b"".join(self._lines("models"))
        try:
            return dataclasses.replace(self, fields={**self.fields, "model": json.loads(listing)["data"][0]["id"]})
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DrafttreeError(
                f'{self.url} lists no model; check the URL, or name one with --against-fields \'{{"model": "NAME"}}\'.'
            ) from error

    def _lines(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        try:
            base = self.url.rstrip("/") + ("" if urlsplit(self.url).path.strip("/") else "/v1")
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(f"{base}/{route}", data, {"Content-Type": "application/json"})
            if self.key:
                request.add_unredirected_header("Authorization", f"Bearer {self.key.strip()}")
            local = urlsplit(base).hostname in ("127.0.0.1", "localhost", "::1")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
            with opener.open(request, timeout=PATIENCE_SECONDS) as response:
                yield from iter(lambda: response.readline(MOST_BYTES), b"")
        except urllib.error.HTTPError as error:
            remedy = "give its key with --against-key" if error.code in (401, 403) else "check the URL and its log"
            detail = " ".join(error.read(300).decode(errors="replace").split())
            raise DrafttreeError(f"{self.url} answered {error.code} to /{route} ({detail}); {remedy}.") from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise DrafttreeError(
                f"Cannot talk to {self.url} ({first_line(error)}); check the URL, and that the server is running."
            ) from error

    def _body(self, params: SamplingParams) -> dict[str, Any]:
        body = {name: getattr(params, name) for name in STANDARD}
        for field in dataclasses.fields(params):
            value = getattr(params, field.name)
            if field.name not in NOT_SENT and value not in (field.default, IDLE.get(field.name)):
                body[field.name] = value
        body["prediction"] = {"type": "content", "content": params.prediction} if params.prediction else None
        schema = params.response_format
        if schema is not None and schema.get("type") not in ("text", "json_object", "json_schema"):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        if isinstance(params.tool_choice, str) and params.tool_choice not in ("auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "function": {"name": params.tool_choice}}
        body = {name: value for name, value in body.items() if value not in (None, (), [], {})}
        return {**body, **self.fields, "stream": True, "stream_options": {"include_usage": True}}

    def answer(self, entry: Entry, chats: bool, params: SamplingParams) -> Result:
        """Like `generate`, for a record of a prompt file with its own settings."""
        fields = dict(self.fields)
        if entry.template:
            fields["chat_template_kwargs"] = entry.template_kwargs(fields.get("chat_template_kwargs"))
        return dataclasses.replace(self, fields=fields).generate(entry.asked(chats), entry.params(params))

    def generate(self, prompt: Prompt, params: SamplingParams) -> Result:
        """Prefill ends with the first piece of the answer, and decoding with the last. There are no token ids."""
        chat = not isinstance(prompt, str) and isinstance(prompt[0], Mapping)
        route, key = ("chat/completions", "messages") if chat else ("completions", "prompt")
        text, reason = "", None
        usage: Any = {}
        times = [time.perf_counter()]
        for line in self._lines(route, {key: prompt, **self._body(params)}):
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            try:
                event = json.loads(line[5:])
                usage = event.get("usage") or usage
                for choice in event.get("choices", ()) if event.get("usage") else event["choices"]:
                    delta = choice.get("delta") or {}
                    piece = choice.get("text") or "".join(delta.get(k) or "" for k in ("reasoning_content", "content"))
                    has_output = piece or delta.get("reasoning") or delta.get("tool_calls")
                    if has_output or (choice.get("finish_reason") and not reason):
                        times.append(time.perf_counter())
                    text, reason = text + piece, reason or choice.get("finish_reason")
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise DrafttreeError(f"{self.url} sent {line!r:.200} in its answer; check its log.") from error
        counts = [usage.get(f"{part}_tokens") if isinstance(usage, dict) else None for part in ("prompt", "completion")]
        if not reason or not isinstance(counts[0], int) or not isinstance(counts[1], int):
            raise DrafttreeError(
                f"{self.url} did not stream a whole answer with its token counts; "
                "use a server that honours stream and stream_options.include_usage."
            )
        details = usage.get("prompt_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else 0
        stats = Stats(
            prompt_tokens=counts[0] - (cached if isinstance(cached, int) else 0),
            decode_tokens=max(0, counts[1] - 1),
            prefill_seconds=times[1] - times[0],
            decode_seconds=times[-1] - times[1],
        )
        return Result(
            text=text,
            token_ids=[],
            finish_reason="length" if reason == "length" else "stop",
            seed=params.seed or 0,
            logprobs=None,
            top_logprobs=None,
            stats=stats,
        )
