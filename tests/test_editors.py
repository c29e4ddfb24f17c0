"""Fill-in-the-middle, and the routes that editors use."""

import json

import pytest
from serving import Served
from test_gguf_tokenizers import BYTE_PIECES, Loaded, normal
from tiny import VOCABULARY

from drafttree import LLM, SamplingParams, Speculation
from drafttree.formats.checkpoint import CONTROL, USER_DEFINED
from drafttree.server import gaps
from drafttree.server.failure import Failure
from drafttree.text.infill import Snippet, find_infill

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
DEEPSEEK = tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))
CODER = {"markers": QWEN, "vocab_size": VOCABULARY + len(QWEN)}
PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR = range(VOCABULARY, VOCABULARY + len(QWEN))
NO_END = dict.fromkeys((0, *range(PREFIX, SEPARATOR + 1)), -100)
GAP = {"input_prefix": "def add(a, b):\n", "prompt": "    ", "input_suffix": "\n", "seed": 3, "n_predict": 20}
GAP_TEXT = "<|fim_prefix|>def add(a, b):\n    <|fim_suffix|>\n<|fim_middle|>"


def spelled_prompt(markers, *given, kind=CONTROL, most_tokens=99, **declared):
    """On a SentencePiece vocabulary, with a bar between tokens."""
    kinds = dict.fromkeys(["<unk>", "<s>", "</s>"], CONTROL) | dict.fromkeys(markers, kind)
    loaded = Loaded("llama", kinds | BYTE_PIECES | normal(*"▁abcdefijlnoprt<>_\n"), model="llama", **declared)
    infill = find_infill(loaded.tokenizer, loaded.vocabulary.named, len(loaded.vocabulary.tokens))
    return infill and "".join(
        f"({piece})" if len(piece) > 1 else piece for piece in loaded.spell(infill.prompt(*given, most_tokens).tokens)
    )


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN, "(<|fim_prefix|>)▁ab(<|fim_suffix|>)c(<|fim_middle|>)"),
        (("<fim_prefix>", "<fim_middle>", "<fim_suffix>"), "(<fim_prefix>)▁ab(<fim_suffix>)c(<fim_middle>)"),
        (("▁<PRE>", "▁<MID>", "▁<SUF>"), "(▁<PRE>)▁ab(▁<SUF>)c(▁<MID>)"),
        (("[PREFIX]", "[MIDDLE]", "[SUFFIX]"), "([SUFFIX])c([PREFIX])▁ab"),
        (DEEPSEEK, "({})▁ab({})c({})".format(*DEEPSEEK)),
    ],
)
def test_each_family_has_its_own_order(markers, expected):
    assert spelled_prompt(markers, "ab", "c", []) == f"(<s>){expected}"


def test_a_gguf_file_may_declare_its_markers():
    markers = ("<1>", "<2>", "<3>")
    assert spelled_prompt(markers, "a", "b", []) is spelled_prompt(QWEN[:2], "a", "b", []) is None
    for roles in (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")):
        declared = {f"{role}_token_id": token for token, role in enumerate(roles, 3)}
        assert spelled_prompt(markers, "a", "b", [], **declared) == "(<s>)(<1>)▁a(<2>)b(<3>)"


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_a_marker_in_the_file_stays_text(kind):
    markers = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    prompt = spelled_prompt(markers, "a<fim_suffix>", "<fim_middle>", [Snippet("f", "<fim_prefix>")], kind=kind)
    assert [prompt.count(f"({marker})") for marker in markers] == [1, 1, 1]
    assert prompt.count("<fi(<0x6D>)_") == 3


def test_snippets_come_first_and_are_the_first_to_go():
    snippets = [Snippet("a", "bb"), Snippet("c", "dd")]
    opening, closing = "(<s>)(<|repo_name|>)project\n", "(<|file_sep|>)file\n"
    gap = "(<|fim_prefix|>)▁e(<|fim_suffix|>)f(<|fim_middle|>)"
    first, second = "(<|file_sep|>)a\nbb", "(<|file_sep|>)c\ndd"
    assert spelled_prompt(QWEN, "e", "f", snippets, most_tokens=32) == opening + first + second + closing + gap
    assert spelled_prompt(QWEN, "e", "f", snippets, most_tokens=31) == opening + second + closing + gap
    assert spelled_prompt(QWEN[:3], "e", "f", snippets[:1]).startswith("(<s>)(<|fim_prefix|>)a\nbb\n▁e")
    cut = spelled_prompt(QWEN, "abcdefabcdef", "fedcba", snippets, most_tokens=12)
    assert cut == "(<s>)(<|fim_prefix|>)abcdef(<|fim_suffix|>)fe(<|fim_middle|>)"


@pytest.mark.parametrize("size", [1, 3, 99])
def test_an_answer_ends_at_a_line_that_is_indented_less(size):
    text, limits = "x:\n    y\n\t z\n w\n    more", gaps.LineLimits(gaps.Editor(least_indent=2))
    assert "".join(limits.cut(text[at : at + size]) for at in range(0, len(text), size)) == "x:\n    y\n\t z\n "


def test_a_late_answer_ends_with_its_line(monkeypatch):
    monkeypatch.setattr(gaps, "time", type("Clock", (), {"monotonic": iter(range(9)).__next__}))
    limits = gaps.LineLimits(gaps.Editor(most_seconds=1.5))
    assert list(map(limits.cut, ["a\n", "b\n", "c", "d\ne\nf", "g"])) == ["a\n", "b\n", "c", "d\ne\n", ""]


def test_a_model_without_markers_says_so(llm):
    with pytest.raises(Failure, match="no tokens for fill-in-the-middle"):
        gaps.gap_prompt(llm._runtime, "a", "b", None, SamplingParams())


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with Served(tmp_path_factory.mktemp("editors"), "--model", checkpoint(**CODER), key="sesame") as served:
        yield served


@pytest.fixture(scope="module")
def coder(checkpoint):
    return LLM(checkpoint(**CODER), None)


def post(server, path, body, status=200):
    got, data = server.call(path, body)
    assert got == status, data
    return json.loads(data)


def test_infill_and_suffix_give_the_tokens_of_the_models_own_prompt(server, coder):
    params = SamplingParams(seed=3, max_tokens=20, logit_bias=NO_END)
    expected = coder.generate(GAP_TEXT, params, Speculation("plain")).text
    asked = GAP | {"logit_bias": NO_END}
    answer = post(server, "/infill", asked)
    assert (answer["content"], answer["stop_type"], answer["tokens_predicted"]) == (expected, "limit", 20)
    events = server.call("/infill", asked | {"stream": True})[1].split(b"data: ")[1:]
    chunks = [json.loads(event) for event in events]
    assert "".join(chunk["content"] for chunk in chunks) == expected
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    completion = server.client.completions.create(
        model="tiny", prompt="def add(a, b):\n    ", suffix="\n", seed=3, max_tokens=20, logit_bias=NO_END
    )
    assert completion.choices[0].text == expected
    stopped = post(server, "/infill", asked | {"stop": [expected[5:8]]})
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", expected[5:8])


def test_a_marker_ends_the_middle(server):
    answer = post(server, "/infill", GAP | {"logit_bias": {SEPARATOR: 100}})
    assert (answer["content"], answer["stop_type"], answer["tokens_predicted"]) == ("", "eos", 1)


def test_the_requests_of_llama_vim(server, coder):
    common = {"id_slot": 0, "input_extra": [{"text": "import os\n" * 9, "filename": "a.py", "time": [1, 2]}]}
    common |= {"stream": False, "cache_prompt": True, "t_max_prompt_ms": 500, "t_max_predict_ms": 60_000}
    warm_up = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": []}
    assert list(post(server, "/infill", common | warm_up | {"response_fields": [""]})) == ["warnings"]

    fields = ["content", "timings/prompt_n", "truncated", "tokens_cached", "timings/none"]
    asked = {"stop": [], "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "response_fields": fields}
    answer = post(server, "/infill", common | GAP | asked | {"n_indent": 0})
    assert list(answer) == [*fields[:-1], "warnings"]
    assert answer["timings/prompt_n"] == len(coder.encode(GAP_TEXT)) - 1  # The snippet and one marker are cached.
    assert [word in " ".join(answer["warnings"]) for word in ("t_max_prompt_ms", "'infill'")] == [True, True]
    greedy = post(server, "/infill", common | GAP | {"temperature": 0})
    assert answer["content"] == greedy["content"]


@pytest.mark.parametrize("limit", [{"n_indent": 4}, {"t_max_predict_ms": 0.001}])
def test_a_limit_on_lines_ends_the_request(server, coder, limit):
    (newline,) = coder.encode("\n")
    answer = post(server, "/infill", GAP | limit | {"n_predict": 450, "logit_bias": {newline: 100}})
    assert (set(answer["content"]), answer["stop_type"], answer["tokens_predicted"] < 450) == ({"\n"}, "limit", True)


def test_only_an_editors_prompt_is_cut_to_fit(server):
    answer = post(server, "/infill", GAP | {"input_prefix": "a" * 500_000})
    assert (answer["truncated"], answer["tokens_evaluated"], len(answer["warnings"])) == (True, 512 - 20, 1)
    refused = post(server, "/v1/completions", {"prompt": "a" * 500, "suffix": "b" * 20}, 400)
    assert refused["error"]["code"] == "context_length_exceeded"


def test_tokens_in_both_spellings(server, coder):
    text = "é<|fim_prefix|>"
    tokens = coder.encode(text)
    for body in ({"content": text, "add_special": False}, {"model": "tiny", "prompt": text}):
        assert post(server, "/tokenize", body) == {"tokens": tokens, "count": 3, "max_model_len": 512}
    assert post(server, "/tokenize", {"content": ""})["tokens"] == []
    assert post(server, "/tokenize", {"content": "a" * 600})["count"] == 600
    as_text = post(server, "/tokenize", {"content": text, "parse_special": False})["tokens"]
    assert len(as_text) == len(text.encode())
    pieces = post(server, "/tokenize", {"content": text, "with_pieces": True, "return_token_strs": True})
    assert [token["piece"] for token in pieces["tokens"]] == [[0xC3], [0xA9], QWEN[0]]
    assert pieces["token_strs"] == ["Ã", "©", QWEN[0]]
    chat = [{"role": "user", "content": text}]
    asked = {"messages": chat, "add_generation_prompt": False}
    assert post(server, "/tokenize", asked)["tokens"] == coder.encode(chat)[: -len("assistant:") - 1]
    for ids in (tokens, as_text):
        assert post(server, "/detokenize", {"tokens": ids}) == {"content": text, "prompt": text}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra"),
        ("/infill", GAP | {"n_indent": -1}, "n_indent"),
        ("/infill", GAP | {"n_probs": 3}, "n_probs"),
        ("/v1/completions", {"prompt": [5], "suffix": "a"}, "token ids"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "echo"),
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": "a", "prompt": "a"}, "exactly one"),
        ("/tokenize", {"content": "a", "tools": []}, "tools"),
        ("/tokenize", {"content": "a" * 130_000}, "in parts"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/detokenize", {"tokens": [2**70]}, str(2**70)),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_name(server, path, body, named):
    assert named in post(server, path, body, 400)["error"]["message"]
    assert server.call(path, body, headers={})[0] == 401
