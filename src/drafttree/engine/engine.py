"""The one step. Prefill is a chain of known tokens, plain decoding an empty tree, and a batch several trees."""

import time
from types import TracebackType

from drafttree.engine.batch import Batch, Entry, pack
from drafttree.engine.footprint import Footprint, prefill_rows_of
from drafttree.engine.request import Request
from drafttree.engine.scheduler import Plan, Scheduler
from drafttree.errors import CutShort, DrafttreeError, is_local_fault
from drafttree.models.base import Model, Output
from drafttree.sampling.verify import ScoredTree, sample_ahead
from drafttree.speculation.speculator import Speculator
from drafttree.speculation.strategy import Proposal, Verdict


class Engine:
    """Only one thread may use it at a time. `EngineLoop` sees to that."""

    def __init__(self, target: Model, speculator: Speculator, pages: int, idle_pages: int) -> None:
        """The caches grow to `pages`, of which `idle_pages` may hold the prefixes of finished requests."""
        self.target = target
        self.speculator = speculator
        self.networks = speculator.networks
        for network in self.networks:
            network.cache.limit(pages, idle_pages)
        footprint = Footprint(self.networks, prefill_rows_of(target))
        self.scheduler = Scheduler(pages, footprint, _States(target, speculator))

    def step(self) -> None:
        plan = self.scheduler.plan()
        batch = pack(plan.work, self._propose(plan))
        if batch.entries:
            start = time.perf_counter()
            output = self.target.forward(batch.feeds, self.speculator.taps)
            start += self.speculator.settle(start)
            trees = [entry.scored_tree(output) for entry in batch.entries]
            if self.target.ops.remote:
                sample_ahead([scored for scored in trees if scored])
            verdicts = [self._verify(entry, output, scored) for entry, scored in zip(batch.entries, trees, strict=True)]
            for entry, verdict in zip(batch.entries, verdicts, strict=True):
                self._commit(entry, verdict, output)
            self._record_pass(batch, time.perf_counter() - start)
            for entry, verdict in zip(batch.entries, verdicts, strict=True):
                self._publish(entry, verdict)
        self.scheduler.retire()

    def _propose(self, plan: Plan) -> dict[Request, Proposal]:
        requests = {request.drafting: request for request in plan.decoding}
        proposals = self.speculator.propose(list(requests), plan.prefill_rows, plan.drafter_prefill_rows)
        for drafting, error in proposals.faults.items():
            _fail(requests[drafting], error)
        return {requests[drafting]: proposal for drafting, proposal in proposals.made.items()}

    def _verify(self, entry: Entry, output: Output, scored: ScoredTree | None) -> Verdict | None:
        """Adds the accepted tokens and the bonus token to the request's text. None if it samples nothing, or fails."""
        request = entry.request
        with _FailsAlone(request):
            request.output.add_prompt_logits(entry.work.start, entry.prompt_logits(output))
            if entry.proposal and scored:
                return request.emit(request.drafting.verify(entry.proposal, scored))
        return None

    def _commit(self, entry: Entry, verdict: Verdict | None, output: Output) -> None:
        """Both models keep the accepted path, and forget the other nodes."""
        request, path = entry.request, verdict.path if verdict else []
        rows = entry.rows_to_commit(path)
        self.target.commit(entry.feed.state, rows)
        hidden = entry.hidden_states(output, rows) if request.needs_hidden else None
        self.speculator.commit(request.drafting, path, hidden)
        if hidden and (sink := request.sink):
            sink.on_hidden(request.tokens, hidden)

    def _record_pass(self, batch: Batch, seconds: float) -> None:
        decoded = [entry.request for entry in batch.entries if entry.work.decodes]
        for request in decoded:
            request.stats.decode_passes += 1
            request.stats.verify_seconds += seconds
        if len(decoded) == len(batch.entries):
            self.speculator.observe_pass(batch.rows, len(decoded), batch.mean_context, seconds)

    def _publish(self, entry: Entry, verdict: Verdict | None) -> None:
        """Lets the speculator learn from the request's new tokens, and delivers them."""
        if entry.proposal and verdict:
            with _FailsAlone(entry.request):
                self.speculator.learn(entry.request.drafting, entry.proposal, verdict)
                entry.request.publish()

    def forget_prefixes(self) -> None:
        for network in self.networks:
            network.cache.forget()

    def abandon(self, cause: str) -> None:
        """Fails the running requests and empties the caches. Ctrl-C can cut a step anywhere, so none is trusted."""
        for request in self.scheduler.running:
            request.fail(CutShort(f"The request was cut short by {cause}; send it again."))
        self.scheduler.running = []
        for network in self.networks:
            network.cache.clear()


class _States:
    """Opens and frees requests' states in both models, for the scheduler."""

    def __init__(self, target: Model, speculator: Speculator) -> None:
        self._target = target
        self._speculator = speculator

    def cached(self, request: Request) -> int:
        return self._target.cache.cached(request.tokens[: request.reusable])

    def open(self, request: Request) -> None:
        reusable = self._speculator.open(request.drafting, request.reusable)
        # A target that has no more than that in its cache gets the whole text, from which it learns where to save.
        if reusable < request.reusable and not self._target.max_source and self.cached(request) <= reusable:
            reusable = request.reusable
        request.state = self._target.open(request.tokens[:reusable], request.prompt)
        if not request.sampler.generated:
            request.stats.cached_tokens = request.state.length

    def release(self, request: Request) -> None:
        if request.state:
            self._target.free(request.state)
        request.state = None
        self._speculator.release(request.drafting)


class _FailsAlone:
    """Encloses work that touches only one request, so that an error in it fails no other."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not is_local_fault(error):
            return False
        _fail(self._request, error)
        return True


def _fail(request: Request, error: BaseException) -> None:
    if not isinstance(error, DrafttreeError):
        # The cause's own message may quote the prompt, so it is not repeated.
        cause, error = error, CutShort(f"The request was cut short by {type(error).__name__}; send it again.")
        error.__cause__ = cause
    request.fail(error)
