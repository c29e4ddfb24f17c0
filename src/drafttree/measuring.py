"""Timing methods against plain decoding, for `bench` and for the report of `train`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from drafttree.llm import LLM
from drafttree.params import Result, SamplingParams, Speculation, Stats

WARM_UP = "Here is a short list of everyday kitchen tools, and what each of them is for:"


def total(results: Sequence[Result]) -> Stats:
    return Stats(**{f.name: sum(getattr(r.stats, f.name) for r in results) for f in dataclasses.fields(Stats)})


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else 0.0


def summarize(results: Sequence[Result], plain: Sequence[Result]) -> dict[str, Any]:
    ours, base = total(results), total(plain)
    whole = [
        (stats.decode_tokens + len(results)) / (stats.prefill_seconds + stats.decode_seconds) for stats in (ours, base)
    ]
    return {
        "tokens_per_second": ours.tokens_per_second,
        "decode_speedup": _ratio(ours.tokens_per_second, base.tokens_per_second),
        "request_speedup": whole[0] / whole[1],
        "tokens_per_pass": ours.tokens_per_pass,
        "nodes_per_pass": _ratio(ours.drafted_tokens, ours.decode_passes),
        "prefill_tokens_per_second": _ratio(ours.prompt_tokens, ours.prefill_seconds),
        "same_tokens": sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(results, plain, strict=True)),
        "same_text": sum(ours.text.strip() == theirs.text.strip() for ours, theirs in zip(results, plain, strict=True)),
        "prompts": len(results),
        **dataclasses.asdict(ours),
    }


def warm_up(llm: LLM, speculations: Iterable[Speculation], tokens: int = 8) -> None:
    """Runs each method briefly. One that this model cannot run raises here, before anything is measured."""
    for speculation in speculations:
        llm.generate(WARM_UP, SamplingParams(temperature=0, max_tokens=tokens), speculation)


def in_turn(labels: list[str], turn: int) -> list[str]:
    """Rotates the contenders by `turn`, so that none always goes first."""
    return labels[turn % len(labels) :] + labels[: turn % len(labels)]
