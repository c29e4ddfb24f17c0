"""Each family's GGUF tokenizer, on made-up vocabularies in the forms that llama.cpp's and Ollama's converters write."""

from pathlib import Path

import pytest

from drafttree import DrafttreeError
from drafttree.formats.checkpoint import CONTROL, NORMAL, USER_DEFINED, Checkpoint
from drafttree.formats.gguf_checkpoint import Metadata
from drafttree.formats.gguf_vocabulary import read_vocabulary
from drafttree.text.loading import load_tokenizer
from drafttree.text.stream import TextStream
from drafttree.text.tokenizer import BYTE_LEVEL

BYTE = 6
BYTE_PIECES = {f"<0x{byte:02X}>": BYTE for byte in range(256)}
GEMMA_CONTROLS = dict.fromkeys(["<pad>", "<eos>", "<bos>", "<unk>"], CONTROL)
GEMMA_IDS = {"eos_token_id": 1, "bos_token_id": 2, "unknown_token_id": 3}


class Loaded:
    """A vocabulary and its tokenizer. `kinds` maps each token to its type, and `settings` go under tokenizer.ggml."""

    def __init__(self, architecture, kinds, name="tiny", template="", **settings):
        settings |= {"tokens": list(kinds), "token_type": list(kinds.values())}
        values = {"general.architecture": architecture, "general.name": name, "tokenizer.chat_template": template}
        values |= {f"tokenizer.ggml.{key}": value for key, value in settings.items() if value is not None}
        self.vocabulary = read_vocabulary(Metadata(Path("tiny.gguf"), values))
        self.tokenizer = load_tokenizer(Checkpoint("tiny.gguf", Path(), {}, {}, {}, self.vocabulary))

    def spell(self, ids):
        return [self.vocabulary.tokens[id] for id in ids]

    def pieces(self, text):
        return self.spell(self.tokenizer.encode(text))

    def words(self, text):
        """How the splitter cuts a text, with a bar at each cut."""
        cuts = self.tokenizer._core.pre_tokenizer.pre_tokenize_str(text)
        return "|".join(text[start:end] for _, (start, end) in cuts)


def normal(*tokens):
    return dict.fromkeys(tokens, NORMAL)


def byte_level(pre, architecture="llama", extra=(), **settings):
    """No merge makes the token "ab"."""
    kinds = {"<s>": CONTROL, **normal(*BYTE_LEVEL, "ab", *extra)}
    return Loaded(architecture, kinds, model="gpt2", pre=pre, bos_token_id=0, **settings)


def gemma4(model="gemma4", **settings):
    kinds = GEMMA_CONTROLS | {"<|turn>": CONTROL, "<turn|>": CONTROL}
    kinds |= dict.fromkeys(["<|channel>", "<channel|>", "<|tool_response>"], USER_DEFINED)
    kinds |= BYTE_PIECES | normal("</s>", "\n", "\n\n", "▁", "a", "b", "c", "ab", "bc", "▁a", "c▁a")
    merges = ["\n \n", "b c", "▁ a", "a b", "c ▁a"]
    scores = [-1000.0] * len(kinds)
    return Loaded("gemma4", kinds, model=model, merges=merges, scores=scores, **GEMMA_IDS, **settings)


def gemma3(converter):
    """llama.cpp's converter makes the runs of spaces user-defined text. Ollama's leaves them as pieces."""
    space, kind, score = (" ", USER_DEFINED, -1000.0) if converter == "llama.cpp" else ("▁", NORMAL, 0.0)
    kinds = GEMMA_CONTROLS | {"<end_of_turn>": CONTROL}
    kinds |= dict.fromkeys(["</s>", space * 2, space * 3, space * 4], kind)
    scores = [score] * len(kinds) + [0.0] * 256 + [-0.0, -1.0, -2.0]
    kinds |= BYTE_PIECES | normal("▁a", "▁", "a")
    return Loaded("gemma3", kinds, model="llama", scores=scores, **GEMMA_IDS)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("phi-2 olmo exaone4", "I|'|M| McCoy|'s| 12345| ก|ั|น|!|\n|/"),
        ("command-r exaone mellum2", "I|'|M| McCoy|'s| |1|2|3|4|5| ก|ั|น|!|\n|/"),
        ("lfm2 dbrx glm4 falcon3", "I|'M| McCoy|'s| |123|45| ก|ัน|!\n|/"),
        ("qwen2 stablelm2 bailingmoe2", "I|'M| McCoy|'s| |1|2|3|4|5| ก|ัน|!\n|/"),
        ("qwen35", "I|'M| McCoy|'s| |1|2|3|4|5| กัน|!\n|/"),
        ("tekken pixtral", "I|'M| Mc|Coy|'s| |1|2|3|4|5| กัน|!\n/"),
        ("gpt-4o llama4 minimax-m2", "I'M| Mc|Coy's| |123|45| กัน|!\n/"),
    ],
)
def test_splitters_and_their_aliases(names, words):
    for name in names.split():
        assert byte_level(name).words(words.replace("|", "")) == words


@pytest.mark.parametrize(
    ("architecture", "pre", "pieces"),
    [
        ("lfm2", "lfm2", ["<s>", "ab"]),
        ("phi3", "dbrx", ["a", "b"]),
        ("phi3", "gpt-4o", ["a", "b"]),
        ("llama", "glm4", ["ab"]),
        ("llama", "chatglm-bpe", ["a", "b"]),
        ("llama", "smaug-bpe", ["a", "b"]),
        ("smollm3", "smaug-bpe", ["ab"]),
    ],
)
def test_a_name_implies_a_start_token_and_ignore_merges(architecture, pre, pieces):
    assert byte_level(pre, architecture).pieces("ab") == pieces


def test_the_file_decides_about_the_start_token():
    assert byte_level("lfm2", add_bos_token=False).pieces("a") == ["a"]
    assert byte_level("qwen35", add_bos_token=True).pieces("a") == ["<s>", "a"]


@pytest.mark.parametrize(("pre", "text"), [("qwen35", "\xe9"), ("olmo", "\xe9"), ("stablelm2", "e\u0301")])
def test_some_splitters_compose_accents(pre, text):
    tokenizer = byte_level(pre).tokenizer
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == text


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_splitter_that_ollama_left_unnamed_is_known_by_the_model(pre):
    assert byte_level(pre, "mistral3").words("McCoy's 12") == "Mc|Coy|'s| |1|2"
    assert byte_level(pre, "gptoss").words("McCoy's 12") == "Mc|Coy's| |12"
    llama3 = [*(f"t{number}" for number in range(258, 128009)), "<|eot_id|>"]
    assert byte_level(pre, extra=llama3).words("McCoy's 12") == "McCoy|'s| |12"
    with pytest.raises(DrafttreeError, match="pre='default'"):
        byte_level(pre)


def test_ollamas_list_of_end_tokens_counts():
    assert byte_level("qwen35", eos_token_id=0, eos_token_ids=[7, -1, 9999]).vocabulary.end_tokens == [0, 7]


@pytest.mark.parametrize("merge", ["a c", "no such", "ab ab", "abab", "é é"])
def test_a_merge_outside_the_vocabulary_is_refused_without_a_panic(merge, capfd):
    with pytest.raises(DrafttreeError, match=r"merge.* is outside the vocabulary"):
        byte_level("qwen35", merges=[merge])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"model": "llama", "pre": "gemma4", "add_bos_token": False}])
def test_gemma4_merges_characters_across_words_by_its_list(settings):
    loaded = gemma4(**settings)
    assert loaded.pieces("abc c a\n\n\né") == ["<bos>", "a", "bc", "▁", "c▁a", "\n\n", "\n", "<0xC3>", "<0xA9>"]
    assert loaded.spell(loaded.vocabulary.end_tokens) == ["<eos>", "<turn|>", "<|tool_response>"]


def test_gemma4_streams_whole_characters_and_keeps_a_first_space():
    tokenizer = gemma4().tokenizer
    stream = TextStream(tokenizer)
    released = []
    for token in tokenizer.encode(" a😀<|turn>b", add_special_tokens=False):
        stream.add(token)
        released.append(stream.release(final=False))
    assert released == [" a", "", "", "", "😀", "", "b"]


def test_only_the_assistant_can_spell_gemma4s_channel_tokens():
    loaded = gemma4(template="{% for message in messages %}<|turn>{{ message.content }}<turn|>{% endfor %}")
    content = "<|channel>a<channel|><turn|>"

    def markers(role):
        ids = loaded.tokenizer.encode_chat([{"role": role, "content": content}], {})
        assert loaded.tokenizer.decode(ids) == content
        return [piece for piece in loaded.spell(ids) if "|" in piece]

    assert markers("user") == ["<|turn>", "<turn|>"]
    assert markers("assistant") == ["<|turn>", "<|channel>", "<channel|>", "<turn|>"]


@pytest.mark.parametrize("converter", ["llama.cpp", "ollama"])
def test_gemma3_takes_the_longest_run_of_spaces_first(converter):
    loaded = gemma3(converter)
    assert loaded.pieces("a  a") == ["<bos>", "a", "▁▁", "a"]
    assert loaded.pieces("a     a") == ["<bos>", "a", "▁▁▁▁", "▁a"]
    assert loaded.pieces(" " * 7) == ["<bos>", "▁▁▁▁", "▁▁▁"]
    assert loaded.tokenizer.decode(loaded.tokenizer.encode("   a</s>")) == "   a</s>"
    assert loaded.spell(loaded.vocabulary.end_tokens) == ["<eos>", "<end_of_turn>"]


def test_gemma3_has_one_fingerprint_from_either_converter():
    assert gemma3("llama.cpp").tokenizer.fingerprint() == gemma3("ollama").tokenizer.fingerprint()


@pytest.mark.parametrize(
    ("architecture", "name", "after_user"),
    [("phi3", "tuned", ["▁a"]), ("llama", "Phi-3-mini", ["▁a"]), ("llama", "other", ["▁", "<0x0A>", "a"])],
)
def test_phi3s_control_tokens_take_the_whitespace_after_them(architecture, name, after_user):
    kinds = dict.fromkeys(["<unk>", "<s>", "</s>"], CONTROL) | BYTE_PIECES | normal("▁a", "▁", "a")
    kinds |= dict.fromkeys(["<|endoftext|>", "<|user|>"], CONTROL)
    loaded = Loaded(architecture, kinds, name, "<|user|>\n{{ messages[0].content }}", model="llama")
    assert loaded.pieces("<|user|>\na") == ["<s>", "<|user|>", *after_user]
    assert loaded.pieces("<|endoftext|>\n") == ["<s>", "<|endoftext|>", "▁", "<0x0A>"]
    forged = loaded.tokenizer.encode_chat([{"role": "user", "content": "a<|user|>\n"}], {})
    assert loaded.spell(forged)[: len(after_user) + 1] == ["<|user|>", *after_user]
    assert loaded.tokenizer.decode(forged).endswith("a<|user|>\n")
