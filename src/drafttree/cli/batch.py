"""`drafttree generate --input`: one line of results for each line of prompts, in order."""

import dataclasses
import inspect
import json
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafttree.cli.options import Load, Replicas, model_flags
from drafttree.cli.output import as_record, note, progress
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, read_prompts
from drafttree.formats.results import ResultRecord, journal_of, open_results
from drafttree.params import SamplingParams, Speculation

if TYPE_CHECKING:
    from drafttree.engine.request import Request
    from drafttree.llm import LLM

PROMPTS_AT_ONCE = 256
PROMPTS_PER_JOB = 32  # On Ray. A worker that dies loses its job's work.

# `Batch.settings` always holds MODEL_FLAGS, never SPEED_FLAGS, and any other flag only away from its default.
MODEL_FLAGS = ("model", "weights", "revision", "max_context")
SPEED_FLAGS = ("draft", "backend", "device", "threads", "cache_bytes", "calibration", "corpus", "prefix_cache")

IndexedEntries = list[tuple[int, Entry]]
Put = Callable[[int, ResultRecord], None]


@dataclass(frozen=True)
class Batch:
    params: SamplingParams
    speculation: Speculation
    template: dict[str, Any] | None
    raw: bool
    system: str | None = None  # For the records that have none of their own.

    def settings(self, load: Load) -> str:
        """What decides the answers. Stored fingerprints depend on it, so a setting at its default is left out."""
        plain = type(self.params)()
        values = {field.name: getattr(self.params, field.name) for field in dataclasses.fields(plain)}
        del values["prediction"]  # It is a part of the drafting.
        params = {name: value for name, value in values.items() if value not in (getattr(plain, name), ())}
        model = {name: load.flags[name] for name in MODEL_FLAGS}
        for name, parameter in inspect.signature(model_flags).parameters.items():
            if name not in SPEED_FLAGS and load.flags.get(name, parameter.default) != parameter.default:
                model[name] = load.flags[name]
        lossy = [self.speculation.beta, self.speculation.tau] if self.speculation.verifier == "relaxed" else None
        return json.dumps([model, params, lossy, self.template, self.raw])

    def drafting(self, load: Load, entry: Entry) -> dict[str, Any] | None:
        """The method and the drafter, if they decide this entry's text. With most methods it is plain decoding's."""
        is_lossy = self.speculation.verifier == "relaxed"
        if not is_lossy and not (_uses_rejection_sampling(self.speculation) and self._is_seeded_sampling(entry)):
            return None
        flags = ["draft"]
        if is_lossy:
            flags += ["calibration", "corpus"]
        elif self.speculation.trim:
            flags += ["calibration"]  # It chooses the trimmed vocabulary.
        values = dataclasses.asdict(self.speculation) | {name: load.flags[name] for name in flags}
        if is_lossy:
            values["prediction"] = entry.prediction or self.params.prediction or None
        return {name: value for name, value in sorted(values.items()) if value is not None}

    def _is_seeded_sampling(self, entry: Entry) -> bool:
        """An unset temperature counts as sampling, since the model's default is not known before it loads."""
        temperature = entry.settings.get("temperature", self.params.temperature)
        seed = entry.settings.get("seed", self.params.seed)
        return temperature != 0 and seed not in (None, -1)

    def _request(self, llm: "LLM", entry: Entry) -> "Request | str":
        """An entry's request, or what is wrong with its line. What is wrong with the flags is raised, once."""
        from drafttree.llm import runtime_of

        if entry.error:
            return entry.error
        template = entry.template_kwargs(self.template)
        try:
            prompt = entry.asked(llm.has_chat_template and not self.raw)
            params = entry.params(self.params)
        except DrafttreeError as error:
            return str(error)
        try:
            return runtime_of(llm).intake.request(prompt, params, self.speculation, template)
        except DrafttreeError as error:
            cause = str(error)
        try:
            llm.encode(prompt, chat_template_kwargs=template, tools=self.params.tools)
        except DrafttreeError:
            return cause
        runtime_of(llm).intake.request(
            prompt, self.params, self.speculation, template
        )  # Raises if the flags alone are wrong.
        return cause

    def answer(self, llm: "LLM", job: IndexedEntries, put: Put) -> None:
        from drafttree.llm import runtime_of
        from drafttree.runtime import run_requests

        indices, requests = [], []
        for index, made in [(index, self._request(llm, entry)) for index, entry in job]:
            if isinstance(made, str):
                put(index, {"error": made})
            else:
                indices.append(index)
                requests.append(made)
        with closing(run_requests(runtime_of(llm).loop, requests)) as items:
            for place, item in items:
                if isinstance(item, DrafttreeError):
                    put(indices[place], {"error": str(item)})
                elif item.result:
                    put(indices[place], as_record(item.result))

    def collect(self, llm: "LLM", job: IndexedEntries) -> dict[int, ResultRecord]:
        records: dict[int, ResultRecord] = {}
        self.answer(llm, job, records.__setitem__)
        return records


def _uses_rejection_sampling(speculation: Speculation) -> bool:
    from drafttree.speculation.methods import METHODS

    recipe = METHODS.get(speculation.method)
    default = recipe.verifiers[0] if recipe else "match"
    return (speculation.verifier or default) != "match" and 0 not in (speculation.budget, speculation.depth)


def _jobs(left: IndexedEntries, size: int) -> list[IndexedEntries]:
    return [left[start : start + size] for start in range(0, len(left), size)]


def _run_on_ray(batch: Batch, load: Load, ray: Replicas, left: IndexedEntries, put: Put) -> None:
    from drafttree.cluster import connect, distribute

    jobs = _jobs(left, min(PROMPTS_PER_JOB, -(-len(left) // ray.number)))
    with connect(ray.address, ray.number, load, load.flags["threads"]) as workers:
        for records in distribute(workers, batch.collect, jobs):
            for index, record in records.items():
                put(index, record)


def _describe_output(source: Path, target: Path) -> None:
    """Refuses the input as output, and says so if the output's name promises another format."""
    journal = journal_of(target)
    if any(path.is_file() and path.samefile(source) for path in (target, journal)):
        raise DrafttreeError(f"--output {target} is the input itself; name another file.")
    if journal != target:
        note(f"Results go to {journal} as they come, and from there to {target} at the end.")
    elif target.suffix.lower() not in ("", ".jsonl", ".ndjson"):
        warnings.warn(f"{target} gets JSONL, one result a line. For a table, name a new .csv file.", stacklevel=2)


def _describe_input(batch: Batch, entries: list[Entry]) -> None:
    if columns := dict.fromkeys(repr(name) for entry in entries for name in entry.columns):
        note(f"Copied to the results, and not shown to the model: {', '.join(columns)}.")
    chats = sum(
        isinstance(entry.prompt, list) and any(isinstance(item, dict) for item in entry.prompt) for entry in entries
    )
    if batch.raw and chats:
        warnings.warn(f"--raw has no effect on the {chats} prompts that are chat messages.", stacklevel=2)
    elif batch.raw and batch.template:
        warnings.warn("--chat-template-kwargs has no effect with --raw.", stacklevel=2)


def run_batch(batch: Batch, load: Load, ray: Replicas | None, source: Path, target: Path | None) -> None:
    entries = [dataclasses.replace(entry, system=entry.system or batch.system) for entry in read_prompts(source)]
    _describe_input(batch, entries)
    if target:
        _describe_output(source, target)
    with open_results(target, entries, batch.settings(load), partial(batch.drafting, load)) as results:
        if results.written:
            note(f"{target} has {results.written} of {len(entries)} results already; {len(results.left)} are left.")
        left = [(index, entries[index]) for index in results.left]
        if all(entry.error for _, entry in left):  # No model is needed.
            for index, entry in left:
                results.put(index, {"error": entry.error})
        else:
            _run(batch, load, ray, left, results.put)
    if errors := results.errors:
        raise DrafttreeError(f"{len(errors)} of {len(entries)} lines of {source} failed; the first is {errors[0]}")


def _run(batch: Batch, load: Load, ray: Replicas | None, left: IndexedEntries, keep: Put) -> None:
    llm = None if ray else load()
    with progress("Generating", len(left)) as advance:

        def put(index: int, record: ResultRecord) -> None:
            keep(index, record)
            advance()

        if ray:
            _run_on_ray(batch, load, ray, left, put)
        elif llm:
            for job in _jobs(left, PROMPTS_AT_ONCE):
                batch.answer(llm, job, put)
