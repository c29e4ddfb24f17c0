"""Drives the engine from inside, for tests that need a request of their own making, or single steps."""

from drafttree.engine.loop import RequestGroup
from drafttree.speculation.control.controller import Controller
from drafttree.speculation.control.costs import PassCost


class FixedCost(PassCost):
    """Flat up to `free_rows`, and in proportion to the rows from there."""

    def __init__(self, seconds, free_rows):
        super().__init__([seconds] * free_rows)

    def observe(self, *args):
        pass


def with_costs(llm, free_rows, draft_seconds=0.04):
    """Gives `auto` made-up costs. On the real clock, drafting for a tiny model never pays."""
    controller = Controller(FixedCost(1.0, free_rows), FixedCost(draft_seconds, free_rows))
    choose = controller.choose
    controller.choose = lambda costs, goodput, drafts, seconds: choose(
        costs, goodput, drafts, draft_seconds * max((draft.passes for draft in drafts), default=0)
    )
    llm._runtime.engine.speculator.controller = controller
    return llm


def make_request(llm, prompt, params=None, speculation=None, strategy=None):
    request = llm._runtime.intake.request(prompt, params, speculation, None, records_steps=True)
    request.drafting.strategy = strategy or request.drafting.strategy
    return request


def chunks_of(llm, request):
    group = RequestGroup(llm._runtime.loop)
    group.submit([request])
    chunks = [chunk for _, chunk in group]
    if isinstance(chunks[-1], Exception):
        raise chunks[-1]
    return chunks


def submit(llm, request):
    """Queues a request for `step`. Returns the list that its output goes to."""
    items = []
    request.deliver_to(lambda _, item: items.append(item))
    llm._runtime.engine.scheduler.waiting.append(request)
    return items


def step(llm):
    llm._runtime.engine.step()


def preemptions(llm):
    return llm._runtime.engine.scheduler.preemptions
