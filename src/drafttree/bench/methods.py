"""Compares methods with plain decoding, prompt by prompt."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from drafttree.bench import report_header
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM
from drafttree.params import Result, SamplingParams, Speculation, Stats, check_choice, parse_setting

WARM_UP = "Here is a short list of everyday kitchen tools, and what each of them is for:"


def parse_methods(text: str, settings: Speculation) -> dict[str, Speculation]:
    """Reads labels such as `rsd-s:12:verifier=traversal`. A bare number is the budget."""
    contenders = {"plain": Speculation("plain")}
    known = [field.name for field in dataclasses.fields(Speculation)][1:]
    for label in map(str.strip, text.split(",")):
        name, *parts = label.split(":")
        own = {}
        for key, _, value in (part.rpartition("=") for part in parts):
            key = key.replace("-", "_") or "budget"
            check_choice(f"A setting in {label!r}", key, known)
            own[key] = parse_setting(key, value)
        contenders.setdefault(label, dataclasses.replace(settings, method=name, **own))
    return contenders


def total(results: Sequence[Result]) -> Stats:
    return Stats(**{f.name: sum(getattr(r.stats, f.name) for r in results) for f in dataclasses.fields(Stats)})


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else 0.0


def summarize(results: Sequence[Result], plain: Sequence[Result]) -> dict[str, Any]:
    own, base = total(results), total(plain)
    whole = [
        (stats.decode_tokens + len(results)) / (stats.prefill_seconds + stats.decode_seconds) for stats in (own, base)
    ]
    return {
        "tokens_per_second": own.tokens_per_second,
        "decode_speedup": _ratio(own.tokens_per_second, base.tokens_per_second),
        "request_speedup": whole[0] / whole[1],
        "tokens_per_pass": own.tokens_per_pass,
        "nodes_per_pass": _ratio(own.drafted_tokens, own.decode_passes),
        "prefill_tokens_per_second": _ratio(own.prompt_tokens, own.prefill_seconds),
        "same_tokens": sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(results, plain, strict=True)),
        "prompts": len(results),
        **dataclasses.asdict(own),
    }


def warm_up(llm: LLM, speculations: Iterable[Speculation], tokens: int = 8) -> None:
    """Also has each method refused now, if it is going to be."""
    for speculation in speculations:
        llm.generate(WARM_UP, SamplingParams(temperature=0, max_tokens=tokens), speculation)


def compare(
    llm: LLM,
    entries: Sequence[Entry],
    params: SamplingParams,
    contenders: dict[str, Speculation],
    advance: Callable[[], None],
) -> dict[str, Any]:
    warm_up(llm, contenders.values())
    labels = list(contenders)
    results: dict[str, list[Result]] = {label: [] for label in labels}
    for index, entry in enumerate(entries):
        first = index % len(labels)  # Nobody always goes first.
        for label in labels[first:] + labels[:first]:
            llm.reset()
            results[label].append(llm.generate(entry.prompt, params, contenders[label]))
            advance()

    def table(indices: Sequence[int]) -> dict[str, Any]:
        picked = {label: [runs[index] for index in indices] for label, runs in results.items()}
        return {label: summarize(runs, picked["plain"]) for label, runs in picked.items()}

    categories = dict.fromkeys(entry.category for entry in entries if entry.category)
    return {
        **report_header(llm, "methods"),
        "params": dataclasses.asdict(params),
        "methods": table(range(len(entries))),
        "categories": {name: table([i for i, e in enumerate(entries) if e.category == name]) for name in categories},
    }
