"""`drafttree generate --input`: one line of results for each line of prompts, in order."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

from drafttree.cli.options import Load
from drafttree.cli.output import as_record, progress
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, as_chat, read_prompts
from drafttree.params import SamplingParams, Speculation

PROMPTS_AT_ONCE = 256


class OrderedWriter:
    """Writes each record as soon as all before it are written."""

    def __init__(self, entries: list[Entry], file: TextIO) -> None:
        self._entries = entries
        self._file = file
        self._ready: dict[int, dict[str, Any]] = {}
        self._written = 0

    def put(self, index: int, record: dict[str, Any]) -> None:
        entry = self._entries[index]
        self._ready[index] = {"line": entry.line, **({} if entry.id is None else {"id": entry.id}), **record}
        while self._written in self._ready:
            print(json.dumps(self._ready.pop(self._written)), file=self._file, flush=True)
            self._written += 1


def run_batch(
    load: Load,
    source: Path,
    target: Path | None,
    params: SamplingParams,
    speculation: Speculation,
    template: dict[str, Any] | None,
    raw: bool,
) -> None:
    entries = read_prompts(source)
    if target and target.is_file() and target.stat().st_size:
        raise DrafttreeError(f"{target} already holds data; name another file, or remove it.")
    errors = []
    with target.open("a", encoding="utf-8") if target else nullcontext(sys.stdout) as file:
        llm, writer = load(), OrderedWriter(entries, file)
        with progress("Generating", len(entries)) as advance:

            def finish(index: int, record: dict[str, Any]) -> None:
                writer.put(index, record)
                advance()

            def run(prompts: dict[int, Any]) -> None:
                indices = list(prompts)
                llm.generate_batch(
                    list(prompts.values()),
                    params,
                    speculation,
                    chat_template_kwargs=template,
                    on_result=lambda i, r: finish(indices[i], as_record(r)),
                )

            prompts = {}
            for index, entry in enumerate(entries):
                try:
                    if entry.error:
                        raise DrafttreeError(entry.error)
                    prompt = as_chat(entry.prompt) if llm.has_chat_template and not raw else entry.prompt
                    llm.encode(prompt, chat_template_kwargs=template)
                    prompts[index] = prompt
                except DrafttreeError as error:
                    errors.append(f"line {entry.line}: {error}")
                    finish(index, {"error": str(error)})
                if len(prompts) == PROMPTS_AT_ONCE or index == len(entries) - 1:
                    run(prompts)
                    prompts = {}
    if errors:
        raise DrafttreeError(f"{len(errors)} of {len(entries)} lines of {source} failed; the first is {errors[0]}")
