"""Users' prompt files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.params import Prompt


@dataclass(frozen=True)
class Entry:
    """One line of a prompt file: a prompt, or the reason why it holds none."""

    line: int
    prompt: Prompt = ""
    id: Any = None
    category: str | None = None
    error: str | None = None
    reference: str | None = None  # A good answer.


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DrafttreeError(f"Cannot read {path} ({first_line(error)}); give a text file in UTF-8.") from error


def read_corpus(path: Path) -> list[str]:
    """A JSONL file's texts and messages, or any other file as one text."""
    if path.suffix.lower() != ".jsonl":
        return [_read(path)]
    parts = [part for entry in read_prompts(path, strict=True) for part in as_chat(entry.prompt)]
    return [part["content"] for part in parts if isinstance(part, dict) and isinstance(part.get("content"), str)]


def read_prompts(path: Path, strict: bool = False) -> list[Entry]:
    """Reads JSONL whose lines hold `prompt` (or `text`), `messages`, or Spec-Bench's `turns`, (the first).

    A bad line becomes an entry with an error or, if `strict`, raises it.
    """
    text = _read(path)
    entries = [_parse(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not entries:
        raise DrafttreeError(f'{path} holds no prompts; write one per line, as {{"prompt": "..."}}.')
    for entry in entries:
        if strict and entry.error:
            raise DrafttreeError(f"{path}, line {entry.line}: {entry.error}")
    return entries


def _parse(number: int, line: str) -> Entry:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Entry(number, error=f'Not valid JSON ({first_line(error)}); write the line as {{"prompt": "..."}}.')
    if not isinstance(record, dict):
        record = {"prompt": record}
    turns = record.get("turns")
    prompt = record.get(
        "prompt", record.get("messages", turns[0] if turns and isinstance(turns, list) else record.get("text"))
    )
    identity, category = record.get("id", record.get("question_id")), record.get("category")
    if not isinstance(prompt, str | list):
        return Entry(number, id=identity, error='No prompt found; give "prompt", "messages" or "turns".')
    reference = record.get("reference")
    reference = reference[0] if reference and isinstance(reference, list) else reference
    category = None if category is None else str(category)
    return Entry(number, prompt, identity, category, reference=reference if isinstance(reference, str) else None)


def as_chat(prompt: Prompt) -> Prompt:
    """Text becomes a user's message. Messages and token ids stay as they are."""
    return [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else prompt
