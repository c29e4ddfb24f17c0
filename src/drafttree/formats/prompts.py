"""What the records of a prompt, corpus or training file mean."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.decoding import read_text
from drafttree.formats.records import JSON_SUFFIXES, Ambiguous, Record, filled_lines, json_records
from drafttree.formats.settings import FIELDS, PREDICTION, read_setting, setting_name
from drafttree.formats.tables import TABLE_SUFFIXES, Row, csv_records, looks_like_csv
from drafttree.formats.workbooks import WORKBOOK_SUFFIXES, workbook_records
from drafttree.params import Prompt, SamplingParams

KEYS = ("prompt", "messages", "turns", "conversations", "text")  # The first that a record has is its prompt.
TEMPLATE = "chat_template_kwargs"
OWN_KEYS = frozenset({*KEYS, *FIELDS, "id", "question_id", "system", TEMPLATE, "role", "content"})
TEXT_SUFFIXES = (".txt", ".text", ".md")
SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Entry:
    """One record of a prompt file: a prompt with its own settings, or the reason why it holds none."""

    line: int
    prompt: Prompt = ""
    id: Any = None
    category: str | None = None
    error: str | None = None
    reference: str | None = None  # A good answer.
    answer: str | None = None  # The one that a ShareGPT conversation ended with.
    is_text: bool = False  # A line of plain text, or a record's `text`: maybe a part of a document, and no question.
    system: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Fields of SamplingParams, not yet checked.
    template: Mapping[str, Any] = field(default_factory=dict)  # Its chat_template_kwargs.
    columns: Mapping[str, Any] = field(default_factory=dict)  # All else in the record. None of it reaches the model.

    @property
    def overrides(self) -> dict[str, Any]:
        """All that the record sets beside its prompt, by name."""
        chat = {"system": self.system, TEMPLATE: self.template}
        return {name: value for name, value in chat.items() if value} | dict(sorted(self.settings.items()))

    @property
    def prediction(self) -> str | None:
        """The text in its column `prediction`, if it has any."""
        values = (value for key, value in self.columns.items() if setting_name(key) == PREDICTION)
        return next((value for value in values if isinstance(value, str)), None)

    def asked(self, chats: bool) -> Prompt:
        """The prompt with its system message. For a model that `chats`, text becomes a user's message."""
        prompt: Any = as_asked(self.prompt, chats)
        if not prompt or not (self.system or self.template):
            return as_asked(self.prompt, chats)
        if not isinstance(prompt[0], dict):
            raise DrafttreeError(
                f"{'system' if self.system else TEMPLATE} needs a chat, and this prompt is raw text or token ids; "
                "use a chat model without --raw, or remove that field."
            )
        if not self.system:
            return list(prompt)
        has_own = prompt[0].get("role") in ("system", "developer")
        if has_own and prompt[0].get("content") == self.system:
            return list(prompt)
        if has_own and isinstance(prompt[0].get("content"), str):  # Many templates allow only one.
            return [prompt[0] | {"content": f"{self.system}\n\n{prompt[0]['content']}"}, *prompt[1:]]
        return [{"role": "system", "content": self.system}, *prompt]

    def params(self, defaults: SamplingParams) -> SamplingParams:
        """The record's settings, over those of the command."""
        settings = {**self.settings, PREDICTION: self.prediction} if self.prediction else self.settings
        return dataclasses.replace(defaults, **settings) if settings else defaults

    def template_kwargs(self, defaults: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """The record's chat_template_kwargs, over those of the command."""
        return {**(defaults or {}), **self.template} or None


def read_prompts(path: Path, strict: bool = False) -> list[Entry]:
    """Plain text has a prompt on each line. A bad record becomes an entry with an error or, if `strict`, raises it."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return list(_entries(path, workbook_records(path, KEYS), strict))
    text = read_text(path)
    if (found := _records(path, text)) is None:
        _warn_of_structure(path, text)
        found = (Record(number, {"text": line}) for number, line in filled_lines(text))
    records = list(found)
    if suffix not in JSON_SUFFIXES and records and all(isinstance(record.value, str | list) for record in records):
        warnings.warn(
            f'{path} is all JSON, and is read so. To keep its quotes or brackets, write {{"prompt": "..."}}.',
            stacklevel=2,
        )
    return list(_entries(path, records, strict))


def read_corpus(path: Path) -> list[str]:
    """The texts and messages of a file of prompts. Any other file, such as a config in JSON, is one text."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _texts(path, workbook_records(path, KEYS))
    text = read_text(path)
    try:
        return _texts(path, _records(path, text) or ())
    except DrafttreeError:
        if path.suffix.lower() == ".jsonl":
            raise
        return [text]


def warn_of_unused(path: Path, entries: Sequence[Entry], command: str, used: Collection[str]) -> None:
    """Names the settings and columns of a file that are not among those that `command` has `used`."""
    names = dict.fromkeys(name for entry in entries for name in (*entry.settings, *entry.columns))
    if unused := [repr(name) for name in names if setting_name(name) not in used]:
        warnings.warn(f"{command} does not use these fields of {path}: {', '.join(unused)}.", stacklevel=2)


def _records(path: Path, text: str) -> Iterator[Record] | None:
    """None for plain text. A file that is named as neither table nor text, such as a pipe, may be either."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return csv_records(str(path), text, KEYS)
    records = json_records(path, text)
    if records is None and suffix not in TEXT_SUFFIXES and looks_like_csv(text, KEYS):
        warnings.warn(f"{path} is read as CSV with a header. If each line is a prompt, name it .txt.", stacklevel=2)
        return csv_records(str(path), text, KEYS)
    return records


def _warn_of_structure(path: Path, text: str) -> None:
    """Tells of plain text that may be meant as records."""
    if looks_like_csv(text, KEYS):
        warnings.warn(
            f"{path} looks like a table, but each line is a prompt. If it is one, name it .csv.", stacklevel=2
        )
    elif any(line.startswith('{"') for _, line in filled_lines(text)):
        warnings.warn(f"{path} has some JSON, but each line is a prompt. If it is JSONL, name it .jsonl.", stacklevel=2)


def _texts(path: Path, records: Iterable[Record]) -> list[str]:
    texts = []
    for entry in _entries(path, records, strict=True):
        contents = [part.get("content") for part in as_asked(entry.prompt, True) if isinstance(part, dict)]
        texts += [part for part in (entry.system, *contents, entry.answer) if isinstance(part, str)]
    return texts


def _entries(path: Path, records: Iterable[Record], strict: bool) -> Iterator[Entry]:
    entry = None
    for entry in map(_entry, records):
        if strict and entry.error:
            raise DrafttreeError(f"{path}, line {entry.line}: {entry.error}")
        yield entry
    if entry is None:
        raise DrafttreeError(f'{path} holds no prompts; write one per line, as {{"prompt": "..."}}.')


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
    given = record.value if isinstance(record.value, dict) else {"prompt": record.value}
    is_row = isinstance(given, Row)
    identity = None
    columns = {key: value for key, value in given.items() if setting_name(key) not in OWN_KEYS}
    try:
        fields = _folded({key: cell for key, cell in given.items() if cell} if is_row else given)
        id_key = "id" if "id" in fields else "question_id"
        identity = fields.get(id_key)
        if isinstance(given, Ambiguous):
            raise ValueError(f"The key {given.key!r} comes twice; remove one.")
        key = next((key for key in KEYS if fields.get(key) not in (None, [])), "prompt")
        prompt, answer = _prompt(key, fields.get(key), is_row)
        settings = _settings(given, is_row)
    except ValueError as error:
        return Entry(record.line, id=identity, error=str(error), columns=columns)

    for spelling, value in given.items():  # Such as a `text` beside the `prompt`.
        name = spelling.strip().lower()
        is_spare = setting_name(name) in (*KEYS, "id", "question_id", "role", "content") and value not in (None, "", [])
        if is_spare and (name not in (key, id_key) or fields[name] != value):
            columns[spelling] = value
    if key == "turns" and (later := _later_turns(json.loads(fields[key]) if is_row else fields[key])):
        columns.setdefault("later_turns", later)
    if answer is not None:
        columns.setdefault("last_answer", answer)
    category = fields.get("category")
    return Entry(
        record.line,
        prompt,
        identity,
        category=None if category is None else str(category),
        reference=_reference(fields.get("reference", answer)),
        answer=answer,
        is_text=key == "text",
        system=settings.pop("system", None),
        template=settings.pop(TEMPLATE, {}),
        settings=settings,
        columns=columns,
    )


def _settings(given: Mapping[str, Any], is_row: bool) -> dict[str, Any]:
    """A record's system message, chat_template_kwargs and fields of SamplingParams. Empty ones are not set."""
    settings: dict[str, Any] = {}
    for key, value in given.items():
        name = setting_name(key)
        if (name not in FIELDS and name not in ("system", TEMPLATE)) or value is None or value == "":
            continue
        value = value if name == "system" else read_setting(name, value, is_row)
        if name in settings and settings[name] != value:
            raise ValueError(f"Two keys set {name}, and one is {key!r}; remove one.")
        settings[name] = value
    if isinstance(settings.get("logprobs"), bool):  # OpenAI's chats give the number of alternatives apart.
        settings["logprobs"] = (given.get("top_logprobs") or 0) if settings["logprobs"] else None
    if not isinstance(settings.get("system", ""), str):
        raise ValueError(f"system is {settings['system']!r:.80}; give text.")
    if not isinstance(settings.get(TEMPLATE, {}), dict):
        raise ValueError(f"{TEMPLATE} is {settings[TEMPLATE]!r:.80}; give a JSON object.")
    return settings


def _reference(value: Any) -> str | None:
    """Spec-Bench has one for each turn."""
    first = value[0] if value and isinstance(value, list) else value
    return first if isinstance(first, str) else None


def _later_turns(turns: Any) -> list[Any]:
    return turns[1:] if isinstance(turns, list) and turns and not isinstance(turns[0], dict) else []


def _prompt(key: str, value: Any, is_cell: bool) -> tuple[Prompt, str | None]:
    """The prompt and the reference answer: Spec-Bench's first turn, or a ShareGPT chat less its last answer."""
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
