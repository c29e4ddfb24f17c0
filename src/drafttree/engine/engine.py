"""The one step. Prefill is a chain of known tokens, plain decoding an empty tree, and a batch several trees."""

import threading
import time
from collections.abc import Generator, Sequence
from itertools import accumulate

from drafttree.backends import forks
from drafttree.backends.ops import PAGE_TOKENS, Matrix, Row
from drafttree.drafters.base import Drafter
from drafttree.engine.request import Request
from drafttree.engine.scheduler import Scheduler, Work
from drafttree.errors import CutShort, DrafttreeError, is_out_of_memory
from drafttree.models.base import Feed, Model, Network, chain
from drafttree.params import Chunk
from drafttree.sampling.verify import ScoredTree, match
from drafttree.speculation.draft import Draft
from drafttree.speculation.speculator import Proposal, Speculator
from drafttree.trace import record_step
from drafttree.tree import ROOT


def networks(target: Model, drafter: Drafter | None) -> list[Network]:
    return [target, drafter.model] if drafter else [target]


def page_bytes(models: Sequence[Network]) -> int:
    return PAGE_TOKENS * sum(model.token_bytes for model in models)


def state_pages(models: Sequence[Network]) -> int:
    """The room that each request takes beside its tokens."""
    return -(-sum(model.state_bytes for model in models) // page_bytes(models))


class Engine:
    def __init__(self, target: Model, drafter: Drafter | None, pages: int, idle_pages: int) -> None:
        self.target = target
        self.models = networks(target, drafter)
        self.speculator = Speculator(target, drafter)
        for model in self.models:
            model.cache.limit(pages, idle_pages)
        self.scheduler = Scheduler(pages, state_pages(self.models), target.cache.cached, self._open, self._release)
        self._lock, self._forked = threading.Lock(), False
        forks.watch(self)

    def after_fork(self) -> None:
        """The child keeps the cached prefixes, unless another thread was in the middle of a step."""
        torn, self._lock, self._forked = self._lock.locked(), threading.Lock(), True
        if torn:
            self._abandon("a fork")

    def step(self) -> None:
        plan = self.scheduler.plan()
        prefill_rows = sum(work.end - work.start for work in plan if not work.decodes)
        drafted = self.speculator.propose([work.request for work in plan if work.decodes], prefill_rows)
        start = time.perf_counter()
        proposals = [drafted.get(work.request) or Proposal(Draft(work.request.sampler), [ROOT]) for work in plan]
        feeds = [self._feed(work, proposal) for work, proposal in zip(plan, proposals, strict=True)]
        hidden, scores = self._score(plan, feeds)
        for work, proposal, feed, (end, rows) in zip(plan, proposals, feeds, scores, strict=True):
            known = work.end - work.start
            root = len(rows) - len(proposal.nodes) * work.samples
            work.request.score_prompt(work.start, rows[:root])
            accepted = self._verify(work.request, proposal, rows[root:]) if work.samples else []
            path = [*range(known), *(known - 1 + place for place in accepted)]
            self.target.commit(feed.state, path)
            if reader := work.request.reader:
                first, present = end - len(feed.tokens), len(feed.tokens) - self._states(work, feed)
                reader.read(feed.state, work.request.tokens, hidden, [first + node for node in path if node >= present])

        seconds = time.perf_counter() - start
        for request in drafted:
            request.stats.decode_passes += 1
            request.stats.verify_seconds += seconds
        if self.speculator.controller and drafted and len(drafted) == len(plan):
            context = sum(work.end for work in plan) / len(plan)
            rows_run = sum(len(feed.tokens) for feed in feeds)
            self.speculator.controller.target.observe(rows_run, len(plan), context, seconds)
        for work in plan:
            work.request.publish()
        self.scheduler.retire()

    def _feed(self, work: Work, proposal: Proposal) -> Feed:
        """The text that the target has not read, with the tree hanging from its last token."""
        request, tree, known = work.request, proposal.draft.tree, work.end - work.start
        assert request.state
        tokens = request.tokens[work.start : work.end] + [tree.tokens[node] for node in proposal.nodes[1:]]
        parents = [*chain(known - 1), *tree.pack(proposal.nodes, {}, known - 1)]
        scored = len(tokens) if request.scores_prompt else len(proposal.nodes) * work.samples
        return Feed(request.state, tokens, parents, scored)

    def _states(self, work: Work, feed: Feed) -> int:
        """How many of a feed's last rows need their hidden states. An encoder's tokens have none."""
        request = work.request
        if not request.reader:
            return feed.logit_rows
        every = max(0, len(feed.tokens) - max(0, request.sampler.source - work.start))
        return every if request.reader.whole else max(feed.logit_rows, min(1, every))

    def _score(self, plan: list[Work], feeds: list[Feed]) -> tuple[Matrix, list[tuple[int, list[Row]]]]:
        """The pass's hidden states and, for each feed, where its own end among them, and its logits."""
        if not feeds:
            return None, []  # type: ignore[return-value]
        counts = list(map(self._states, plan, feeds))
        output = self.target.forward([f._replace(hidden_rows=n) for f, n in zip(feeds, counts, strict=True)])
        return output.hidden, list(zip(accumulate(counts), output.logits, strict=True))

    def _verify(self, request: Request, proposal: Proposal, rows: list[Row]) -> list[int]:
        """Emits the accepted tokens and one of the target's own. Returns the accepted nodes' places in the proposal."""
        draft, nodes = proposal
        scored = ScoredTree(draft.tree, dict(zip(nodes, rows, strict=True)), request.sampler)
        verifier, walk = request.method.verifier, request.method.relaxed or match
        try:
            tokens = verifier(scored, draft.draws) if verifier and draft.draws else walk(scored)
        except DrafttreeError as error:
            request.fail(error)
            return []
        path = draft.tree.follow(tokens[:-1])
        for depth, (node, token) in enumerate(zip(path, tokens, strict=True)):
            if not request.emit(token, scored.rows[node]):  # A stop may fall inside the accepted run.
                tokens, path = tokens[: depth + 1], path[: depth + 1]
                break
        request.stats.accepted_tokens += len(path) - 1
        self.speculator.observe(request, draft, scored, tokens)
        if request.trace is not None:
            request.trace.append(record_step(draft, nodes, tokens))
        return [nodes.index(node) for node in path[1:]]

    def _open(self, request: Request) -> None:
        request.state = self.target.open(self.speculator.open(request), request.prompt)
        if not request.sampler.generated:
            request.stats.cached_tokens = request.state.length

    def _release(self, request: Request) -> None:
        if request.state:
            self.target.free(request.state)
        request.state = None
        self.speculator.release(request)

    def forget(self) -> None:
        with self._lock:
            for model in self.models:
                model.cache.forget()

    def submit(self, requests: Sequence[Request]) -> None:
        """Never waits. The requests join the next step that has room, whoever takes it."""
        self.scheduler.waiting.extend(requests)

    def advance(self) -> bool:
        """Takes a step for whoever has submitted. Returns whether there is more to do."""
        with self._lock:
            self._guarded_step()
        return bool(self.scheduler.running or self.scheduler.waiting)

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Chunk | DrafttreeError], None, None]:
        """Steps until these requests are done, and yields what each produces with its index.

        Any number of callers may do this at once: whoever takes a step takes it for all. Leaving early cancels.
        """
        unfinished = dict(enumerate(requests))
        try:
            self.submit(requests)
            while unfinished:
                with self._lock:
                    if not any(request.outbox for request in unfinished.values()):
                        self._guarded_step()
                for index, request in list(unfinished.items()):
                    while request.outbox:
                        item = request.outbox.popleft()
                        if isinstance(item, DrafttreeError) or item.result:
                            del unfinished[index]
                        yield index, item
        finally:
            for request in unfinished.values():
                request.closed = True
            # The garbage collector may close an abandoned stream in the middle of a step, which then retires it.
            if self._lock.acquire(blocking=False):
                try:
                    self.scheduler.retire()
                finally:
                    self._lock.release()

    def _guarded_step(self) -> None:
        """Ctrl-C can cut a step anywhere, so nothing that it touched is trusted afterwards."""
        if self._forked and not self.target.ops.survives_fork:
            raise DrafttreeError(
                f"This LLM was made before a fork, which {self.target.ops.name} does not survive; "
                "make it in the child, or start processes with 'spawn'."
            )
        try:
            self.step()
        except BaseException as error:
            self._abandon(type(error).__name__)
            if is_out_of_memory(error):
                raise DrafttreeError("Memory ran out while generating; lower cache_bytes or max_context.") from error
            raise

    def _abandon(self, cause: str) -> None:
        for request in self.scheduler.running:
            request.fail(CutShort(f"The request was cut short by {cause}; send it again."))
        self.scheduler.running = []
        for model in self.models:
            model.cache.clear()
