"""The scheduler, with no model."""

from types import SimpleNamespace

from drafttree.engine.footprint import PREFILL_ROWS, Footprint
from drafttree.engine.scheduler import MAX_RUNNING, MIXED_PREFILL_ROWS, Scheduler
from drafttree.models.base import Window


class FakeRequest:
    def __init__(self, first_token, length):
        self.tokens = [first_token] * length
        self.sampler = SimpleNamespace(generated=0)
        self.state, self.closed, self.max_draft_nodes, self.reusable = None, False, 0, length - 1


class NoCache:
    def cached(self, request):
        return 0

    def open(self, request):
        request.state = SimpleNamespace(length=0)

    def release(self, request):
        request.state = None


def run_pass(scheduler):
    """Returns each planned request's first token, and its rows."""
    plan = scheduler.plan()
    for work in plan.work:
        work.request.state.length = work.end
        if work.samples:
            work.request.tokens.append(0)
            work.request.sampler.generated += 1
    return [(work.request.tokens[0], work.rows) for work in plan.work]


def start(pages, *lengths):
    scheduler = Scheduler(pages, Footprint([SimpleNamespace(token_bytes=1, state_bytes=0, window=Window())]), NoCache())
    scheduler.waiting.extend(FakeRequest(number, length) for number, length in enumerate(lengths))
    return scheduler


def test_prompts_get_fewer_rows_beside_a_stream():
    scheduler = start(100, 10, 500)
    assert run_pass(scheduler) == [(0, 10), (1, PREFILL_ROWS - 10)]
    assert run_pass(scheduler) == [(0, 1), (1, MIXED_PREFILL_ROWS)]


def test_the_batch_is_limited_and_a_closed_request_makes_room():
    scheduler = start(1000, *[1] * (MAX_RUNNING + 1))
    assert len(run_pass(scheduler)) == MAX_RUNNING
    scheduler.running[0].closed = True
    assert [number for number, _ in run_pass(scheduler)] == list(range(1, MAX_RUNNING + 1))


def test_the_youngest_is_preempted_and_resumes_short_of_its_last_token():
    scheduler = start(3, 30, 30)
    while not scheduler.preemptions:
        planned = run_pass(scheduler)
    assert planned == [(0, 1)]
    scheduler.running[0].closed = True
    assert [run_pass(scheduler), run_pass(scheduler)] == [[(1, 32)], [(1, 1)]]
