"""A saved chat: one JSON object, in UTF-8.

Version 1 holds:

    format                 "drafttree-chat"
    format_version         1
    model                  the model that it was saved from
    params                 the fields of `SamplingParams` that were set
    chat_template_kwargs   an object
    messages               in OpenAI's form, any system message first
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.decoding import read_text
from drafttree.formats.settings import FIELDS, read_setting
from drafttree.formats.writing import write_output, writing
from drafttree.params import SamplingParams

FORMAT, VERSION = "drafttree-chat", 1


@dataclass(frozen=True)
class SavedChat:
    model: str
    params: dict[str, Any]
    chat_template_kwargs: dict[str, Any]
    messages: list[dict[str, Any]]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DrafttreeError(f"{path} is not valid JSON ({first_line(error)}); give a file from /save.") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise DrafttreeError(f"{path} is not a saved chat; give a file from /save.")
    return stored


def write_chat(path: Path, chat: SavedChat) -> None:
    """Replaces an earlier saved chat, and no other file."""
    if path.is_file() and path.stat().st_size:
        try:
            _read_object(path)
        except DrafttreeError:
            raise DrafttreeError(f"{path} holds something other than a saved chat; name another file.") from None
    stored = {"format": FORMAT, "format_version": VERSION, **dataclasses.asdict(chat)}
    with writing(path):
        write_output(path, (json.dumps(stored, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def read_chat(path: Path) -> SavedChat:
    stored = _read_object(path)
    if (version := stored.get("format_version")) != VERSION:
        raise DrafttreeError(f"{path} has version {version!r:.20} of the format, and we read {VERSION}; upgrade.")

    def part(key: str, kind: type) -> Any:
        if not isinstance(stored.get(key), kind):
            raise DrafttreeError(f"In {path}, {key} is {stored.get(key)!r:.80}; mend it, or save the chat again.")
        return stored[key]

    params = {name: read_setting(name, value, is_cell=False) for name, value in part("params", dict).items()}
    if unknown := params.keys() - FIELDS:
        raise DrafttreeError(f"{path} has the unknown setting {min(unknown)!r:.80}; remove it.")
    try:
        SamplingParams(**params)
    except DrafttreeError as error:
        raise DrafttreeError(f"In {path}: {error}") from error
    for index, message in enumerate(part("messages", list)):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise DrafttreeError(f"In {path}, message {index} is {message!r:.80}; give it a role and a content string.")
    return SavedChat(part("model", str), params, part("chat_template_kwargs", dict), stored["messages"])
