"""Puts a tokenizer together from the places where checkpoints keep its parts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from drafttree.errors import DamagedFile, DrafttreeError, first_line
from drafttree.formats.checkpoint import TEMPLATE_FILES, Checkpoint, read_json, read_text
from drafttree.text.special_tokens import add_tokens, named_tokens
from drafttree.text.tokenizer import Tokenizer
from drafttree.text.vocabulary import build_core


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        vocab_size = checkpoint.config.get("vocab_size")
        return read_tokenizer(checkpoint.folder, vocab_size if isinstance(vocab_size, int) else 0)
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special_tokens = {roles[key]: vocabulary.tokens[id] for key, id in vocabulary.named.items() if key in roles}
    return Tokenizer(build_core(checkpoint, vocabulary), special_tokens, vocabulary.template, vocabulary.tool_template)


def read_tokenizer(folder: Path, vocab_size: int = 0) -> Tokenizer:
    """The tokenizer in a folder. Its config may add special tokens with new ids below the model's `vocab_size`."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise DrafttreeError(f"{folder} has no tokenizer.json; write one with transformers' save_pretrained.")
    try:
        core = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises the base class.
        raise DamagedFile(path, f"{path} is damaged ({first_line(error)})") from error
    config_path = folder / "tokenizer_config.json"
    config = read_json(folder / "special_tokens_map.json", optional=True)
    config.update({key: value for key, value in read_json(config_path, optional=True).items() if value is not None})
    try:
        add_tokens(core, config, vocab_size)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"The added tokens in {config_path} are damaged ({first_line(error)})"
        raise DamagedFile(config_path, problem) from error
    template, tool_template = _templates(folder, config)
    return Tokenizer(core, named_tokens(config), template, tool_template, config.get("response_template"))


def read_template(given: Any) -> str | None:
    """The text of a chat template that a user gives as a file, or as the text itself."""
    if given is None or (isinstance(given, str) and _is_jinja(given)):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(given)):
        raise DrafttreeError(f"chat_template is {given!r:.80}; give the path of a Jinja template, or its text.")
    if not _is_jinja(source := read_text(Path(path))):
        raise DrafttreeError(f"chat_template is {path}, which holds no Jinja template; give a file of one.")
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _templates(folder: Path, config: Mapping[str, Any]) -> list[str | None]:
    """The usual one, and any that is meant for tools. Files of their own win over the config."""
    given = config.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(given, list):
        given = {str(item.get("name")): item.get("template") for item in given if isinstance(item, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    files = {name: read_text(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
    found = [files.get(name, None if "default" in files else named.get(name)) for name in TEMPLATE_FILES]
    return [template if isinstance(template, str) else None for template in found]
