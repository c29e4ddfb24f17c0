"""What the records of a prompt, corpus or training file mean."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.records import Record, Row, parse_records, read_user_text
from drafttree.params import Prompt

KEYS = ("prompt", "messages", "turns", "conversations", "text")  # The first that a record has is its prompt.
SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Entry:
    """One record of a prompt file: a prompt, or the reason why it holds none."""

    line: int
    prompt: Prompt = ""
    id: Any = None
    category: str | None = None
    error: str | None = None
    reference: str | None = None  # A good answer.
    answer: str | None = None  # The one that a ShareGPT conversation ended with.
    is_text: bool = False  # A line of plain text, or a record's `text`: maybe a part of a document, and no question.


def read_prompts(path: Path, strict: bool = False) -> list[Entry]:
    """Plain text has a prompt on each line. A bad record becomes an entry with an error or, if `strict`, raises it."""
    text = read_user_text(path)
    if (records := parse_records(path, text, KEYS)) is None:
        records = [Record(number, {"text": line}) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return _entries(path, records, strict)


def read_corpus(path: Path) -> list[str]:
    """The texts and messages of a file of prompts. Any other file, such as a config in JSON, is one text."""
    text = read_user_text(path)
    try:
        entries = _entries(path, parse_records(path, text, KEYS) or [], strict=True)
    except DrafttreeError:
        if path.suffix.lower() == ".jsonl":
            raise
        return [text]
    messages = [part for entry in entries for part in as_asked(entry.prompt, True) if isinstance(part, dict)]
    parts = [*(message.get("content") for message in messages), *(entry.answer for entry in entries)]
    return [part for part in parts if isinstance(part, str)]


def _entries(path: Path, records: list[Record], strict: bool) -> list[Entry]:
    entries = [_entry(record) for record in records]
    if not entries:
        raise DrafttreeError(f'{path} holds no prompts; write one per line, as {{"prompt": "..."}}.')
    for entry in entries:
        if strict and entry.error:
            raise DrafttreeError(f"{path}, line {entry.line}: {entry.error}")
    return entries


def _folded(fields: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case. One that is written so already wins over its variants."""
    folded: dict[str, Any] = {}
    for key, value in fields.items():
        name = key.strip().lower()
        if name not in fields and folded.get(name, value) != value and name in (*KEYS, "id", "role", "content"):
            raise ValueError(f"Two keys spell {name!r}, in different letter cases; remove one.")
        folded[name] = fields.get(name, value)
    return folded


def _entry(record: Record) -> Entry:
    if record.error:
        return Entry(record.line, error=record.error)
    identity = None
    try:
        fields = _folded(record.value) if isinstance(record.value, dict) else {"prompt": record.value}
        identity, category = fields.get("id", fields.get("question_id")), fields.get("category")
        key = next((key for key in KEYS if fields.get(key) not in (None, [])), "prompt")
        prompt, answer = _prompt(key, fields.get(key), isinstance(record.value, Row))
    except ValueError as error:
        return Entry(record.line, id=identity, error=str(error))
    reference = fields.get("reference", answer)
    reference = reference[0] if reference and isinstance(reference, list) else reference
    reference, category = reference if isinstance(reference, str) else None, None if category is None else str(category)
    return Entry(record.line, prompt, identity, category, reference=reference, answer=answer, is_text=key == "text")


def _prompt(key: str, value: Any, is_cell: bool) -> tuple[Prompt, str | None]:
    """Of Spec-Bench's turns, the first. Of a ShareGPT conversation, all but its last answer, which comes second."""
    if is_cell and key not in ("prompt", "text"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"The cell under {key!r} is not JSON; give a list, or name the column 'prompt'.") from None
    if key == "turns" and isinstance(value, list) and value and not isinstance(value[0], dict):
        value = value[0]
    if not isinstance(value, str | list):
        raise ValueError('No prompt found; give "prompt", "messages", "turns" or "conversations".')
    if isinstance(value, str):
        return value, None
    messages = [_message(item) if isinstance(item, dict) else item for item in value]
    last = messages[-1] if len(messages) > 1 else None
    if key == "conversations" and isinstance(last, dict) and last.get("role") == "assistant":
        return messages[:-1], last["content"] if isinstance(last.get("content"), str) else None
    return messages, None


def _message(given: dict[str, Any]) -> dict[str, Any]:
    fields = _folded(given)
    if "role" in given:
        return given if "content" in given or "content" not in fields else fields
    if "from" not in fields:
        return fields
    speaker = str(fields["from"]).lower()
    return {"role": SPEAKERS.get(speaker, speaker), "content": fields.get("value")}


def as_asked(prompt: Prompt, chats: bool) -> Prompt:
    """For a model that `chats`, text becomes a user's message. Messages and token ids stay as they are."""
    return [{"role": "user", "content": prompt}] if chats and prompt and isinstance(prompt, str) else prompt
