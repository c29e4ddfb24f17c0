"""Builds a tokenizer from the vocabulary in a GGUF file."""

from typing import NoReturn

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import SPACE, UNKNOWN, UNUSED, USER_DEFINED, Checkpoint, Vocabulary
from drafttree.formats.gguf import refuse_damaged
from drafttree.text.splitters import SPLITTERS, Splitter

LONGEST_PIECE = 256
COMMON_SPLITTERS = "gpt-2, gpt-4o, llama-bpe, qwen2, qwen35 or tekken"

Merges = list[tuple[str, str]]


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    """The file's merges. The library checks them, but panics at one that is longer than every token."""
    longest = max(map(len, map(str.encode, ids)), default=0)
    for merge in vocabulary.merges:
        if len(merge.encode()) > longest and len(merge.replace(" ", "", 1).encode()) > longest:
            refuse_damaged(vocabulary.path, f"the merge {merge!r:.80} is outside the vocabulary")
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _scored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    """SentencePiece's merges. It joins the pair that makes the best-scored piece, so each cut of one is a merge."""

    def rank(piece: str) -> tuple[float, int]:
        # Runs of whitespace tie. SentencePiece then joins the leftmost pair, which grows one run as far as it goes.
        run = 0 if piece.strip(SPACE + "\n\t") else len(piece)
        return -vocabulary.scores[ids[piece]], -run

    ranked = sorted(ids, key=rank) if vocabulary.scores else list(ids)
    return [
        (left, right)
        for piece in ranked
        if len(piece) <= LONGEST_PIECE
        for at in range(1, len(piece))
        if (left := piece[:at]) in ids and (right := piece[at:]) in ids
    ]


def _model(vocabulary: Vocabulary, ids: dict[str, int], merges: Merges, **options: object) -> BPE:
    try:
        return BPE(ids, merges, **options)
    except Exception as error:  # The library raises the base class.
        refuse_damaged(vocabulary.path, f"a merge is outside the vocabulary: {first_line(error)!r:.120}")


def _over_bytes(vocabulary: Vocabulary, ids: dict[str, int], splitter: Splitter) -> tokenizers.Tokenizer:
    """Byte-level BPE, within the words that the splitter cuts."""
    model = _model(vocabulary, ids, _listed_merges(vocabulary, ids), ignore_merges=splitter.ignore_merges)
    core = tokenizers.Tokenizer(model)
    if splitter.nfc:
        core.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitter.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitter.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitter.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitter.pattern))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    return core


def _over_characters(vocabulary: Vocabulary, ids: dict[str, int], merges: Merges) -> tokenizers.Tokenizer:
    """BPE over the characters of the whole text. One that has no token falls back to its bytes."""
    unknown = vocabulary.tokens[vocabulary.named.get("unknown", 0)]
    core = tokenizers.Tokenizer(_model(vocabulary, ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.adds_space:
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    core.normalizer = normalizers.Sequence(normalizing)
    core.decoder = decoders.Sequence(decoding)
    return core


def _find_splitter(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Splitter | None:
    """The splitter of a BPE vocabulary, or None for SentencePiece. Other tokenizers are refused."""

    def refuse(key: str, value: str, choices: str) -> NoReturn:
        raise DrafttreeError(
            f"{checkpoint.name} has tokenizer.ggml.{key}={value!r:.80}, which is not supported; "
            f"use a file with {choices}, or the model's safetensors."
        )

    if vocabulary.model == "llama":
        return None
    if vocabulary.model not in ("gpt2", "gemma4"):
        refuse("model", vocabulary.model, "gpt2, gemma4 or llama")
    if vocabulary.splitter not in SPLITTERS:
        refuse("pre", vocabulary.splitter, f"one such as {COMMON_SPLITTERS}")
    return SPLITTERS[vocabulary.splitter]


def _model_ids(tokens: list[str], added: list[int]) -> dict[str, int]:
    """The BPE model's ids. Added tokens at the end stay outside, as in tokenizer.json, to give the same fingerprint."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):  # A repeated token has its first id.
        first = {tokens[number]: number for number in reversed(range(len(tokens)))}
        return dict(reversed(first.items()))
    for number in reversed(added):
        if number == len(ids) - 1:
            ids.popitem()
    return ids


def _added_tokens(vocabulary: Vocabulary, added: list[int]) -> list[AddedToken]:
    is_special = {number: vocabulary.kinds[number] != USER_DEFINED for number in added}
    is_special.update(dict.fromkeys(vocabulary.also_control, True))
    return [
        AddedToken(vocabulary.tokens[number], special=special, normalized=False, rstrip=number in vocabulary.rstrip)
        for number, special in sorted(is_special.items())
    ]


def build_core(checkpoint: Checkpoint, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    splitter = _find_splitter(checkpoint, vocabulary)
    tokens = vocabulary.tokens
    added = [number for number, kind in enumerate(vocabulary.kinds) if UNKNOWN <= kind <= UNUSED and tokens[number]]
    ids = _model_ids(tokens, added)
    if splitter is None:
        core = _over_characters(vocabulary, ids, _scored_merges(vocabulary, ids))
    elif splitter.byte_level:
        core = _over_bytes(vocabulary, ids, splitter)
    else:
        core = _over_characters(vocabulary, ids, _listed_merges(vocabulary, ids))
    core.add_tokens(_added_tokens(vocabulary, added))

    adds_start = vocabulary.adds_start
    if adds_start is None:
        adds_start = splitter is None or splitter.adds_start
    if adds_start and "bos" in vocabulary.named:
        start = {"id": "start", "ids": [vocabulary.named["bos"]], "tokens": [tokens[vocabulary.named["bos"]]]}
        core.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    return core
