"""Builds a tokenizer from the vocabulary in a GGUF file."""

from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import UNKNOWN, UNUSED, USER_DEFINED, Checkpoint, Vocabulary
from drafttree.formats.gguf import refuse_damaged

SPACE = "\u2581"
LONGEST_PIECE = 256


class Splitter(NamedTuple):
    """How byte-level BPE cuts text into words. A file gives only its name."""

    pattern: str | None = None  # None is GPT-2's.
    single_digits: bool = False
    composes: bool = False  # Unicode's NFC.
    whole_words: bool = False  # A word that is a token is not merged from its bytes.
    adds_start: bool = False


def _pattern(words: str, digits: str, after_signs: str = r"\r\n") -> str:
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = Splitter(_pattern(_WORDS, r"\p{N}{1,3}"), whole_words=True, adds_start=True)
_QWEN2 = Splitter(_pattern(_WORDS, r"\p{N}"), composes=True)

SPLITTERS = {
    "gpt-2": Splitter(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter(single_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": Splitter(_LLAMA3.pattern),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": Splitter(_pattern(_CASED_WORDS, r"\p{N}", r"\r\n/"), whole_words=True, adds_start=True),
}


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    splitter = SPLITTERS[vocabulary.splitter]
    merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    core = tokenizers.Tokenizer(_model(ids, merges, ignore_merges=splitter.whole_words))
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Digits(individual_digits=True)] * splitter.single_digits
    if splitter.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitter.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitter.pattern))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitter.composes:
        core.normalizer = normalizers.NFC()
    return core


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece, so each cut of a piece is a merge."""
    ranked = sorted(ids, key=lambda piece: -vocabulary.scores[ids[piece]]) if vocabulary.scores else list(ids)
    cuts = ((piece[:at], piece[at:]) for piece in ranked if len(piece) <= LONGEST_PIECE for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown = vocabulary.tokens[vocabulary.named.get("unknown", 0)]
    core = tokenizers.Tokenizer(_model(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = vocabulary.adds_space
    core.normalizer = normalizers.Sequence([*[normalizers.Prepend(SPACE)] * prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * prefix])
    return core


def _model(ids: dict[str, int], merges: list[tuple[str, str]], **options: object) -> BPE:
    for left, right in merges:  # The library may panic at these, which no handler catches quietly.
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"the merge of {left!r:.40} and {right!r:.40} is outside the vocabulary")
    return BPE(ids, merges, **options)


def build_core(checkpoint: Checkpoint, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    builders = {"gpt2": _byte_level, "llama": _sentencepiece}
    known = {"model": (vocabulary.model, list(builders))}
    if vocabulary.model == "gpt2":
        known["pre"] = vocabulary.splitter, list(SPLITTERS)
    for key, (value, choices) in known.items():
        if value not in choices:
            raise DrafttreeError(
                f"{checkpoint.name} has tokenizer.ggml.{key}={value!r:.80}, which is not supported; "
                f"use a file with one of: {', '.join(choices)}; or the model's safetensors."
            )
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    added = [number for number, kind in enumerate(kinds) if UNKNOWN <= kind <= UNUSED and tokens[number]]
    # Added tokens at the end stay outside the BPE model, as in tokenizer.json, so that both have one fingerprint.
    size = len(tokens)
    for number in reversed(added if len(set(tokens)) == size else []):
        size -= number == size - 1
    ids = {tokens[number]: number for number in reversed(range(size))}
    try:
        core = builders[vocabulary.model](vocabulary, dict(reversed(ids.items())))
    except ValueError as error:
        refuse_damaged(vocabulary.path, first_line(error))
    is_special = {number: kinds[number] != USER_DEFINED for number in added}
    is_special.update(dict.fromkeys(vocabulary.also_control, True))
    core.add_tokens([AddedToken(tokens[n], special=is_special[n], normalized=False) for n in sorted(is_special)])

    adds_start = vocabulary.adds_start
    if adds_start is None:
        adds_start = vocabulary.model == "llama" or SPLITTERS[vocabulary.splitter].adds_start
    if adds_start and "bos" in vocabulary.named:
        start = {"id": "start", "ids": [vocabulary.named["bos"]], "tokens": [tokens[vocabulary.named["bos"]]]}
        core.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    return core
