"""The work for one spec: its prompts, the engine's requests for them, and the deltas that they produce."""

import dataclasses
import threading
from collections.abc import Iterable, Sequence
from functools import cache

from drafttree.engine.intake import Prepared
from drafttree.engine.loop import RequestGroup
from drafttree.engine.request import Request
from drafttree.errors import Cancelled, DrafttreeError
from drafttree.params import Chunk, Result, Speculation
from drafttree.runtime import Runtime
from drafttree.server.gaps import LineLimits, gap_params, gap_prompt
from drafttree.server.service import Accepted, Delta, ScoredToken, Spec
from drafttree.server.settings import Defaults
from drafttree.server.token_origins import TokenOrigins

CUT = "The text does not fit the context; the first of input_extra, or what is furthest from the gap, is left out."


class Job:
    """The choices of one spec. They enter the engine a few at a time, so that one spec cannot fill it."""

    def __init__(
        self, runtime: Runtime, defaults: Defaults, spec: Spec, group: RequestGroup, cancel: threading.Event
    ) -> None:
        """Prepares the prompts, which may take long. Setting `cancel` ends that."""
        params = spec.params(defaults.params)
        if spec.suffix is not None:
            params = gap_params(runtime, params)
        options = defaults.template_options(spec.template)
        speculation = defaults.speculation if spec.speculates else Speculation("plain")
        self._intake = runtime.intake
        self._tokenizer = runtime.tokenizer
        self._bytes = cache(runtime.tokenizer.token_bytes)
        self._spec = spec
        self._group = group
        self._requests: list[Request] = []  # One for each choice that has started.
        self._begun: set[int] = set()  # The choices that have had a delta.
        self._origins: dict[int, TokenOrigins] = {}  # By choice, if the spec returns them.
        self._prompts: list[Prepared] = []
        self._limits = LineLimits(spec.editor) if spec.editor else None  # An editor asks for one choice.
        is_cut = False
        for prompt in spec.prompts:
            if spec.suffix is not None:
                Cancelled.check(cancel)
                prompt, is_cut = gap_prompt(runtime, prompt, spec.suffix, spec.editor, params)
            predicted = self._prompts[0].predicted if self._prompts else None
            self._prompts.append(self._intake.prepare(prompt, params, speculation, options, cancel, predicted))
        self.has_logprobs = params.logprobs is not None
        self.accepted = Accepted(
            prompt_tokens=[len(prepared.tokens) for prepared in self._prompts],
            prompts=self._prompt_texts() if spec.returns_prompts else (),
            warnings=[*self._prompts[0].warnings, *([CUT] if is_cut else [])],
            is_cut=is_cut,
        )

    def _prompt_texts(self) -> list[str]:
        return [
            prompt if isinstance(prompt, str) else self._tokenizer.decode(prepared.tokens)
            for prompt, prepared in zip(self._spec.prompts, self._prompts, strict=True)
        ]

    @property
    def can_start(self) -> range:
        """The choices for which there is room now."""
        first = self._group.submitted
        return range(first, min(self._spec.choices, first + self._spec.slots - len(self._group)))

    def make_requests(self) -> list[Request]:
        """The requests for those choices, for the caller to submit to the group."""
        spec = self._spec
        requests = []
        for index in self.can_start:
            prompt, choice = divmod(index, spec.n)
            prepared = self._prompts[prompt]
            request = self._intake.begin(
                prepared, choice, uses_prefix_cache=spec.uses_prefix_cache, records_steps=spec.returns_token_origins
            )
            if spec.returns_token_origins:
                context = prepared.tokens if prepared.form.written else ()
                self._origins[index] = TokenOrigins(request, self._tokenizer, context)
            requests.append(request)
        self._requests += requests
        return requests

    def collect(self) -> list[Delta]:
        """What the engine has produced since the last call."""
        deltas = []
        for choice, chunk in list(self._group.poll()):
            if isinstance(chunk, DrafttreeError):
                raise chunk
            deltas.append(self._within_limits(self._delta(choice, chunk)))
        return deltas

    def _within_limits(self, delta: Delta) -> Delta:
        if not self._limits:
            return delta
        text, result = self._limits.cut(delta.text), delta.result
        if self._limits.is_reached:
            self._requests[delta.choice].wind_up()
            result = result and dataclasses.replace(result, finish_reason="length")
        return delta._replace(text=text, result=result)

    def _delta(self, choice: int, chunk: Chunk) -> Delta:
        request = self._requests[choice]
        delta = Delta(choice, chunk.events, chunk.text)
        if chunk.logprobs is not None:
            rows = zip(chunk.token_ids, chunk.logprobs, chunk.top_logprobs or (), strict=True)
            delta = delta._replace(scored=self._scored(row for row in rows if row[0] not in request.sampler.end_tokens))
        if choice in self._origins:
            delta = delta._replace(token_origins=self._origins[choice].take(chunk))
        if choice not in self._begun:
            self._begun.add(choice)
            delta = delta._replace(scored_prompt=self._scored_prompt(request))
        if chunk.result:
            result = dataclasses.replace(
                chunk.result, logprobs=None, top_logprobs=None, prompt_logprobs=None, prompt_top_logprobs=None
            )
            delta = delta._replace(result=result, reasoning_tokens=self._count_reasoning(result))
        return delta

    def _scored(self, rows: Iterable[tuple[int, float | None, dict[int, float]]]) -> list[ScoredToken]:
        special = self._tokenizer.special_tokens
        return [
            ScoredToken(self._bytes(token), token in special, logprob, [(self._bytes(t), p) for t, p in top.items()])
            for token, logprob, top in rows
        ]

    def _scored_prompt(self, request: Request) -> Sequence[ScoredToken]:
        scores = request.output.prompt_logprobs
        if scores.logprobs is None or scores.top_logprobs is None:
            return ()
        return self._scored(zip(request.prompt, [None, *scores.logprobs], [{}, *scores.top_logprobs], strict=True))

    def _count_reasoning(self, result: Result) -> int:
        """Tokenizes the reasoning again, which may differ a little from how the model wrote it."""
        if not result.reasoning:
            return 0
        return min(len(result.token_ids), len(self._tokenizer.encode(result.reasoning, add_special_tokens=False)))
