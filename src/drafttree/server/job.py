"""The work for one body: its prompts, the engine's requests for them, and the answer that they add up to."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError
from drafttree.llm import LLM, runtime_of
from drafttree.params import Stats
from drafttree.server.bodies import Body
from drafttree.server.encoding import encode, encode_in_parts
from drafttree.server.failure import Failure
from drafttree.server.responses import open_writer
from drafttree.server.settings import Defaults


class Update(NamedTuple):
    """The first one is empty, and says that the request was accepted. A failure is the last."""

    payloads: Sequence[bytes] = ()  # JSON.
    finished: Sequence[Stats] = ()
    failure: Failure | None = None


class Job:
    """The choices of one body. They enter the engine a few at a time, so that one body cannot fill it."""

    def __init__(self, llm: LLM, defaults: Defaults, body: Body, model: str, cancel: threading.Event) -> None:
        params, options = body.params(defaults.params), {**(defaults.template or {}), **body.template_options()}
        self._intake, self._body, self._cancel = runtime_of(llm).intake, body, cancel
        self._prompts = [
            self._intake.prepare(prompt, params, defaults.speculation, options, cancel) for prompt in body.prompts()
        ]
        self._answer = open_writer(body, self._prompts, runtime_of(llm).tokenizer, model)
        self.has_logprobs = params.logprobs is not None
        self.running: dict[int, Request] = {}

    @property
    def has_more(self) -> bool:
        return len(self._answer.requests) < self._body.choices

    def start_more(self) -> list[Request]:
        started = []
        while self.has_more and len(self.running) < self._body.slots and not self._cancel.is_set():
            index = len(self._answer.requests)
            prompt, choice = divmod(index, self._body.n or 1)
            request = self.running[index] = self._intake.begin(self._prompts[prompt], choice)
            request.reuses = self._body.cache_prompt is not False
            self._answer.requests.append(request)
            started.append(request)
        return started

    def collect(self) -> Update | None:
        """What the engine has produced since the last call, if anything."""
        payloads: list[bytes] = []
        finished, fresh = [], False
        for index, request in list(self.running.items()):
            while request.outbox:
                chunk, fresh = request.outbox.popleft(), True
                if isinstance(chunk, DrafttreeError):
                    raise chunk
                payloads += map(encode_in_parts if self.has_logprobs else encode, self._answer.add(index, chunk))
                if chunk.result:
                    finished.append(chunk.result.stats)
                    del self.running[index]
        return Update(payloads, finished) if fresh else None

    def close(self) -> None:
        for request in self.running.copy().values():
            request.closed = True
