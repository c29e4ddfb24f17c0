"""The prompts that a benchmark runs."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry, read_prompts
from drafttree.llm import LLM
from drafttree.params import Result, SamplingParams, Speculation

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
    shortened = [_shorten(entry, max_chars) for entry in entries]
    if cut := [entry.line for entry, short in zip(entries, shortened, strict=True) if short is not entry]:
        warnings.warn(
            f"{len(cut)} of {len(entries)} prompts are cut to {max_chars} characters, the first on line {cut[0]}. "
            "--max-chars 0 keeps them whole.",
            stacklevel=2,
        )
    return shortened


def _shorten(entry: Entry, max_chars: int) -> Entry:
    """Keeps the start, and the last sixth, where a question usually is."""
    text, tail = entry.prompt, max_chars // 6
    if not isinstance(text, str) or not 0 < max_chars < len(text):
        return entry
    return dataclasses.replace(entry, prompt=text[: max_chars - tail] + text[len(text) - tail :])


def encode(llm: LLM, entries: list[Entry], template: dict[str, Any] | None, params: SamplingParams) -> list[Entry]:
    """Checks and tokenizes the entries, so that a bad one is found before anything is measured.

    An entry with tools or a schema stays a chat, which its grammar needs. It then has its system message in its prompt,
    and the command's `template` in its own.
    """
    encoded = []
    for entry in entries:
        kwargs = entry.template_kwargs(template)
        try:
            prompt = entry.asked(llm.has_chat_template)
            own = entry.params(params)
            tokens = llm.encode(prompt, chat_template_kwargs=kwargs, tools=own.tools)
        except DrafttreeError as error:
            raise DrafttreeError(f"Line {entry.line}: {error}") from error
        if own.tools or own.response_format is not None:
            encoded.append(dataclasses.replace(entry, prompt=prompt, system=None, template=kwargs or {}))
        else:
            encoded.append(dataclasses.replace(entry, prompt=tokens, system=None, template={}))
    return encoded


def token_ids(llm: LLM, encoded: Entry) -> list[int]:
    """The prompt of an entry from `encode`, as the model reads it."""
    return llm.encode(encoded.prompt, chat_template_kwargs=encoded.template, tools=encoded.settings.get("tools"))


def generate(llm: LLM, encoded: Entry, params: SamplingParams, speculation: Speculation | None = None) -> Result:
    """Answers an entry from `encode`, with its own settings over `params`."""
    return llm.generate(encoded.prompt, encoded.params(params), speculation, chat_template_kwargs=encoded.template)
