"""Prompt, corpus and training files, as people save them."""

import csv
import io
import json

import pytest

from drafttree import DrafttreeError
from drafttree.formats.prompts import read_corpus, read_prompts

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
    "tabs.txt": table("\t"),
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
        ("a.csv", "prompt\nfine\nGröße\n".encode("cp1252"), "line 3: this is not valid UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n{"Prompt": "b", "PROMPT": "c"}', "line 2: Two keys spell 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2: No prompt found"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: Not valid JSON"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\0\0", "line 1: there is a zero byte"),
        ("a.txt", " \n\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
    ],
)
def test_an_ambiguous_file_gets_its_line_and_cause(read, name, content, message):
    with pytest.raises(DrafttreeError, match=message):
        read(name, content, strict=True)
