"""Requests and threads on one engine harm no other, and a model that is let go of is freed."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from driving import chunks_of, make_request, step, submit, with_costs
from tiny import outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.engine.loop import RequestGroup
from drafttree.engine.request import Request
from drafttree.engine.scheduler import DRAFTER_ROWS_PER_ROW, MIXED_PREFILL_ROWS
from drafttree.speculation.strategy import Strategy

PARAMS = SamplingParams(seed=0, temperature=0.8, max_tokens=30, ignore_eos=True)
ENDLESS = SamplingParams(seed=0, ignore_eos=True)
PLAIN = Speculation("plain")


class PanicException(BaseException):
    """As Rust's is."""


@contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def weak_parts(llm):
    runtime = llm._runtime
    return [weakref.ref(part) for part in (runtime.engine, runtime.ops, *runtime.engine.networks)]


@pytest.mark.parametrize("family", ["llama", "mamba2", "t5", "redrafter", "specdec"])
def test_del_frees_the_models_without_the_garbage_collector(checkpoint, trained, family):
    is_head = family in ("redrafter", "specdec")
    models = (checkpoint(), trained(family)[0]) if is_head else (checkpoint(family), checkpoint(family))
    with without_collector():
        llm = LLM(*models)
        for method in ("auto", "tree", "rsd-s"):
            llm.generate(random_tokens(9), PARAMS, Speculation(method))
        next(llm.stream("Hi", PARAMS))
        parts = weak_parts(llm)
        del llm
        assert [part() for part in parts] == [None] * 4


def test_close_frees_the_model_and_ends_its_streams(checkpoint):
    with LLM(checkpoint(), checkpoint()) as llm:
        begun, not_begun = llm.stream("Hi", PARAMS, PLAIN), llm.stream("Ho", PARAMS, PLAIN)
        next(begun)
        engine, _, target, drafter = weak_parts(llm)
    assert (engine(), target(), drafter()) == (None, None, None)
    for use in (lambda: list(begun), lambda: list(not_begun), lambda: llm.generate("Hi"), llm.reset):
        with pytest.raises(DrafttreeError, match="has been closed"):
            use()
    llm.close()
    assert "drafted by" in repr(llm)


def test_close_ends_another_threads_request(checkpoint):
    llm = LLM(checkpoint(max_position_embeddings=10**6), None)
    stream = llm.stream("Hi", ENDLESS, PLAIN)
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, stream)
        llm.close()
        with pytest.raises(DrafttreeError, match="has been closed"):
            reader.result(60)


@pytest.mark.parametrize("error", [ValueError("secret"), PanicException()])
@pytest.mark.parametrize("part", ["policy", "sampler", "detokenizer", "parser"])
def test_an_error_in_one_request_fails_only_that_one(llm, part, error):
    def fail(*arguments, **options):
        raise error

    def failing_policy(draft):
        yield fail()

    prompt = random_tokens(70)
    expected = llm.generate(prompt, PARAMS, Speculation("tree"))
    bystander = llm.stream(prompt, PARAMS, Speculation("tree"))
    next(bystander)
    victim = make_request(llm, "Hi", PARAMS, strategy=Strategy(failing_policy, 4, 4) if part == "policy" else None)
    owners = {
        "sampler": (victim.sampler, "sample"),
        "detokenizer": (victim.output.text, "add"),
        "parser": (victim.output.parser, "add"),
    }
    if part in owners:
        setattr(*owners[part], fail)
    with pytest.raises(DrafttreeError, match=f"cut short by {type(error).__name__};") as failure:
        chunks_of(llm, victim)
    assert failure.value.__cause__ is error
    assert outcome(list(bystander)[-1].result) == outcome(expected)
    assert (llm.generate(prompt, PARAMS).stats.cached_tokens, pages_in_use(llm)) == (69, 0)


def test_close_from_a_signal_handler_takes_effect_after_the_step(checkpoint, monkeypatch):
    llm = LLM(checkpoint(), None)
    forward = llm._runtime.target.forward
    monkeypatch.setattr(llm._runtime.target, "forward", lambda *arguments: llm.close() or forward(*arguments))
    with pytest.raises(DrafttreeError, match="has been closed"):
        llm.generate("Hi", PARAMS)


def test_a_drafter_that_uses_its_own_llm_gets_an_error_and_no_deadlock(llm):
    def policy(draft):
        yield llm.generate("Hi", PARAMS)

    with pytest.raises(DrafttreeError, match="inside its own step"):
        chunks_of(llm, make_request(llm, "Hi", PARAMS, strategy=Strategy(policy, 4, 4)))


def test_a_callers_timeout_reaches_the_caller(llm, monkeypatch):
    def alarm(*arguments, **options):
        raise TimeoutError

    monkeypatch.setattr("drafttree.text.stream.TextStream.add", alarm)
    with pytest.raises(TimeoutError):
        llm.generate("Hi", PARAMS)


def test_a_try_of_an_idle_drafter_goes_on_until_it_has_read_the_text(checkpoint, monkeypatch):
    llm = LLM(checkpoint(max_position_embeddings=2048), checkpoint(max_position_embeddings=2048))
    with_costs(llm, 1024, draft_seconds=5.0)
    tries = iter([True])
    monkeypatch.setattr(llm._runtime.resources.acceptance, "save_for_retry", lambda cost: next(tries, False))
    params = SamplingParams(seed=0, max_tokens=100, ignore_eos=True)
    assert llm.generate(random_tokens(1000), params).stats.draft_passes == 1


def test_ctrl_c_just_after_a_result_leaves_that_result_alone(llm, monkeypatch):
    group = RequestGroup(llm._runtime.loop)
    group.submit([make_request(llm, "Hi", SamplingParams(max_tokens=1))])
    cancel = Request.cancel

    def interrupted(request):
        monkeypatch.setattr(Request, "cancel", cancel)
        raise KeyboardInterrupt

    monkeypatch.setattr(Request, "cancel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        group.wait()
    assert [chunk.result.finish_reason for _, chunk in group] == ["length"]


def test_a_thread_gets_its_output_while_another_is_in_the_middle_of_a_step(checkpoint, monkeypatch):
    llm = LLM(checkpoint(), None)
    stream = llm.stream("Hi", PARAMS, PLAIN)
    next(stream)
    forward, passes = llm._runtime.target.forward, []
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def stuck_in_third_pass(*arguments):
        passes.append(None)
        if len(passes) == 3:
            is_stuck.set()
            assert may_go_on.wait(60)
        return forward(*arguments)

    monkeypatch.setattr(llm._runtime.target, "forward", stuck_in_third_pass)
    with ThreadPoolExecutor(2) as pool:
        batch = pool.submit(llm.generate_batch, ["Ho"] * 3, PARAMS, PLAIN)
        assert is_stuck.wait(60)
        try:
            assert pool.submit(next, stream).result(20).token_ids
        finally:
            may_go_on.set()
        batch.result()


def test_reset_waits_for_one_step_only(checkpoint, monkeypatch):
    llm = LLM(checkpoint(), None)
    loop, forward, events = llm._runtime.loop, llm._runtime.target.forward, []
    resetting = threading.Thread(target=llm.reset)

    def start_reset_in_first_pass(*arguments):
        if not events:
            resetting.start()
            while not loop._urgent:
                time.sleep(0.001)
        events.append("pass")
        return forward(*arguments)

    monkeypatch.setattr(llm._runtime.target, "forward", start_reset_in_first_pass)
    monkeypatch.setattr(llm._runtime.engine, "forget_prefixes", lambda: events.append("reset"))
    llm.generate("Hi", PARAMS, PLAIN)
    resetting.join()
    assert events[:3] == ["pass", "reset", "pass"]


def test_a_steps_work_does_not_grow_with_the_queue(llm, monkeypatch):
    def looks_per_prompt(count):
        looks.clear()
        llm.generate_batch([[5]] * count, SamplingParams(max_tokens=2), PLAIN)
        return len(looks) / count

    looks, closed = [], Request.closed
    monkeypatch.setattr(Request, "closed", property(lambda request: looks.append(None) or closed.fget(request)))
    assert looks_per_prompt(1280) < 1.2 * looks_per_prompt(128)


@pytest.mark.parametrize("method", ["auto", "tree", "sd"])
def test_a_drafter_reads_a_long_prompt_in_parts_while_others_go_on(checkpoint, monkeypatch, method):
    llm = LLM(checkpoint(max_position_embeddings=2048), checkpoint(max_position_embeddings=2048), prefix_cache=False)
    with_costs(llm, 1024, draft_seconds=0.001)
    prompt, params = random_tokens(900), SamplingParams(seed=0, max_tokens=200, ignore_eos=True)
    alone = llm.generate(prompt, params, Speculation(method))

    drafter, rows = llm._runtime.engine.networks[1], []
    forward = drafter.forward
    monkeypatch.setattr(drafter, "forward", lambda feeds: rows.append(len(feeds[0].tokens)) or forward(feeds))
    other = make_request(llm, "Hi", ENDLESS, PLAIN)
    others_chunks, chunks = submit(llm, other), submit(llm, make_request(llm, prompt, params, Speculation(method)))
    steps, most_rows = 0, 0
    while not (chunks and chunks[-1].result):
        rows.clear()
        step(llm)
        steps, most_rows = steps + 1, max(most_rows, sum(rows))
    assert DRAFTER_ROWS_PER_ROW * MIXED_PREFILL_ROWS <= most_rows < 450
    assert len(others_chunks) == steps
    assert outcome(chunks[-1].result) == outcome(alone)
    assert chunks[-1].result.stats.draft_passes > 0


def test_time_spent_learning_is_not_charged_to_the_targets_pass(checkpoint, monkeypatch):
    llm, clock, observed = with_costs(LLM(checkpoint(), None), 8), [0.0], []
    request = make_request(llm, "Hi", PARAMS)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(request.drafting.strategy.acceptance, "observe", lambda *_: clock.__setitem__(0, clock[0] + 1))
    target_cost = llm._runtime.engine.speculator.controller.target
    monkeypatch.setattr(target_cost, "observe", lambda *arguments: observed.append(arguments[-1]))
    stats = chunks_of(llm, request)[-1].result.stats
    assert (set(observed), stats.verify_seconds, stats.draft_seconds) == ({0}, 0, stats.decode_passes)
