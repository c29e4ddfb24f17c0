"""`drafttree generate --input`: one line of results for each line of prompts, in order."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafttree.cli.options import Load, Replicas
from drafttree.cli.output import as_record, note, progress
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, as_asked, read_prompts
from drafttree.formats.results import Record, open_results
from drafttree.params import SamplingParams, Speculation

if TYPE_CHECKING:
    from drafttree.engine.request import Request
    from drafttree.llm import LLM

PROMPTS_AT_ONCE = 256
PROMPTS_PER_JOB = 32  # On Ray. A worker that dies loses its job's work.

Job = list[tuple[int, Entry]]
Put = Callable[[int, Record], None]


@dataclass(frozen=True)
class Batch:
    params: SamplingParams
    speculation: Speculation
    template: dict[str, Any] | None
    raw: bool

    def settings(self, load: Load) -> str:
        """What decides the answers. Stored fingerprints depend on it, so a setting at its default is left out."""
        plain, flags = SamplingParams(), load.flags
        params = {name: value for name, value in vars(self.params).items() if value != getattr(plain, name)}
        model = {name: flags[name] for name in ("model", "weights", "revision", "max_context")}
        lossy = [self.speculation.beta, self.speculation.tau] if self.speculation.verifier == "relaxed" else None
        return json.dumps([model, params, lossy, self.template, self.raw])

    def _request(self, llm: "LLM", entry: Entry) -> "Request | str":
        """Or what is wrong with the line. What is wrong with the flags is raised, once."""
        if entry.error:
            return entry.error
        prompt = as_asked(entry.prompt, llm.has_chat_template and not self.raw)
        try:
            return llm._intake.request(prompt, self.params, self.speculation, self.template)
        except DrafttreeError:
            try:
                llm.encode(prompt, chat_template_kwargs=self.template, tools=self.params._structure().tools)
            except DrafttreeError as error:
                return str(error)
            raise

    def answer(self, llm: "LLM", job: Job, put: Put) -> None:
        indices, requests = [], []
        for index, made in [(index, self._request(llm, entry)) for index, entry in job]:
            if isinstance(made, str):
                put(index, {"error": made})
            else:
                indices.append(index)
                requests.append(made)
        with closing(llm._engine.run(requests)) as items:
            for place, item in items:
                if isinstance(item, DrafttreeError):
                    put(indices[place], {"error": str(item)})
                elif item.result:
                    put(indices[place], as_record(item.result))

    def collect(self, llm: "LLM", job: Job) -> dict[int, Record]:
        records: dict[int, Record] = {}
        self.answer(llm, job, records.__setitem__)
        return records


def _jobs(left: Job, size: int) -> list[Job]:
    return [left[start : start + size] for start in range(0, len(left), size)]


def _run_on_ray(batch: Batch, load: Load, ray: Replicas, left: Job, put: Put) -> None:
    from drafttree.cluster import connect, distribute

    jobs = _jobs(left, min(PROMPTS_PER_JOB, -(-len(left) // ray.number)))
    with connect(ray.address, ray.number, load, load.flags["threads"]) as workers:
        for records in distribute(workers, batch.collect, jobs):
            for index, record in records.items():
                put(index, record)


def run_batch(batch: Batch, load: Load, ray: Replicas | None, source: Path, target: Path | None) -> None:
    entries = read_prompts(source)
    if target and target.is_file() and target.samefile(source):
        raise DrafttreeError(f"--output {target} is the input itself; name another file.")
    with open_results(target, entries, batch.settings(load)) as results:
        left = list(enumerate(entries))[results.written :]
        if results.written:
            note(f"{target} has {results.written} of {len(entries)} results already; {len(left)} are left.")
        llm = load() if left and not ray else None
        with progress("Generating", len(left)) as advance:

            def put(index: int, record: Record) -> None:
                results.put(index, record)
                advance()

            if llm:
                for job in _jobs(left, PROMPTS_AT_ONCE):
                    batch.answer(llm, job, put)
            elif left and ray:
                _run_on_ray(batch, load, ray, left, put)
    if errors := results.errors:
        raise DrafttreeError(f"{len(errors)} of {len(entries)} lines of {source} failed; the first is {errors[0]}")
