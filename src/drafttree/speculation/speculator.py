"""Grows the trees of a step, with one pass of the drafter serving all requests."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from drafttree.drafters.base import Drafter, DrafterStatus
from drafttree.engine.request import Request
from drafttree.models.base import Model
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.controller import Controller, StepCosts
from drafttree.speculation.control.costs import PassCost
from drafttree.speculation.draft import Draft, Growth
from drafttree.tree import ROOT

LONG_BACKLOG = 64  # A shorter one is not worth pricing in every step.


class Proposal(NamedTuple):
    draft: Draft
    nodes: list[int]  # Those to verify: the root first, and parents before children.


class Speculator:
    def __init__(self, target: Model, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.controller: Controller | None = None
        self._target = target
        self._resting = False
        self._learning_seconds = 0.0  # Since the last proposal.

    def _calibrated(self, requests: Sequence[Request]) -> Controller:
        """Costs are measured once, after the first token, which they would otherwise delay. That counts as prefill."""
        if not self.controller:
            start = time.perf_counter()
            drafter = PassCost.measure(self.drafter.model) if self.drafter else None
            self.controller = Controller(PassCost.measure(self._target), drafter)
            for request in requests:
                request.draft_prefill_seconds += time.perf_counter() - start
        return self.controller

    def propose(self, requests: Sequence[Request], prefill_rows: int) -> dict[Request, Proposal]:
        kinds = frozenset(request.method.odds and request.method.odds.shared for request in requests)
        self._resting = bool(self.controller and self.controller.goodput(len(requests), prefill_rows, kinds).rests())
        if not any(request.method.policy and not self._rests(request) for request in requests):
            return {request: Proposal(Draft(request.sampler), [ROOT]) for request in requests}
        controller = self._calibrated(requests)
        start = time.perf_counter()
        views = [self._view(request) for request in requests]
        context = sum(len(request.tokens) for request in requests) / len(requests)
        draft_context = sum(view.length for view in views) / len(requests)
        costs = controller.costs(len(requests), context, kinds, draft_context, prefill_rows)
        drafts = [self._begin(request, view, costs) for request, view in zip(requests, views, strict=True)]
        growing = [
            (request, draft, request.method.policy(draft))
            for request, draft in zip(requests, drafts, strict=True)
            if request.method.policy and draft.depth > 0
        ]
        prefill_seconds, reading_seconds = self._grow(growing, controller.drafter, draft_context)

        seconds = time.perf_counter() - start - prefill_seconds
        chosen = controller.choose(costs, drafts, seconds - reading_seconds + self._learning_seconds)
        self._learning_seconds = 0.0
        for request, draft, nodes in zip(requests, drafts, chosen, strict=True):
            request.stats.draft_seconds += seconds if request.method.policy else 0.0
            request.stats.draft_passes += draft.passes
            request.stats.drafted_tokens += len(nodes)
        return {r: Proposal(draft, [ROOT, *nodes]) for r, draft, nodes in zip(requests, drafts, chosen, strict=True)}

    def _rests(self, request: Request) -> bool:
        return self._resting and request.method.odds is not None

    def _view(self, request: Request) -> DrafterStatus:
        method = request.method
        if not self.drafter or not method.scores:
            return DrafterStatus()
        return self.drafter.view(self._draft_state(request), len(request.tokens), method.window)

    def _draft_state(self, request: Request) -> Any:
        method = request.method
        if self.drafter and not request.draft_state:
            request.draft_state = self.drafter.open(method.shortlist, request.reusable, request.prompt, method.window)
        return request.draft_state

    def open(self, request: Request) -> Sequence[int]:
        """What the target may take from its cache: not a token whose hidden state the drafter still needs."""
        if not (self.drafter and self.drafter.reads and request.method.scores):
            return request.reusable
        draft_state = request.reader = self._draft_state(request)
        return request.reusable[: draft_state.position]

    def _begin(self, request: Request, view: DrafterStatus, costs: StepCosts) -> Draft:
        method, remaining = request.method, request.max_length - len(request.tokens)
        if self._rests(request):
            return Draft(request.sampler)
        reach = view.reach
        if reach and method.odds and view.backlog > LONG_BACKLOG and costs.draft_pass_cost(view.backlog) > remaining:
            reach = 0  # The request would be over in the time that the drafter takes to read it.
        depth = min(method.depth, remaining - 1)  # The target adds one token of its own.
        draft = Draft(request.sampler, method.budget, depth, reach, costs if method.odds else None)
        draft.backlog, draft.single = view.backlog, bool(method.odds) and self._target.verifies == "chains"
        return draft

    def _grow(
        self, growing: list[tuple[Request, Draft, Growth]], cost: PassCost | None, context: float
    ) -> tuple[float, float]:
        """Serves the policies until all are done. Returns the drafter's seconds on prompts, and on other old text."""
        prefill_seconds = reading_seconds = 0.0
        rows, start = 0, 0.0
        while True:
            asking = [(job, nodes) for job in growing if (nodes := next(job[2], None))]
            if rows and cost:  # A pass's cost includes what its policies do with the logits.
                cost.observe(rows, len(growing), context, time.perf_counter() - start)
            if not asking:
                return prefill_seconds, reading_seconds
            assert self.drafter
            growing, jobs = [job for job, _ in asking], []
            for (request, draft, _), nodes in asking:
                draft_state = request.draft_state
                assert draft_state
                if not draft.passes:
                    start = time.perf_counter()
                    seconds = self.drafter.catch_up(draft_state, draft, request.method.window)
                    request.draft_prefill_seconds += seconds
                    prefill_seconds += seconds
                    reading_seconds += time.perf_counter() - start - seconds
                jobs.append((draft_state, draft, nodes))
            start = time.perf_counter()
            rows = self.drafter.score(jobs)

    def observe(self, request: Request, draft: Draft, scored: ScoredTree, tokens: Sequence[int]) -> None:
        """Tells the drafters what the target said."""
        if self.drafter and request.draft_state:
            self.drafter.keep(request.draft_state, draft.tree.follow(tokens[:-1]))
        if self._rests(request):
            return
        start = time.perf_counter()
        for learner in (*request.method.proposers, request.method.shortlist):
            if learner:
                learner.observe(scored, tokens)
        if request.method.odds:
            request.method.odds.observe(draft, tokens)
        if draft.costs:
            self._learning_seconds += time.perf_counter() - start

    def release(self, request: Request) -> None:
        if self.drafter and request.draft_state:
            self.drafter.free(request.draft_state)
        request.draft_state = None
