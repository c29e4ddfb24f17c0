"""Puts a tokenizer together from the places where checkpoints keep its parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import TEMPLATE_FILES, Checkpoint, read_json, read_text
from drafttree.text.tokenizer import Tokenizer
from drafttree.text.vocabulary import build_core

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # Of an added token.


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        return read_tokenizer(checkpoint.folder)
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special_tokens = {roles[key]: vocabulary.tokens[id] for key, id in vocabulary.named.items() if key in roles}
    return Tokenizer(build_core(checkpoint, vocabulary), special_tokens, vocabulary.template, vocabulary.tool_template)


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise DrafttreeError(f"{folder} has no tokenizer.json; write one with transformers' save_pretrained.")
    try:
        core = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises the base class.
        raise DrafttreeError(f"{path} is damaged ({first_line(error)}); download it again.") from error
    config = read_json(folder / "special_tokens_map.json", optional=True)
    config.update(
        {k: v for k, v in read_json(folder / "tokenizer_config.json", optional=True).items() if v is not None}
    )
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    special_tokens = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
    try:
        _add_tokens(core, config, special_tokens)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DrafttreeError(
            f"The added tokens in {folder / 'tokenizer_config.json'} are damaged ({first_line(error)}); "
            "download it again."
        ) from error
    return Tokenizer(core, special_tokens, *_templates(folder, config))


def _add_tokens(core: tokenizers.Tokenizer, config: Mapping[str, Any], special_tokens: Mapping[str, str]) -> None:
    """Fine-tunes often add tokens, or make them special, in the config alone. Transformers honours that."""
    present = {token.content: token for token in core.get_added_tokens_decoder().values()}
    added = {}
    for _, fields in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        flags = {flag: fields[flag] for flag in FLAGS if flag in fields}
        flags["special"] = flags.get("special", False) or fields["content"] in special_tokens.values()
        added[fields["content"]] = tokenizers.AddedToken(fields["content"], **flags)
    for piece in special_tokens.values():
        if piece not in added and piece not in present and core.token_to_id(piece) is not None:
            added[piece] = tokenizers.AddedToken(piece, special=True)
    core.add_tokens([token for piece, token in added.items() if repr(token) != repr(present.get(piece))])


def _templates(folder: Path, config: Mapping[str, Any]) -> list[str | None]:
    """The usual one, and any that is meant for tools. Files of their own win over the config."""
    given = config.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(given, list):
        given = {str(item.get("name")): item.get("template") for item in given if isinstance(item, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    files = {name: read_text(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
    found = [files.get(name, None if "default" in files else named.get(name)) for name in TEMPLATE_FILES]
    return [template if isinstance(template, str) else None for template in found]
