"""The engine's one door to speculation: it grows a step's trees, sizes them, and learns from how they fared."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from drafttree.drafters.base import AnyDrafter, DrafterContext, DrafterState, DrafterStatus, ScoreJob
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.errors import is_local_fault
from drafttree.models.base import Model, Network
from drafttree.speculation.control.controller import Controller
from drafttree.speculation.control.costs import PassCost, StepCosts, StepLoad
from drafttree.speculation.draft import Draft, DraftLimits, Growth
from drafttree.speculation.health import HeadHealth
from drafttree.speculation.steps import record_step
from drafttree.speculation.strategy import Drafting, Proposal, Verdict
from drafttree.tree import ROOT

LONG_BACKLOG = 64  # Unread tokens. Fewer are not worth pricing in every step.


@dataclass(eq=False)
class _Growing:
    """One request's draft, with the policy that is growing it."""

    request: Drafting
    draft: Draft
    growth: Growth
    sits_out: bool = False  # Its drafter is not ready, so it takes no part in this step.


@dataclass
class Proposals:
    """The outcome of drafting. A request that is in neither dict waits for its drafter, and skips this step."""

    made: dict[Drafting, Proposal] = field(default_factory=dict)
    faults: dict[Drafting, BaseException] = field(default_factory=dict)  # Raised by a request's own policy.


@dataclass
class _Queued:
    """A step's drafting, while the device may still be at it."""

    start: float
    load: StepLoad
    trees: list[_Growing]
    passes: list[tuple[int, int]] = field(default_factory=list)  # The rows and the requests of each draft pass.
    has_read_text: bool = False


class Speculator:
    def __init__(self, target: Model, drafter: AnyDrafter | None, drafter_name: str) -> None:
        self.drafter = drafter
        self.networks: list[Network] = [target, drafter.network] if drafter else [target]
        self.taps = drafter.taps if drafter else ()
        self.controller: Controller | None = None
        self._target = target
        self._health = HeadHealth(drafter_name) if drafter and drafter.needs_hidden else None
        self._backing_off = False  # Whether adaptive requests skip drafting in this step.
        self._learning_seconds = 0.0  # Spent in `learn` since the last proposals. It is a cost of drafting.
        self._reading_seconds = 0.0  # Spent in this step on text that the drafter had not read.
        self._pending = target.ops.pending
        self._queued: _Queued | None = None

    def open(self, request: Drafting, reusable: int) -> int:
        """Begins or resumes a request, whose first `reusable` tokens may come from the prefix cache.

        Returns how many the target may take from its cache: none whose hidden state the drafter still needs.
        """
        if self.drafter and request.strategy.uses_drafter and self.drafter.needs_hidden:
            request.needs_hidden = self.drafter.needs_hidden
            return self._open_state(request, reusable).cached_tokens
        return reusable

    def release(self, request: Drafting) -> None:
        if request.drafter_state:
            request.drafter_state.close()
        request.drafter_state = None
        request.needs_hidden = HiddenNeed.NONE

    def _open_state(self, request: Drafting, reusable: int) -> DrafterState:
        assert self.drafter
        sampler, strategy = request.sampler, request.strategy
        context = DrafterContext(
            sampler.tokens, sampler.prompt_length, reusable, strategy.shortlist, strategy.window, request.own_prompt
        )
        state: DrafterState = self.drafter.open(context)
        request.drafter_state = state
        return state

    def _state(self, request: Drafting) -> DrafterState:
        """A draft model's state is opened only once the request decodes, when more of its text may be cached."""
        if request.drafter_state:
            return request.drafter_state
        return self._open_state(request, len(request.sampler.tokens) - 1 if request.uses_prefix_cache else 0)

    def propose(self, requests: Sequence[Drafting], prefill_rows: int, drafter_prefill_rows: int) -> Proposals:
        """A tree for each decoding request.

        The target's pass will also have `prefill_rows` of prompts. The drafter may read `drafter_prefill_rows` of text.
        """
        self._queued = None
        # Steps with a drafter, without one, and with fixed methods differ in goodput. Their statistics tell them apart.
        mix = frozenset(request.strategy.acceptance and request.strategy.acceptance.overall for request in requests)
        if self.controller:
            goodput = self.controller.goodput(len(requests), prefill_rows, mix)
            self._backing_off = goodput.backing_off
            goodput.tick()
        if not any(map(self._drafts, requests)):
            return Proposals({request: request.empty_proposal() for request in requests})
        controller = self.controller or self._calibrate(requests)
        start = time.perf_counter()
        if self._pending is not None:
            self._pending.begin()

        statuses = [self._status(request) for request in requests]
        load = StepLoad(
            requests=len(requests),
            context=sum(len(request.sampler.tokens) for request in requests) / len(requests),
            draft_context=sum(status.context_tokens for status in statuses) / len(requests),
            prefill_rows=prefill_rows,
        )
        goodput = controller.goodput(len(requests), prefill_rows, mix)
        costs = controller.costs(load, goodput)
        trees = [self._begin(request, status, costs) for request, status in zip(requests, statuses, strict=True)]

        proposals = Proposals()
        queued = _Queued(start, load, trees)
        prefill_seconds = self._grow(queued, drafter_prefill_rows, proposals.faults)
        seconds = time.perf_counter() - start
        for request in filter(self._drafts, requests):
            request.stats.draft_seconds += seconds - prefill_seconds

        # Reading old text is paid once, so it does not count against what the next steps can expect.
        draft_seconds = seconds - self._reading_seconds + self._learning_seconds
        if self._pending:  # The host has run ahead of the device.
            self._pending.send()
            self._queued = queued
            draft_seconds = max(draft_seconds, sum(self._expected_seconds(queued)) + self._learning_seconds)
        self._learning_seconds = 0.0
        ready = [tree for tree in trees if not tree.sits_out and tree.request not in proposals.faults]
        chosen = controller.choose(costs, goodput, [tree.draft for tree in ready], draft_seconds)
        for tree, nodes in zip(ready, chosen, strict=True):
            tree.request.stats.draft_passes += tree.draft.passes
            tree.request.stats.drafted_tokens += len(nodes)
            proposals.made[tree.request] = Proposal(tree.draft, [ROOT, *nodes])
        return proposals

    def _expected_seconds(self, queued: _Queued) -> list[float]:
        assert self.controller and self.controller.drafter
        return [self.controller.drafter.seconds(*each, queued.load.draft_context) for each in queued.passes]

    def settle(self, pass_start: float) -> float:
        """Fills in the tokens of the trees that grew on the device, which by now has the target's pass to go on with.

        Returns how long the drafting went on after the host had begun that pass, at the time `pass_start`.
        """
        queued, self._queued = self._queued, None
        if not queued:
            return 0.0
        assert self._pending and self.controller and self.controller.drafter
        seconds = self._pending.wait()
        overlap = max(0.0, queued.start + seconds - pass_start)
        for tree in queued.trees:
            tree.draft.resolve(self._pending)
            if self._drafts(tree.request):
                tree.request.stats.draft_seconds += overlap
        if not queued.has_read_text:  # Only the passes' total is known, so each is taken to be as far off.
            expected = self._expected_seconds(queued)
            for each, own in zip(queued.passes, expected, strict=True):
                self.controller.drafter.observe(*each, queued.load.draft_context, own * seconds / sum(expected))
        return overlap

    def _drafts(self, request: Drafting) -> bool:
        return request.strategy.policy is not None and not (self._backing_off and request.strategy.adaptive)

    def _calibrate(self, requests: Sequence[Drafting]) -> Controller:
        """Times the passes. That is done once, after the first token so as not to delay it, and counts as prefill."""
        start = time.perf_counter()
        drafter = PassCost.measure(self.drafter.network) if self.drafter else None
        self.controller = Controller(PassCost.measure(self._target), drafter)
        for request in requests:
            request.prefill_seconds += time.perf_counter() - start
        return self.controller

    def _status(self, request: Drafting) -> DrafterStatus:
        return self._state(request).status() if self.drafter and request.strategy.uses_drafter else DrafterStatus()

    def _begin(self, request: Drafting, status: DrafterStatus, costs: StepCosts) -> _Growing:
        strategy = request.strategy
        remaining = request.max_length - len(request.sampler.tokens)
        depth = min(strategy.depth, remaining - 1)  # The bonus token comes on top.
        if not strategy.policy or not self._drafts(request):
            return _Growing(request, Draft(request.sampler), iter(()))

        # The drafter stays idle if the request would be over in the time that it takes to read the text.
        is_too_far_behind = (
            strategy.adaptive
            and status.unread_tokens > LONG_BACKLOG
            and costs.draft_pass_cost(status.unread_tokens) > remaining
        )
        is_idle = is_too_far_behind or (strategy.adaptive and not status.suits_text)
        limits = DraftLimits(
            budget=strategy.budget,
            depth=depth,
            max_scored_depth=0 if is_idle else status.max_scored_depth,
            unread_tokens=status.unread_tokens,
            is_serial=status.is_serial,
            one_shot=bool(self.drafter and self.drafter.one_shot),
            chain_only=strategy.adaptive and self._target.verifies == "chains",
            join=status.join,
            takes_placeholders=status.takes_placeholders and self._pending is not None,
        )
        draft = Draft(request.sampler, limits, costs if strategy.adaptive else None)
        return _Growing(request, draft, strategy.policy(draft) if depth > 0 else iter(()))

    def _grow(self, queued: _Queued, rows_to_read: int, faults: dict[Drafting, BaseException]) -> float:
        """Runs the policies to their ends, with one draft pass for all that ask. Returns the seconds on prompts."""
        assert self.controller
        asking = _resume(queued.trees, faults)
        asking, prefill_seconds = self._catch_up(queued, asking, rows_to_read)
        while asking:
            assert self.drafter and self.controller.drafter
            start = time.perf_counter()
            jobs = [ScoreJob(self._state(tree.request), tree.draft.tree, nodes) for tree, nodes in asking.items()]
            result = self.drafter.score(jobs)
            for (tree, nodes), logits in zip(asking.items(), result.logits, strict=True):
                tree.draft.add_logits(nodes, logits)
            asking = _resume(list(asking), faults)
            if result.rows and result.generations == 1:
                queued.passes.append((result.rows, len(jobs)))
                if not self._pending:  # The pass is done. Its cost includes what the policies do with its logits.
                    seconds = time.perf_counter() - start
                    self.controller.drafter.observe(result.rows, len(jobs), queued.load.draft_context, seconds)
        return prefill_seconds

    def _catch_up(
        self, queued: _Queued, asking: dict[_Growing, list[int]], max_rows: int
    ) -> tuple[dict[_Growing, list[int]], float]:
        """Has the drafter read `max_rows` of unread text. Returns those that are ready, and the seconds on prompts.

        A request that is not ready skips the step: a sampled tree's tokens must not depend on the batch. An adaptive
        one goes on with its proposers' guesses instead, if other requests are decoding anyway.
        """
        ready = {}
        prefill_seconds = self._reading_seconds = 0.0
        for tree, nodes in asking.items():
            start = time.perf_counter()
            result = self._state(tree.request).catch_up(max_rows)
            seconds = time.perf_counter() - start
            max_rows = max(0, max_rows - result.rows)
            self._reading_seconds += seconds
            queued.has_read_text |= result.rows > 0
            if result.is_prefill:
                tree.request.prefill_seconds += seconds
                prefill_seconds += seconds
            if result.is_ready:
                ready[tree] = nodes
            else:
                tree.sits_out = len(queued.trees) == 1 or not tree.request.strategy.adaptive
        return ready, prefill_seconds

    def commit(self, request: Drafting, path: Sequence[int], hidden: HiddenStates | None) -> None:
        """Tells the drafter which nodes the target kept, and gives it their hidden states."""
        if request.drafter_state:
            request.drafter_state.commit(path, hidden if request.needs_hidden else None)

    def learn(self, request: Drafting, proposal: Proposal, verdict: Verdict) -> None:
        """Tells the proposers and the statistics what the target said."""
        strategy, draft = request.strategy, proposal.draft
        request.stats.accepted_tokens += len(verdict.path) - 1
        if request.steps is not None:
            request.steps.append(record_step(draft, proposal.nodes, verdict.path, verdict.tokens))
        if not self._drafts(request):
            return
        start = time.perf_counter()
        for proposer in strategy.proposers:
            proposer.observe(verdict.scored, verdict.tokens)
        if strategy.shortlist:
            strategy.shortlist.observe(verdict.scored, verdict.tokens)
        if strategy.acceptance:
            strategy.acceptance.observe(draft, verdict.tokens)
        if self._health:
            self._health.observe(draft, verdict.scored)
        seconds = time.perf_counter() - start
        if draft.limits.budget:  # The step drafted. Learning from the prompt's pass is part of prefill.
            request.stats.draft_seconds += seconds
        if draft.costs:
            self._learning_seconds += seconds

    def observe_pass(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        """Corrects the target's costs by a real pass, in which every sequence decoded."""
        if self.controller:
            self.controller.target.observe(rows, sequences, context, seconds)


def _resume(trees: Sequence[_Growing], faults: dict[Drafting, BaseException]) -> dict[_Growing, list[int]]:
    """Runs each policy until it needs logits. Returns those that do, with the nodes that they ask for."""
    asking = {}
    for tree in trees:
        try:
            if nodes := next(tree.growth, None):
                asking[tree] = nodes
        except BaseException as error:
            if not is_local_fault(error):
                raise
            faults[tree.request] = error
    return asking
