"""Grows the trees of a step, with one pass of the drafter serving all requests."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.backends.ops import Row
from drafttree.drafters.draft import Draft, Growth
from drafttree.drafters.model import DraftModel
from drafttree.engine.controller import Controller, Prices
from drafttree.engine.request import Request
from drafttree.tree import ROOT


class Proposal(NamedTuple):
    draft: Draft
    nodes: list[int]  # Those to verify: the root first, and parents before children.


class Growing(NamedTuple):
    request: Request
    draft: Draft
    growth: Growth
    nodes: list[int]  # Those that it waits to have scored.


def _resume(request: Request, draft: Draft, growth: Growth, rows: list[Row] | None) -> list[Growing]:
    try:
        return [Growing(request, draft, growth, next(growth) if rows is None else growth.send(rows))]
    except StopIteration:
        return []


class Speculator:
    def __init__(self, drafter: DraftModel | None, controller: Controller) -> None:
        self.drafter = drafter
        self.controller = controller

    def propose(self, requests: Sequence[Request]) -> dict[Request, Proposal]:
        if not requests:
            return {}
        start = time.perf_counter()
        context = sum(len(request.tokens) for request in requests) / len(requests)
        prices = self.controller.prices(len(requests), context)
        drafts = [self._begin(request, prices) for request in requests]
        growing: list[Growing] = []
        for request, draft in zip(requests, drafts, strict=True):
            if request.method.policy and draft.depth > 0:
                growing += _resume(request, draft, request.method.policy(draft), None)
        prefill_seconds = sum(self._catch_up(job) for job in growing)
        while growing:
            growing = self._draft_pass(growing, context)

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
        return Draft(request.sampler, method.budget, depth, reach, prices if method.odds else None)

    def _catch_up(self, job: Growing) -> float:
        assert self.drafter
        request = job.request
        request.follower = request.follower or self.drafter.open()
        seconds = self.drafter.catch_up(request.follower, job.draft)
        request.draft_prefill_seconds += seconds
        return seconds

    def _draft_pass(self, growing: list[Growing], context: float) -> list[Growing]:
        assert self.drafter and self.controller.drafter
        start = time.perf_counter()
        feeds = []
        for job in growing:
            assert job.request.follower
            feeds.append(self.drafter.feed(job.request.follower, job.draft, job.nodes))
        remaining = []
        for job, rows in zip(growing, self.drafter.score(feeds), strict=True):
            job.draft.expanded.update(job.nodes)
            job.draft.passes += 1
            remaining += _resume(job.request, job.draft, job.growth, rows)
        rows_run = sum(len(feed.tokens) for feed in feeds)
        self.controller.drafter.observe(rows_run, len(feeds), context, time.perf_counter() - start)
        return remaining

    def observe(self, request: Request, draft: Draft, tokens: Sequence[int]) -> None:
        """Tells the drafter what the target said."""
        if self.drafter and request.follower:
            self.drafter.keep(request.follower, draft.tree.follow(tokens[:-1]))
        if request.method.odds:
            request.method.odds.observe(draft, tokens)

    def release(self, request: Request) -> None:
        if self.drafter and request.follower:
            self.drafter.free(request.follower)
        request.follower = None
