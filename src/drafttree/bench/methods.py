"""Compares methods, and other engines' servers, with plain decoding, prompt by prompt."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from drafttree.bench import report_header
from drafttree.bench.prompts import encode, generate
from drafttree.bench.remote import Server
from drafttree.bench.spread import lead, mean_run
from drafttree.errors import require_extra
from drafttree.formats.prompts import Entry, as_asked
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import WARM_UP, in_turn, summarize, total, warm_up
from drafttree.params import Result, SamplingParams, Speculation, check_choice, parse_setting
from drafttree.speculation.methods import METHODS
from drafttree.speculation.proposers.external import names_a_class

SEEN_FROM_OUTSIDE = (
    *("tokens_per_second", "decode_speedup", "request_speedup", "prefill_tokens_per_second", "same_text", "prompts"),
    *("prompt_tokens", "decode_tokens", "prefill_seconds", "decode_seconds"),
)


def parse_methods(text: str, settings: Speculation) -> dict[str, Speculation]:
    """Reads labels such as `rsd-s:12:verifier=traversal`. A bare number is the budget."""
    contenders = {"plain": Speculation("plain")}
    known = [field.name for field in dataclasses.fields(Speculation)][1:]
    for label in map(str.strip, text.split(",")):
        name, *parts = label.split(":")
        if name not in METHODS and parts and names_a_class(f"{name}:{parts[0]}"):
            name += f":{parts.pop(0)}"
        overrides = {}
        for key, _, value in (part.rpartition("=") for part in parts):
            key = key.replace("-", "_") or "budget"
            check_choice(f"A setting in {label!r}", key, known)
            overrides[key] = parse_setting(key, value)
        contenders.setdefault(label, dataclasses.replace(settings, method=name, **overrides))
    return contenders


def warm_servers(llm: LLM, servers: Iterable[Server], params: SamplingParams) -> None:
    for server in servers:
        server.generate(
            as_asked(WARM_UP, llm.has_chat_template), dataclasses.replace(params, max_tokens=8, min_tokens=0)
        )


def compare(
    llm: LLM,
    entries: list[Entry],
    template: dict[str, Any] | None,
    params: SamplingParams,
    contenders: dict[str, Speculation],
    servers: Sequence[Server],
    advance: Callable[[], None],
    repeats: int = 1,
) -> dict[str, Any]:
    """With `repeats`, the figures are those of the mean run."""
    encoded, filled = encode(llm, entries, template, params), runtime_of(llm).intake.defaults.fill_unset(params)
    remote = {server.url: server for server in servers}
    lossy = any(speculation.verifier == "relaxed" for speculation in contenders.values())
    if lossy:
        require_extra("Scoring relaxed verification", "score")
    warm_up(llm, contenders.values())
    warm_servers(llm, servers, filled)
    labels = [*contenders, *remote]
    repeated: dict[str, list[list[Result]]] = {label: [[] for _ in range(repeats)] for label in labels}
    for turn, (entry, overrides) in enumerate(list(zip(entries, encoded, strict=True)) * repeats):
        for label in in_turn(labels, turn):
            llm.reset()
            if label in remote:
                result = remote[label].answer(entry, llm.has_chat_template, filled)
            else:
                result = generate(llm, overrides, params, contenders[label])
            repeated[label][turn // len(entries)].append(result)
            advance()
    results = {label: mean_run(runs) for label, runs in repeated.items()}
    for url in remote:
        counts = [total(results[label]).prompt_tokens for label in ("plain", url)]
        if counts[0] != counts[1]:
            warnings.warn(
                f"{url} read {counts[1]} prompt tokens, and we read {counts[0]}. It may cache prompts, or have another "
                "model or template.",
                stacklevel=2,
            )

    given = [entry.reference for entry in entries if entry.reference]
    references = given if len(given) == len(entries) else [result.text for result in results["plain"]]

    def table(indices: Sequence[int]) -> dict[str, Any]:
        picked = {label: [runs[index] for index in indices] for label, runs in results.items()}
        rows = {label: summarize(runs, picked["plain"]) for label, runs in picked.items()}
        if lossy:
            from drafttree.bench.scores import score

            for label in contenders:
                rows[label] |= score(
                    [result.text for result in picked[label]], [references[index] for index in indices]
                )
        return rows | {url: {key: rows[url][key] for key in SEEN_FROM_OUTSIDE} for url in remote}

    categories = dict.fromkeys(entry.category for entry in entries if entry.category)
    overall = table(range(len(entries)))
    return {
        **report_header(llm, "methods"),
        "params": dataclasses.asdict(params),
        "scored_against": None if not lossy else "the references" if references is given else "plain's text",
        "methods": {label: overall[label] for label in contenders},
        "servers": {url: overall[url] for url in remote},
        "repeats": repeats,
        "leads": {url: {label: lead(repeated[label], repeated[url]) for label in contenders} for url in remote},
        "categories": {name: table([i for i, e in enumerate(entries) if e.category == name]) for name in categories},
    }
