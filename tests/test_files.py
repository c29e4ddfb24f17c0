"""Prompt, corpus and training files, as people save them."""

import csv
import io
import json
import tracemalloc
import warnings

import openpyxl
import pytest

from drafttree import DrafttreeError, SamplingParams
from drafttree.formats.prompts import read_corpus, read_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPTS = {"a": 'Say "hi", twice; thanks', "b": "Größe?\nSecond line 水", "c": "[1, 2]"}


def records(*keys):
    return [dict(zip(keys, pair, strict=True)) for pair in PROMPTS.items()]


def table(delimiter=",", header=("id", "prompt"), above=""):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *PROMPTS.items()])
    return above + out.getvalue()


def lines(items, between="\n"):
    return between.join(json.dumps(item, ensure_ascii=False) for item in items) + "\n"


FORMS = {
    "clean.jsonl": lines(records("id", "prompt")),
    "blank lines.jsonl": "\n \n" + lines(records("id", "prompt"), "\n\n"),
    "letter case.jsonl": lines(records("ID", "Prompt")),
    "joined.jsonl": lines(records("id", "prompt"), "\n\ufeff"),
    "lines.json": lines(records("id", "prompt")),
    "lines.txt": lines(records("id", "prompt")),
    "array.json": json.dumps(records("id", "prompt")),
    "array.jsonl": json.dumps(records("id", "PROMPT"), indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in records("id", "prompt")),
    "turns.jsonl": lines({"question_id": key, "turns": [text, "Later"]} for key, text in PROMPTS.items()),
    "commas.csv": table(),
    "semicolons.CSV": table(";"),
    "tabs.tsv": table("\t"),
    "a pipe": table("\t"),
    "letter case.csv": table(header=("ID", " Prompt")),
    "title.csv": table(";", above="Prompts for May, version 2\n;\n\n"),
    "title like a header.csv": table(above="Prompt,\n"),
    "excel.csv": table(";", above="sep=;\n") + ";\n\n",
}
SAVED = {
    "UTF-8": lambda text: text.encode(),
    "a mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, reader=read_prompts, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_encoding_reads_as_the_clean_file(read, name):
    for saved, encode in SAVED.items():
        entries = read(name, encode(FORMS[name]), strict=True)
        assert [(entry.id, entry.prompt) for entry in entries] == list(PROMPTS.items()), saved
        assert read(name, encode(FORMS[name]), read_corpus) == list(PROMPTS.values()), saved


def test_text_has_a_prompt_on_each_line_and_is_one_text_of_a_corpus(read):
    text = 'Prompt, please: say hi\n\n"Quoted"\n[1] A footnote\n42\n'
    for encode in SAVED.values():
        found = [(entry.line, entry.prompt) for entry in read("a.txt", encode(text))]
        assert found == [(1, "Prompt, please: say hi"), (3, '"Quoted"'), (4, "[1] A footnote"), (5, "42")]
        assert read("a.txt", encode(text), read_corpus) == [text]
    assert read("settings.json", '{"a": 1}', read_corpus) == ['{"a": 1}']


def test_one_column_needs_no_quotes_around_the_delimiter_that_it_does_not_use(read):
    for text in ("One, two", "One; two"):
        assert [entry.prompt for entry in read("a.csv", f'prompt\n{text}\n"a\nb"\n', strict=True)] == [text, "a\nb"]


def test_chats_in_each_spelling(read):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    shared = [
        {"from": who, "value": m["content"]} for who, m in zip(("system", "human", "gpt", "Human"), chat, strict=True)
    ]
    given = [{"messages": chat}, {"Messages": [{k.title(): v for k, v in m.items()} for m in chat]}, chat]
    given += [{"conversations": shared}, {"id": 7, "conversations": [*shared, {"from": "gpt", "value": "Theirs"}]}]
    entries = read("a.jsonl", lines(given), strict=True)
    assert [entry.prompt for entry in entries] == [chat] * 5
    assert (entries[-1].id, entries[-1].reference) == (7, "Theirs") and "Theirs" in read(
        "a.jsonl", lines(given), read_corpus
    )
    cell = json.dumps(chat).replace('"', '""')
    assert read("a.csv", f'messages\n"{cell}"')[0].prompt == read("a.jsonl", lines([chat]))[0].prompt == chat
    assert [entry.prompt for entry in read("a.jsonl", "[5, 6]")] == [[5, 6]]
    assert [(entry.line, entry.prompt) for entry in read("a.json", '[\n"x",\n\n"y"]')] == [(2, "x"), (4, "y")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "\nWhat is it?,1\nWhy?,2\n", "line 2: no header says which column"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("a.csv", "id,prompt\n1,fine\n2,one, two\n", "line 3: The row has 3 cells and the header 2"),
        ("a.csv", 'id,prompt\n1,"never closed\n2,b\n', "line 2: Not valid CSV"),
        ("a.csv", "id,messages\n1,hello\n", "line 2: The cell under 'messages' is not JSON"),
        ("a.csv", "id,prompt\n1,\n", "line 2: No prompt found"),
        ("a.csv", "prompt\nНазови три реки в России.\n".encode("cp1251"), "save it as UTF-8"),
        ("a.csv", "What is a noun?\nText, audio or video?\nName three rivers.\n", "line 1: no header"),
        ("a.csv", "Text, audio or video?\nName three rivers.\n", "line 1: no header"),
        ("a.csv", "question,kind\nWhat is it?,text\nWhy?,audio\n", "line 1: no header"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: The key 'prompt' comes twice"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 1, "n_predict": 2}', "line 1: Two keys set max_tokens"),
        ("a.jsonl", '{"prompt": "a", "system": 5}', "line 1: system is 5"),
        ("a.txt", '{"prompt": "a"}\noops\n{"prompt": "b"}', "line 2: Not valid JSON"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0\0\0", "is not text"),
        ("a.jsonl", '{"prompt": "a"}\n{"Prompt": "b", "PROMPT": "c"}', "line 2: Two keys spell 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2: No prompt found"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: Not valid JSON"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\0\0", "as a workbook"),
        ("a.txt", " \n\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
    ],
)
def test_an_ambiguous_file_gets_its_line_and_cause(read, name, content, message):
    with pytest.raises(DrafttreeError, match=message):
        read(name, content, strict=True)


def prompts(entries):
    return [entry.prompt for entry in entries]


@pytest.mark.parametrize(
    "later", ["Text, audio or video?", "Text; audio", "text,audio", "Turns\tor steps", "prompt", "Dear Sir,"]
)
def test_a_later_row_is_never_taken_for_the_header(read, later):
    for rows in (["What is a noun?", later, "Name three rivers."], [later, "Red, green"]):
        text = "\n".join(["prompt", *rows]) + "\n"
        assert prompts(read("a.csv", text, strict=True)) == rows
        assert prompts(read("a.txt", text, strict=True)) == ["prompt", *rows]


def test_another_delimiter_finds_no_later_header(read):
    rows = ["Choose: audio, text, video", "Red, green, blue"]
    assert prompts(read("a.csv", f"id;prompt\n1;{rows[0]}\n2;{rows[1]}\n")) == rows
    assert prompts(read("a.csv", f"prompt;\n{rows[0]};\n{rows[1]};\n")) == rows


def test_lines_above_the_header_are_named(read):
    for title in ("Prompts for May", "Prompt"):
        with pytest.warns(UserWarning, match="line 2 is the header"):
            assert prompts(read("a.csv", f"{title}\nid,prompt\n1,One\n")) == ["One"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("id,prompt\n1,One", "looks like a table"),
        ('Is this valid?\n{"prompt": "a"}\nWhy?', "has some JSON"),
        ('{"a": 1} is valid, is it not?\nWhy?', "has some JSON"),
    ],
)
def test_plain_text_that_looks_like_records_is_still_a_prompt_per_line(read, text, warning):
    with pytest.warns(UserWarning, match=warning):
        assert prompts(read("a.txt", text, strict=True)) == text.split("\n")


@pytest.mark.parametrize("text", ["Größe?", "Où est la bibliothèque ?", "It’s “5 €” – ok…", "¿Cómo estás, señor?"])
def test_excels_windows_1252_reads_as_the_clean_file(read, text):
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert prompts(read("a.csv", f"id;prompt\r\n1;{text}\r\n".encode("cp1252"))) == [text]


@pytest.mark.parametrize("text", ["Perché è così?", "£5 or 20°C", "\x1b[31mré\x1b[0m", "# coding: latin-1 é", "Ã©"])
def test_valid_utf_8_is_never_read_as_anything_else(read, text):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for saved in (text, text + "\n", "\ufeff" + text):
            assert prompts(read("a.txt", saved)) == [text]


def test_a_workbook_reads_as_its_csv(read, tmp_path):
    rows = [["id", "prompt", "max_tokens", "ignore_eos", "score"], [1, PROMPTS["b"], 7, True, 0.5], [], [2, 1984]]
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Prompts")
    for row in rows:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="only the sheet 'Prompts' is read. Save 'Sheet'"):
        entries = read_prompts(tmp_path / "a.xlsx", strict=True)
    assert [(e.line, e.id, e.prompt, e.settings, e.columns) for e in entries] == [
        (2, "1", PROMPTS["b"], {"max_tokens": 7, "ignore_eos": True}, {"score": "0.5"}),
        (4, "2", "1984", {}, {"score": ""}),
    ]
    assert read_corpus(tmp_path / "a.xlsx") == [PROMPTS["b"], "1984"]


def test_settings_in_each_spelling(read):
    tool = {"name": "f", "parameters": {"type": "object"}}
    own = {"temperature": 0.5, "max_tokens": 40, "stop": "1", "logit_bias": {7: -2}, "logprobs": 2}
    expected = SamplingParams(**own, tools=[{"type": "function", "function": tool}], seed=3)
    record = {"prompt": "a", **own, "tools": json.dumps([tool]), "logprobs": True, "top_logprobs": 2, "top_k": None}
    header = "prompt;Temperature;Max New Tokens;stop;logit_bias;logprobs;tools;top_k"
    row = f'a;0,5;40.0;1;{{"7": -2}};2;{json.dumps([tool])};'
    for (entry,) in (read("a.jsonl", lines([record])), read("a.csv", f"{header}\n{row}")):
        assert entry.params(SamplingParams(seed=3, max_tokens=1)) == expected


def test_a_point_that_may_mark_thousands_is_refused(read):
    (entry,) = read("a.csv", "prompt;temperature;max_tokens\na;1.000;2.000\n")
    with pytest.raises(DrafttreeError, match=r"max_tokens is '2\.000'"):
        entry.params(SamplingParams())


def test_a_system_field_joins_the_chat(read):
    user, system = {"role": "user", "content": "U"}, {"role": "system", "content": "S"}
    given = [{"prompt": "U"}, {"messages": [user]}, {"messages": [system, user]}]
    entries = read("a.jsonl", lines({"System": "S", **record} for record in given))
    assert [entry.asked(True) for entry in entries] == [[system, user]] * 3
    (both,) = read("a.jsonl", lines([{"system": "R", **given[2]}]))
    assert both.asked(True) == [{"role": "system", "content": "R\n\nS"}, user]
    with pytest.raises(DrafttreeError, match="system needs a chat"):
        entries[0].asked(False)


def test_whatever_else_a_record_holds_is_kept(read):
    given = [{"prompt": "a", "text": "b", "id": 1, "question_id": 2, "Topic": [3]}, {"turns": ["a", "b"]}]
    assert [entry.columns for entry in read("a.jsonl", lines(given))] == [
        {"text": "b", "question_id": 2, "Topic": [3]},
        {"later_turns": ["b"]},
    ]
    assert read("a.csv", ",prompt,\n0,a,\n")[0].columns == {"column 1": "0"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "A short line\n" * 30000),
        ("a.jsonl", '{"text": "A short line"}\n' * 15000),
        ("a.json", json.dumps([{"text": "A short line"}] * 15000)),
        ("a.csv", "id,text\n" + "1,A short line\n" * 25000),
    ],
    ids=["text", "jsonl", "array", "csv"],
)
@pytest.mark.slow
@pytest.mark.thorough(every=4)
def test_a_corpus_takes_little_more_memory_than_its_texts(read, name, text):
    read("first.txt", "Imports the library.", read_corpus)
    tracemalloc.start()
    try:
        texts = read(name, text, read_corpus)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "".join(texts).count("A short line") == text.count("A short line")
    assert peak < 8 * len(text)
