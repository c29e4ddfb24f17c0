"""What speculation gains on this machine: `auto` against plain decoding, in about a minute at any speed."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import drafttree
from drafttree.backends.native import NativeOps
from drafttree.bench import report_header
from drafttree.bench.prompts import encode
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import WARM_UP, in_turn, summarize, total
from drafttree.params import Result, SamplingParams, Speculation
from drafttree.runtime import run_requests
from drafttree.speculation.steps import Step

SECONDS = 50  # For the warm-up and the prompts. Loading comes on top.
USEFUL_TOKENS = 32  # Shorter answers say little, so a slow model gets fewer prompts instead.
FEWEST_TOKENS = 8  # For the first prompt, which always runs.
CONTENDERS = {"plain": Speculation("plain"), "auto": Speculation()}


def _answer(llm: LLM, entry: Entry, params: SamplingParams, label: str) -> tuple[Result, list[Step]]:
    runtime = runtime_of(llm)
    llm.reset()
    request = runtime.intake.request(entry.prompt, params, CONTENDERS[label], entry.template, records_steps=True)
    *_, (_, last) = run_requests(runtime.loop, [request])
    if isinstance(last, Exception):
        raise last
    assert last.result and request.drafting.steps is not None
    return last.result, request.drafting.steps


def acceptance_by_depth(steps: Sequence[Step]) -> list[dict[str, int]]:
    """For each depth: in how many steps the accepted path met guesses there, and in how many one of them was right."""
    offered: Counter[int] = Counter()
    accepted: Counter[int] = Counter()
    for step in steps:
        parents = {node.parent for node in step.nodes}
        offered.update(depth for depth, node in enumerate(step.path, 1) if node in parents)
        accepted.update(range(1, len(step.path)))
    return [{"depth": depth, "offered": offered[depth], "accepted": accepted[depth]} for depth in sorted(offered)]


def _tokens_within(seconds: float, prompt_tokens: int, so_far: dict[str, list[Result]]) -> int:
    """How long an answer both contenders can give in this time, at the speeds seen so far."""
    plain = total(so_far["plain"])
    prefill_seconds = len(CONTENDERS) * prompt_tokens * plain.prefill_seconds / plain.prompt_tokens
    totals = map(total, so_far.values())
    token_seconds = sum(stats.decode_seconds / max(1, stats.decode_tokens) for stats in totals)
    return int((seconds - prefill_seconds) / max(token_seconds, 1e-9))


def measure(
    llm: LLM,
    entries: list[Entry],
    template: dict[str, Any] | None,
    params: SamplingParams,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """A report of the kind "methods", with more keys. `advance` gets the seconds that have passed since its last call.

    Answers are shortened, and the last prompts left out, as the time requires.
    """
    start, counted = monotonic(), 0
    encoded = encode(llm, entries, template, params)
    warm_up = Entry(0, llm.encode(WARM_UP))
    brief = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    warm = {label: [_answer(llm, warm_up, brief, label)[0]] for label in reversed(CONTENDERS)}
    results: dict[str, list[Result]] = {label: [] for label in CONTENDERS}
    steps: list[Step] = []
    assert params.max_tokens
    for turn, entry in enumerate(encoded):
        left = SECONDS - (monotonic() - start)
        so_far = results if turn else warm
        at_most = _tokens_within(left, len(entry.prompt), so_far)
        if turn and at_most < USEFUL_TOKENS:
            break
        fair = _tokens_within(left / (len(encoded) - turn), len(entry.prompt), so_far)
        tokens = max(fair, min(at_most, USEFUL_TOKENS), FEWEST_TOKENS)
        limited = dataclasses.replace(params, max_tokens=min(tokens, params.max_tokens))
        for label in in_turn(list(CONTENDERS), turn):
            result, its_steps = _answer(llm, entry, limited, label)
            results[label].append(result)
            steps += its_steps if label == "auto" else []
            passed = min(SECONDS, int(monotonic() - start))
            advance(passed - counted)
            counted = passed

    def table(prompts: slice) -> dict[str, Any]:
        return {label: summarize(runs[prompts], results["plain"][prompts]) for label, runs in results.items()}

    runtime, done = runtime_of(llm), encoded[: len(results["plain"])]
    return {
        **report_header(llm, "methods"),
        "params": dataclasses.asdict(params),
        "scored_against": None,
        "methods": table(slice(None)),
        "servers": {},
        "repeats": 1,
        "leads": {},
        "categories": {entry.category: table(slice(index, index + 1)) for index, entry in enumerate(done)},
        "version": drafttree.__version__,
        "kernels": runtime.ops.name,
        "weight_layout": runtime.ops.weight_layout.name if isinstance(runtime.ops, NativeOps) else None,
        "model": runtime.name,
        "weight_bytes": runtime.target.pass_bytes,
        "drafter": runtime.draft_name and str(runtime.draft_name),
        "acceptance_by_depth": acceptance_by_depth(steps),
        "accepted_by_origin": Counter(step.nodes[node].origin for step in steps for node in step.path[1:]),
    }
