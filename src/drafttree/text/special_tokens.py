"""The special and added tokens that a tokenizer's config declares, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any

import tokenizers

FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # An added token's options.

# Transformers gives ids to new tokens in this order, and then to those with other names.
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _text(entry: Any) -> Any:
    """A config gives a token as its text, or as an object with the text and flags."""
    return entry.get("content") if isinstance(entry, dict) else entry


def _added_token(entry: Any, special: bool) -> tokenizers.AddedToken:
    flags = {flag: entry[flag] for flag in FLAGS if flag in entry} if isinstance(entry, dict) else {}
    if not isinstance(_text(entry), str):
        raise ValueError(f"{entry!r:.80} is not a token")
    return tokenizers.AddedToken(_text(entry), special=special, **flags)


def _named_entries(config: Mapping[str, Any]) -> dict[str, Any]:
    entries = dict.fromkeys(STANDARD_NAMES)
    entries.update({key: value for key, value in config.items() if key.endswith("_token")})
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), dict):
            entries.update(config[key])
    return {name: entry for name, entry in entries.items() if isinstance(_text(entry), str)}


def _unnamed_entries(config: Mapping[str, Any]) -> list[Any]:
    for key in ("extra_special_tokens", "additional_special_tokens"):  # The second is the older name.
        if isinstance(config.get(key), list) and config[key]:
            return list(config[key])
    return []


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that a chat template can use as variables, such as `eos_token` or `image_token`."""
    return {name: _text(entry) for name, entry in _named_entries(config).items()}


def add_tokens(core: tokenizers.Tokenizer, config: Mapping[str, Any], vocab_size: int) -> None:
    """Adds the tokens that only the config has or makes special, as fine-tunes often do.

    A special token that needs a new id is left as text unless that id is below `vocab_size`, so that the model has an
    embedding for it.
    """
    named = set(named_tokens(config).values())
    present = {token.content: token for token in core.get_added_tokens_decoder().values()}
    entries = [entry for _, entry in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda e: int(e[0]))]
    listed = [_added_token(entry, entry.get("special", False) or entry["content"] in named) for entry in entries]
    core.add_tokens([token for token in listed if repr(token) != repr(present.get(token.content))])

    added = {*present, *(token.content for token in listed)}
    next_id = core.get_vocab_size()
    special = []
    for entry in [*_named_entries(config).values(), *_unnamed_entries(config)]:
        token = _added_token(entry, special=True)
        is_new = core.token_to_id(token.content) is None
        if token.content in added or (is_new and next_id >= vocab_size):
            continue
        if is_new:
            next_id += 1
        added.add(token.content)
        special.append(token)
    core.add_tokens(special)
