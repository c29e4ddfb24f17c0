"""`drafttree generate --input`: one line of results for each line of prompts, in order."""

import json
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from drafttree.cli.options import Load, Replicas
from drafttree.cli.output import as_record, progress
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, as_chat, read_prompts
from drafttree.params import SamplingParams, Speculation

if TYPE_CHECKING:
    from drafttree.llm import LLM

PROMPTS_AT_ONCE = 256
PROMPTS_PER_JOB = 32  # On Ray. A worker that dies loses its job's work.

Record = dict[str, Any]
Job = list[tuple[int, Entry]]


class OrderedWriter:
    """Writes each record as soon as all before it are written."""

    def __init__(self, entries: list[Entry], file: TextIO, advance: Callable[[], None]) -> None:
        self._entries, self._file, self._advance = entries, file, advance
        self._ready: dict[int, Record] = {}
        self._written = 0
        self.errors: list[str] = []

    def put(self, index: int, record: Record) -> None:
        entry = self._entries[index]
        self._ready[index] = {"line": entry.line, **({} if entry.id is None else {"id": entry.id}), **record}
        self._advance()
        while self._written in self._ready:
            record = self._ready.pop(self._written)
            print(json.dumps(record), file=self._file, flush=True)
            self._written += 1
            if "error" in record:
                self.errors.append(f"line {record['line']}: {record['error']}")


@dataclass(frozen=True)
class Batch:
    params: SamplingParams
    speculation: Speculation
    template: dict[str, Any] | None
    raw: bool

    def answer(self, llm: "LLM", job: Job, put: Callable[[int, Record], None]) -> None:
        prompts = {}
        for index, entry in job:
            try:
                if entry.error:
                    raise DrafttreeError(entry.error)
                prompt = as_chat(entry.prompt) if llm.has_chat_template and not self.raw else entry.prompt
                llm.encode(prompt, chat_template_kwargs=self.template, tools=self.params._structure().tools)
                prompts[index] = prompt
            except DrafttreeError as error:
                put(index, {"error": str(error)})
        indices = list(prompts)
        requests = [
            llm._intake.request(prompt, self.params, self.speculation, self.template) for prompt in prompts.values()
        ]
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


def _jobs(entries: list[Entry], size: int) -> list[Job]:
    return [list(enumerate(entries[start : start + size], start)) for start in range(0, len(entries), size)]


def _run_on_ray(batch: Batch, load: Load, ray: Replicas, entries: list[Entry], writer: OrderedWriter) -> None:
    from drafttree.cluster import connect, distribute

    jobs = _jobs(entries, min(PROMPTS_PER_JOB, -(-len(entries) // ray.number)))
    with connect(ray.address, ray.number, load, load.flags["threads"]) as workers:
        for records in distribute(workers, batch.collect, jobs):
            for index, record in records.items():
                writer.put(index, record)


def run_batch(batch: Batch, load: Load, ray: Replicas | None, source: Path, target: Path | None) -> None:
    entries = read_prompts(source)
    if target and target.is_file() and target.stat().st_size:
        raise DrafttreeError(f"{target} already holds data; name another file, or remove it.")
    with target.open("a", encoding="utf-8") if target else nullcontext(sys.stdout) as file:
        llm = None if ray else load()
        with progress("Generating", len(entries)) as advance:
            writer = OrderedWriter(entries, file, advance)
            if llm:
                for job in _jobs(entries, PROMPTS_AT_ONCE):
                    batch.answer(llm, job, writer.put)
            elif ray:
                _run_on_ray(batch, load, ray, entries, writer)
    if errors := writer.errors:
        raise DrafttreeError(f"{len(errors)} of {len(entries)} lines of {source} failed; the first is {errors[0]}")
