"""Reads a GGUF file's vocabulary, and restores what converters leave out of the model's tokenizer.json."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from drafttree.formats.checkpoint import NORMAL, SPACE, UNKNOWN, USER_DEFINED, Vocabulary
from drafttree.formats.gguf import refuse_damaged
from drafttree.formats.gguf_end_tokens import END_ROLES, find_end_tokens

if TYPE_CHECKING:
    from drafttree.formats.gguf_checkpoint import Metadata

# The real splitter, by the architecture and the name in the file. "default" is Ollama's name for one it does not know.
MISNAMED_SPLITTERS = {
    ("smollm3", "smaug-bpe"): "smollm3",  # Unlike Smaug's, it has ignore_merges.
    ("gptoss", "default"): "gpt-4o",
    ("gpt-oss", "default"): "gpt-4o",
    ("lfm2", "default"): "lfm2",
    ("lfm2moe", "default"): "lfm2",
    ("mistral3", "default"): "tekken",
}
INFILL_ROLES = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")  # Old files have the last three.
LLAMA3_END_OF_TURN = 128009
PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def _model_and_splitter(metadata: "Metadata", tokens: list[str]) -> tuple[str, str]:
    model = metadata.get("tokenizer.ggml.model", str)
    splitter = metadata.get("tokenizer.ggml.pre", str, "") or "default"
    if model == "gemma4" or (model, splitter) == ("llama", "gemma4"):  # The latter is Ollama's label.
        return "gemma4", "gemma4"
    if splitter == "default" and tokens[LLAMA3_END_OF_TURN : LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]:
        return model, "llama-bpe"
    return model, MISNAMED_SPLITTERS.get((metadata.architecture, splitter), splitter)


def _with_runs_of_spaces_as_pieces(vocabulary: Vocabulary) -> Vocabulary:
    """Gemma 3's vocabulary. The converter spells its runs of spaces as plain text, and drops their scores."""
    tokens = list(vocabulary.tokens)
    scores = list(vocabulary.scores)
    for number, kind in enumerate(vocabulary.kinds):
        if kind == USER_DEFINED and scores and not tokens[number].strip(" " + SPACE):
            tokens[number] = SPACE * len(tokens[number])
            scores[number] = math.inf  # SentencePiece takes a user-defined piece before any other.
    return replace(vocabulary, tokens=tokens, scores=scores)


def _with_phi3_stripping(vocabulary: Vocabulary) -> Vocabulary:
    """Phi-3's vocabulary. Most of its added tokens take the whitespace after them, which GGUF cannot say."""
    added = (number for number, kind in enumerate(vocabulary.kinds) if UNKNOWN <= kind <= USER_DEFINED)
    rstrip = frozenset(number for number in added if vocabulary.tokens[number] not in PHI3_KEEPS_SPACE_AFTER)
    return replace(vocabulary, rstrip=rstrip)


def _is_phi3(metadata: "Metadata") -> bool:
    """Some of its files have Llama's architecture, and are known by their name, as in llama.cpp."""
    name = str(metadata.get("general.name", object, "")).lower()
    return metadata.architecture == "phi3" or "phi-3" in name or "phi3" in name


def read_vocabulary(metadata: "Metadata") -> Vocabulary:
    def setting(key: str, kind: type, default: Any) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", kind, default)

    def is_token(number: int | None) -> bool:
        return number is not None and 0 <= number < len(tokens)

    tokens = metadata.items("tokenizer.ggml.tokens", str)
    if not tokens:
        refuse_damaged(metadata.path, "it has no tokenizer.ggml.tokens")
    model, splitter = _model_and_splitter(metadata, tokens)
    is_sentencepiece = model == "llama"
    is_gemma3 = metadata.architecture == "gemma3"

    defaults = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    roles = ("bos", "unknown", "padding", *END_ROLES, *INFILL_ROLES)
    ids = {role: setting(f"{role}_token_id", int, defaults.get(role)) for role in roles}
    named = {role: number for role, number in ids.items() if is_token(number)}
    ends = find_end_tokens(tokens, named)
    listed_ends = filter(is_token, metadata.items("tokenizer.ggml.eos_token_ids", int))  # Ollama's key.
    vocabulary = Vocabulary(
        path=metadata.path,
        model=model,
        splitter=splitter,
        tokens=tokens,
        kinds=metadata.items("tokenizer.ggml.token_type", int, len(tokens)) or [NORMAL] * len(tokens),
        scores=metadata.items("tokenizer.ggml.scores", float, len(tokens)),
        merges=metadata.items("tokenizer.ggml.merges", str),
        named=named,
        end_tokens=sorted({*ends.ids, *listed_ends}),
        also_control=ends.found_by_text,
        # Gemma 4 needs its start token, although some of its files say otherwise.
        adds_start=splitter == "gemma4" or setting("add_bos_token", bool, None),
        adds_space=setting("add_space_prefix", bool, is_sentencepiece and not is_gemma3),
        template=metadata.get("tokenizer.chat_template", str, None),
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, None),
    )
    if is_sentencepiece and is_gemma3:
        return _with_runs_of_spaces_as_pieces(vocabulary)
    if is_sentencepiece and _is_phi3(metadata):
        return _with_phi3_stripping(vocabulary)
    return vocabulary
