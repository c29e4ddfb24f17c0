"""The work for one body: its prompts, the engine's requests for them, and the answer that they add up to."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.engine.intake import Prepared
from drafttree.engine.loop import RequestGroup
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError
from drafttree.params import Stats
from drafttree.runtime import Runtime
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

    def __init__(
        self, runtime: Runtime, defaults: Defaults, body: Body, model: str, group: RequestGroup, cancel: threading.Event
    ) -> None:
        """Prepares the prompts, which may take long. Setting `cancel` ends that."""
        params = body.params(defaults.params)
        options = {**(defaults.template or {}), **body.template_options()}
        self._intake = runtime.intake
        self._body = body
        self._group = group
        self._prompts: list[Prepared] = []
        for prompt in body.prompts():
            predicted = self._prompts[0].predicted if self._prompts else None
            self._prompts.append(self._intake.prepare(prompt, params, defaults.speculation, options, cancel, predicted))
        self._writer = open_writer(body, self._prompts, runtime.tokenizer, model)
        self.has_logprobs = params.logprobs is not None

    @property
    def can_start(self) -> range:
        """The choices for which there is room now."""
        first = self._group.submitted
        return range(first, min(self._body.choices, first + self._body.slots - len(self._group)))

    def make_requests(self) -> list[Request]:
        """The requests for those choices, for the caller to submit to the group."""
        requests = []
        for index in self.can_start:
            prompt, choice = divmod(index, self._body.n or 1)
            uses_prefix_cache = self._body.cache_prompt is not False
            requests.append(self._intake.begin(self._prompts[prompt], choice, uses_prefix_cache=uses_prefix_cache))
        self._writer.requests += requests
        return requests

    def collect(self) -> Update | None:
        """What the engine has produced since the last call, if anything."""
        items = list(self._group.poll())
        payloads: list[bytes] = []
        finished = []
        for index, chunk in items:
            if isinstance(chunk, DrafttreeError):
                raise chunk
            payloads += map(encode_in_parts if self.has_logprobs else encode, self._writer.add(index, chunk))
            if chunk.result:
                finished.append(chunk.result.stats)
        return Update(payloads, finished) if items else None
