"""Grows the trees of a step, with one pass of the drafter serving all requests."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.drafters.draft import Draft, Growth
from drafttree.drafters.model import DraftModel
from drafttree.engine.controller import Controller, Prices
from drafttree.engine.request import Request
from drafttree.sampling.verify import Scored
from drafttree.tree import ROOT


class Proposal(NamedTuple):
    draft: Draft
    nodes: list[int]  # Those to verify: the root first, and parents before children.


class Speculator:
    def __init__(self, drafter: DraftModel | None, controller: Controller) -> None:
        self.drafter = drafter
        self.controller = controller

    def propose(self, requests: Sequence[Request]) -> dict[Request, Proposal]:
        if not requests:
            return {}
        start = time.perf_counter()
        context = sum(len(request.tokens) for request in requests) / len(requests)
        prices = self.controller.prices(len(requests), context, frozenset(r.method.odds for r in requests))
        drafts = [self._begin(request, prices) for request in requests]
        growing = [
            (request, draft, request.method.policy(draft))
            for request, draft in zip(requests, drafts, strict=True)
            if request.method.policy and draft.depth > 0
        ]
        prefill_seconds = self._grow(growing, context)

        seconds = time.perf_counter() - start - prefill_seconds
        chosen = self.controller.choose(prices, drafts, seconds)
        for request, draft, nodes in zip(requests, drafts, chosen, strict=True):
            request.stats.draft_seconds += seconds if request.method.policy else 0.0
            request.stats.draft_passes += draft.passes
            request.stats.drafted_tokens += len(nodes)
        return {r: Proposal(draft, [ROOT, *nodes]) for r, draft, nodes in zip(requests, drafts, chosen, strict=True)}

    def _begin(self, request: Request, prices: Prices) -> Draft:
        method, length = request.method, len(request.tokens)
        depth = min(method.depth, request.max_length - length - 1)  # The target adds one token of its own.
        reach = self.drafter.model.max_context - length + 1 if self.drafter else 0
        draft = Draft(request.sampler, method.budget, depth, reach, prices if method.odds else None)
        draft.backlog = length - 1 - (request.follower.state.length if request.follower else 0)
        return draft

    def _grow(self, growing: list[tuple[Request, Draft, Growth]], context: float) -> float:
        """Serves the policies until all are done. Returns the seconds that the drafter spent on prompts."""
        prefill_seconds = 0.0
        rows, start = 0, 0.0
        while True:
            asking = [(job, nodes) for job in growing if (nodes := next(job[2], None))]
            if rows and self.controller.drafter:  # A pass's cost includes what its policies do with the logits.
                self.controller.drafter.observe(rows, len(growing), context, time.perf_counter() - start)
            if not asking:
                return prefill_seconds
            assert self.drafter
            growing, jobs = [job for job, _ in asking], []
            for (request, draft, _), nodes in asking:
                follower = request.follower = request.follower or self.drafter.open(request.method.shortlist)
                seconds = 0.0 if draft.passes else self.drafter.catch_up(follower, draft)
                request.draft_prefill_seconds += seconds
                prefill_seconds += seconds
                jobs.append((follower, draft, nodes))
            start = time.perf_counter()
            rows = self.drafter.score(jobs)

    def observe(self, request: Request, draft: Draft, scored: Scored, tokens: Sequence[int]) -> None:
        """Tells the drafters what the target said."""
        if self.drafter and request.follower:
            self.drafter.keep(request.follower, draft.tree.follow(tokens[:-1]))
        for learner in (*request.method.sources, request.method.shortlist):
            if learner:
                learner.observe(scored, tokens)
        if request.method.odds:
            request.method.odds.observe(draft, tokens)

    def release(self, request: Request) -> None:
        if self.drafter and request.follower:
            self.drafter.free(request.follower)
        request.follower = None
