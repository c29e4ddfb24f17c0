"""The prompts that a benchmark runs."""

import dataclasses
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, as_asked, read_prompts
from drafttree.llm import LLM

BUILT_IN = {
    "writing": "Write the opening paragraph of a story about a lighthouse keeper who receives a strange parcel.",
    "explanation": "Explain why bread dough rises, and what changes when it is left in a cold room overnight.",
    "code": "Write a Python function that merges two sorted lists into one sorted list, with a docstring.",
    "math": "A train covers 180 km in 2 hours, then 120 km in 3 hours. What is its average speed? Show each step.",
    "translation": "Translate into French: The market opens at seven, but the best fish is gone before eight.",
    "summary": (
        "Summarize this in two sentences. The town council met on Tuesday to decide the future of the old tram depot. "
        "Residents of the east bank asked for a covered market, while the school board argued for a sports hall. An "
        "engineer reported that the roof must be replaced in either case, at a cost of two million. After three hours "
        "the council voted to repair the roof first, and to put the two plans to a public vote in the spring."
    ),
}


def load_prompts(path: Path | None, every: int, max_chars: int) -> list[Entry]:
    own = [Entry(line, text, category=category) for line, (category, text) in enumerate(BUILT_IN.items(), 1)]
    entries = (read_prompts(path, strict=True) if path else own)[::every]
    return [_shorten(entry, max_chars) for entry in entries]


def _shorten(entry: Entry, max_chars: int) -> Entry:
    """Keeps the start, and the last sixth, where a question usually is."""
    text, tail = entry.prompt, max_chars // 6
    if not isinstance(text, str) or not 0 < max_chars < len(text):
        return entry
    return dataclasses.replace(entry, prompt=text[: max_chars - tail] + text[len(text) - tail :])


def encode(llm: LLM, entries: list[Entry], template: dict[str, Any] | None) -> list[Entry]:
    """Tokenizes up front, so that a bad prompt is found before anything is measured."""
    encoded = []
    for entry in entries:
        try:
            tokens = llm.encode(as_asked(entry.prompt, llm.has_chat_template), chat_template_kwargs=template)
        except DrafttreeError as error:
            raise DrafttreeError(f"Line {entry.line}: {error}") from error
        encoded.append(dataclasses.replace(entry, prompt=tokens))
    return encoded
