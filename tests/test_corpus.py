"""A corpus: its memory, its limit, and the order that calibration files store."""

import json
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from drafttree import LLM, DrafttreeError
from drafttree.backends import _native
from drafttree.formats.prompts import read_corpus
from drafttree.speculation.proposers.retrieval import BREAK, TAIL, CorpusIndex
from drafttree.text.tokenizer import Tokenizer

SIZE = 600_000


def random_text(alphabet, length):
    return "".join(np.random.default_rng(0).choice(list(alphabet), length))


FILES = {
    "lines.txt": lambda: random_text("abcdefgh  " * 6 + "\n", SIZE),
    "short-lines.txt": lambda: random_text("abcdefgh  \n", SIZE),
    "one-word.txt": lambda: "a" * SIZE,
    "chinese.txt": lambda: random_text("天地玄黄宇宙洪荒。", SIZE // 3),
    "records.jsonl": lambda: (json.dumps({"text": random_text("abcdefgh ", 990)}) + "\n") * (SIZE // 1000),
    "short-records.jsonl": lambda: '{"text": "a few words"}\n' * (SIZE // 24),
    "short-rows.csv": lambda: "text\n" + "a few words\n" * (SIZE // 12),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
@pytest.mark.thorough(every=7)
def test_a_corpus_loads_in_under_20_times_its_size(checkpoint, tmp_path, monkeypatch, name):
    """The tiny tokenizer has a token for each byte, which is the worst case."""
    path = tmp_path / name
    path.write_text(FILES[name](), "utf-8")
    model = checkpoint()
    LLM(model, None)  # Imports what loading needs.
    encode, lengths = Tokenizer.encode, []

    def measured_encode(self, text, add_special_tokens=True):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", measured_encode)
    tracemalloc.start()
    try:
        llm = LLM(model, None, corpus=path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * path.stat().st_size
    assert max(lengths) < 50_000  # tracemalloc cannot see the tokenizer's memory, which grows with what it is given.
    assert len(llm._runtime.resources.corpora.indexes[0].order) == sum(len(text.encode()) for text in read_corpus(path))


def test_a_long_text_is_cut_between_words_and_indexed_as_one(checkpoint, tmp_path, monkeypatch):
    text = random_text(["one ", "two,\n", "three  ", "fünf "], 200)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    monkeypatch.setattr("drafttree.speculation.proposers.corpus.PIECE_CHARACTERS", 100)
    llm = LLM(checkpoint(), None, corpus=tmp_path / "a.txt")
    assert llm._runtime.resources.corpora.indexes[0].tokens.tolist() == [
        *llm._runtime.tokenizer.encode(text, False),
        BREAK,
    ]

    pieces = []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, add_special_tokens: pieces.append(text) or [])
    LLM(checkpoint(), None, corpus=tmp_path / "a.txt")
    assert len(pieces) > 10
    assert all(piece[0].isspace() for piece in pieces[1:])


@pytest.mark.parametrize("sizes", [[200_000_001], [120_000_000, 120_000_000]])
def test_a_corpus_past_the_limit_is_refused_unread(checkpoint, tmp_path, sizes):
    """Reading these files would find their zero bytes, and give another error."""
    paths = [tmp_path / f"{number}.txt" for number in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        path.touch()
        os.truncate(path, size)
    with pytest.raises(DrafttreeError, match=rf"{paths[-1].name}.* {sum(sizes):,} bytes.* 200 MB; give fewer"):
        LLM(checkpoint(), None, corpus=paths)


def test_a_pipe_counts_toward_the_limit(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("drafttree.speculation.proposers.corpus.MAX_CORPUS_BYTES", 100)
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=["word " * 30], daemon=True).start()
    with pytest.raises(DrafttreeError, match="150 bytes"):
        LLM(checkpoint(), None, corpus=pipe)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 1, 256, 70000]), max_size=40), max_size=3), st.integers(1, 3))
def test_positions_are_sorted_by_the_tokens_before_them(texts, copies):
    texts = texts * copies
    tokens = [token for text in texts for token in (*text, BREAK)]
    padded = [2**32 if token == BREAK else token for token in [BREAK] * TAIL + tokens]
    positions = [position for position, token in enumerate(tokens) if token != BREAK]
    index = CorpusIndex.build(texts)
    assert index.tokens.tolist() == tokens
    assert index.order.tolist() == sorted(positions, key=lambda position: padded[position : position + TAIL][::-1])


def test_a_calibration_of_version_1_holds_the_index_that_is_built_today():
    stored = safetensors.numpy.load_file(Path(__file__).parent / "samples/calibration-v1.safetensors")
    ends = np.flatnonzero(stored["corpus"] == BREAK)
    texts = [text[:-1].tolist() for text in np.split(stored["corpus"], ends[:-1] + 1)]
    built = CorpusIndex.build(texts)
    assert built.order.tolist() == stored["order"].tolist()
    tail = tuple(texts[0][:3])
    loaded = CorpusIndex.from_arrays(stored["corpus"], stored["order"])
    assert list(loaded.matches(tail)) == list(built.matches(tail)) != []


@pytest.mark.parametrize(
    ("tokens", "context", "places"), [([3, BREAK], 1, 2), ([3, BREAK], 1, 0), ([3, BREAK], 3, 1), ([-2, BREAK], 1, 1)]
)
def test_the_sort_refuses_arrays_that_do_not_fit(tokens, context, places):
    with pytest.raises(ValueError):
        _native.sort_contexts(np.array(tokens, ">i4").view(np.uint8), context, np.empty(places, np.int32))
