"""The pre-tokenizers of BPE vocabularies, by the names that GGUF files give them in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Splitter(NamedTuple):
    """How a BPE tokenizer cuts text into words, with the other settings that its name implies."""

    pattern: str | None = None  # None is GPT-2's.
    byte_level: bool = True  # If not, the whole text is one word of characters, as in SentencePiece.
    single_digits: bool = False
    nfc: bool = False  # Text is first put in Unicode's composed form.
    ignore_merges: bool = False  # A word that is a token is not merged from its bytes.
    adds_start: bool = False  # Unless the file says otherwise.


def _pattern(words: str, digits: str, letters: str = r"\p{L}", after_signs: str = r"\r\n") -> str:
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LETTERS_AND_MARKS = r"\p{L}\p{M}"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_LLAMA3 = _pattern(_WORDS, r"\p{N}{1,3}")
_QWEN2 = _pattern(_WORDS, r"\p{N}")
_QWEN35 = _pattern(f"{_CONTRACTION}|{_LEAD}[{_LETTERS_AND_MARKS}]+", r"\p{N}", _LETTERS_AND_MARKS)
_TEKKEN = _pattern(_CASED_WORDS, r"\p{N}", after_signs=r"\r\n/")
_GPT4O = _pattern(f"(?:{_CASED_WORDS}){_CONTRACTION}?", r"\p{N}{1,3}", after_signs=r"\r\n/")

# Each splitter's names. They are llama.cpp's, but for smollm3.
_NAMES = {
    Splitter(): (
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"
    ),
    Splitter(nfc=True): "olmo mpt",
    Splitter(single_digits=True): "smollm starcoder refact codeshell exaone minerva-7b mellum2",
    Splitter(single_digits=True, nfc=True): "command-r",
    Splitter(_LLAMA3): "dbrx smaug-bpe chatglm-bpe",
    Splitter(_LLAMA3, ignore_merges=True): "glm4 glm5 smollm3",
    Splitter(_LLAMA3, ignore_merges=True, adds_start=True): (
        "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano"
    ),
    Splitter(_QWEN2): "stablelm2 hunyuan solar-open grok-2 kormo megrez bailingmoe bailingmoe2 llada-moe",
    Splitter(_QWEN2, nfc=True): "qwen2 deepseek-r1-qwen f2llmv2",
    Splitter(_QWEN35, nfc=True): "qwen35",
    # Pixtral has Tekken's vocabulary, although llama.cpp splits for it as for Llama 3.
    Splitter(_TEKKEN, ignore_merges=True, adds_start=True): "tekken pixtral",
    Splitter(_GPT4O): "gpt-4o llama4 kanana2 talkie minimax-m2",
    Splitter(_GPT4O, ignore_merges=True): "granite-embed-multi-97m",
    Splitter(byte_level=False, adds_start=True): "gemma4 granite-embed-multi-311m",
    Splitter(byte_level=False): "sarvam-moe",
}

SPLITTERS = {name: splitter for splitter, names in _NAMES.items() for name in names.split()}
