"""Random trees, batches, cancellations and cache pressure, from threads and after forks, against plain decoding."""

import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from driving import make_request, step, submit, with_costs
from tiny import FUZZ, VOCABULARY, outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.engine.footprint import Footprint
from drafttree.speculation.strategy import Strategy
from drafttree.tree import ROOT

PLAIN = Speculation("plain")
PARAMS = SamplingParams(seed=1, max_tokens=20, logprobs=1)


def random_trees(rng, answer):
    """Each node hangs anywhere, and holds the right token for its depth about half of the time."""

    def grow(draft):
        nodes, rest = [ROOT], answer[draft.sampler.generated :]
        for _ in range(rng.randrange(draft.limits.budget + 1)):
            parent = rng.choice([nodes[-1], rng.choice(nodes)])
            if (depth := draft.tree.depth(parent)) < draft.limits.depth:
                right = depth < len(rest) and rng.random() < 0.6
                nodes.append(draft.add(parent, rest[depth] if right else rng.randrange(VOCABULARY), rng.random()))
        yield from ()

    return Strategy(grow, rng.choice([1, 5, 40]), rng.choice([1, 4, 40]))


def random_params(rng):
    options = {"temperature": rng.choice([0, 1.0]), "top_k": rng.choice([0, 5]), "stop": rng.choice([None, "a"])}
    options |= {"repetition_penalty": rng.choice([1.0, 1.5]), "frequency_penalty": rng.choice([0.0, 0.5])}
    return SamplingParams(seed=rng.randrange(2), max_tokens=rng.randint(1, 70), logprobs=1, **options)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", None),
        ("granitemoehybrid", None),
        ("qwen3_5_text", None),
        ("gemma4_text", None),
        ("lfm3", None),
        ("bart", None),
        ("t5", "specdec"),
    ],
)
@pytest.mark.thorough(every=3)
def test_random_traffic_equals_plain_decoding(checkpoint, trained, family, kind):
    drafter = trained(kind, family)[0] if kind else checkpoint(family, disturb=0.01)
    cold, models = (
        LLM(checkpoint(family), None, prefix_cache=False),
        LLM(checkpoint(family), drafter)._runtime.engine.networks,
    )
    footprint = Footprint(models)
    llm = LLM(checkpoint(family), drafter, cache_bytes=footprint.page_bytes * (9 + 3 * footprint.state_pages))
    with_costs(llm, 12)
    engine, rng, texts, live = llm._runtime.engine, random.Random(0), [random_tokens(90)], {}
    outputs = {}
    left, finished, accepted, cached = 40 * FUZZ, 0, 0, 0
    while left > 0 or live or not engine.scheduler.preemptions:  # Pressure is certain only in the long run.
        assert left > -400
        if (left > 0 or not engine.scheduler.preemptions) and len(live) < 8 and rng.random() < 0.3:
            prompt, params = rng.choice(texts)[: rng.choice([1, 31, 32, 33, 64, 90])], random_params(rng)
            plain = cold.generate(prompt, params, PLAIN)
            speculation = Speculation(rng.choice(["auto", "tree", "rasd"]))
            strategy = random_trees(rng, plain.token_ids) if rng.random() < 0.6 else None
            request = make_request(llm, prompt, params, speculation, strategy)
            outputs[request] = submit(llm, request)
            live[request], left = plain, left - 1
            texts.append(prompt + plain.token_ids)
        if live and rng.random() < 0.02:
            cancelled = rng.choice(list(live))
            llm._runtime.loop.cancel([cancelled])
            assert [t for chunk in outputs[cancelled] for t in chunk.token_ids] == live.pop(cancelled).token_ids[
                : cancelled.sampler.generated
            ]
        if rng.random() < 0.005:
            llm.reset()
        step(llm)
        for request in [request for request in live if request.closed]:
            result = outputs[request][-1].result
            assert outcome(result) == outcome(live.pop(request))
            assert "".join(chunk.text for chunk in outputs[request]) == result.text
            finished, accepted = finished + 1, accepted + result.stats.accepted_tokens
            cached += result.stats.cached_tokens > 0
    step(llm)
    assert pages_in_use(llm) == 0
    assert 20 * FUZZ < finished < 40 * FUZZ - left and accepted > finished and cached


def in_child(work):
    """What `work` returns in a forked child. One that hangs fails the test."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    try:
        assert receiver.poll(60)
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_llm_works_after_a_fork_even_in_the_middle_of_a_step(pair):
    llm, done = pair(threads=3), threading.Event()
    expected = outcome(llm.generate("Hi", PARAMS, PLAIN))
    assert in_child(lambda: outcome(llm.generate("Hi", PARAMS))) == expected

    def keep_busy():
        while not done.is_set():
            assert outcome(llm.generate("Hi", PARAMS, Speculation("tree"))) == expected

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(keep_busy) for _ in range(2)]
        try:
            for _ in range(4 * FUZZ):
                assert in_child(lambda: outcome(llm.generate("Hi", PARAMS))) == expected
        finally:
            done.set()
    assert [future.result() for future in busy] == [None, None]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_torch_after_a_fork_is_a_clear_error(pair):
    llm = pair(backend="torch", device="cpu")

    def attempt():
        try:
            return llm.generate("Hi", PARAMS).text
        except DrafttreeError as error:
            return str(error)

    assert "made before a fork" in in_child(attempt) and "fork" not in attempt()
