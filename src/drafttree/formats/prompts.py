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


def read_prompts(path: Path) -> list[Entry]:
    """Reads JSONL whose lines hold `prompt`, `messages`, or Spec-Bench's `turns`, of which the first is used."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DrafttreeError(f"Cannot read {path} ({first_line(error)}); give a JSONL file in UTF-8.") from error
    entries = [_parse(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not entries:
        raise DrafttreeError(f'{path} holds no prompts; write one per line, as {{"prompt": "..."}}.')
    return entries


def _parse(number: int, line: str) -> Entry:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Entry(number, error=f'Not valid JSON ({first_line(error)}); write the line as {{"prompt": "..."}}.')
    if not isinstance(record, dict):
        record = {"prompt": record}
    turns = record.get("turns")
    prompt = record.get("prompt", record.get("messages", turns[0] if turns and isinstance(turns, list) else None))
    identity, category = record.get("id", record.get("question_id")), record.get("category")
    if not isinstance(prompt, str | list):
        return Entry(number, id=identity, error='No prompt found; give "prompt", "messages" or "turns".')
    return Entry(number, prompt, identity, None if category is None else str(category))


def as_chat(prompt: Prompt) -> Prompt:
    """Text becomes a user's message. Messages and token ids stay as they are."""
    return [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else prompt
