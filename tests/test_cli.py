"""The command line, as a user runs it."""

import functools
import json
import signal
import subprocess
import sys

import pytest
from tiny import edited_copy

from drafttree import SamplingParams

FLAGS = ["--seed", "4", "--max-tokens", "12"]
PARAMS = SamplingParams(seed=4, max_tokens=12)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def without_effect(notes):
    """The flags that the notes name as such, but for the --draft that `run` always gives."""
    lines = [note.split(" no effect")[0] for note in notes.replace(",", " ").splitlines() if "no effect" in note]
    return {word for line in lines for word in line.split() if word.startswith("--")} - {"--draft"}


def test_generate_streams_text_and_reports_speed(run, llm):
    text, notes = run("generate", "Hi", *FLAGS)
    assert text == llm.generate(chat("Hi"), PARAMS).text + "\n"
    assert "tokens per second" in notes
    assert "tokens per pass" in notes


def test_generate_json_raw_from_standard_input(run, llm):
    flags = ["--raw", "--json", "--logprobs", "1", "--logit-bias", '{"50": 3}', "--method", "tree", "--budget", "3"]
    record = json.loads(run("generate", "-", *FLAGS, *flags, stdin="Hi")[0])
    expected = llm.generate("Hi", SamplingParams(seed=4, max_tokens=12, logprobs=1, logit_bias={50: 3}))
    assert (record["token_ids"], record["logprobs"], record["seed"]) == (expected.token_ids, expected.logprobs, 4)


def test_a_batch_keeps_its_order_and_survives_bad_lines(run, llm, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"prompt": "A", "id": "a"}, {"prompt": "x" * 600}, {"messages": chat("B")}, {"turns": ["C", "D"]}]
    source.write_text("\n".join(map(json.dumps, lines)) + "\n\n{oops\n")
    _, notes = run("generate", "--input", source, "--output", target, *FLAGS, status=2)
    assert "2 of 5 lines" in notes
    records = [json.loads(line) for line in target.read_text().splitlines()]
    assert [(r["line"], "error" in r) for r in records] == [(1, False), (2, True), (3, False), (4, False), (6, True)]
    assert [r["text"] for r in records if "text" in r] == [llm.generate(chat(text), PARAMS).text for text in "ABC"]
    assert records[0]["id"] == "a"

    before = source.read_text()
    run("generate", "--input", source, "--output", source, status=2)
    assert source.read_text() == before


def test_an_answer_that_fails_costs_a_batch_only_its_line(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('"Hi"\n' + json.dumps("x" * 485))  # The second ends before it gets that far.
    items = [{"enum": ["z" * 20 + "a", "z" * 20 + "b"]}, {"const": "c" * 5000}]
    schema = json.dumps({"type": "array", "prefixItems": items, "minItems": 2})
    text, _ = run("generate", "--input", tmp_path / "in.jsonl", "--response-format", schema, status=2)
    assert ["error" in json.loads(line) for line in text.splitlines()] == [True, False]


def test_chat_remembers_until_cleared(run, llm):
    first = llm.generate(chat("One"), PARAMS).text
    second = llm.generate(chat("One", first, "Two"), PARAMS).text
    assert run("chat", *FLAGS, stdin="One\nTwo\n/clear\nOne\n/exit\nThree\n")[0] == f"{first}\n{second}\n{first}\n"


def test_bench_compares_methods(run):
    report = json.loads(
        run(
            "bench",
            "--methods",
            "auto,tree:5,rsd-c:branching=2x1:trim=99",
            "--max-tokens",
            "16",
            "--ignore-eos",
            "--json",
        )[0]
    )
    assert list(report["methods"]) == ["plain", "auto", "tree:5", "rsd-c:branching=2x1:trim=99"]
    assert all(row["same_tokens"] == row["prompts"] == 6 for row in report["methods"].values())
    assert report["methods"]["plain"]["tokens_per_pass"] == 1 < report["methods"]["tree:5"]["tokens_per_pass"]
    assert "1/1" in run("bench", "--every", "6", "--max-tokens", "4")[0]


@pytest.mark.slow
@pytest.mark.thorough
def test_bench_kernels(run, tmp_path):
    needless = ["--input", "nowhere", "--top-k", "3", "--budget", "2"]
    text, notes = run("bench", "--kernels", "--plot", tmp_path / "passes.png", *needless)
    assert "multiply-adds" in text and without_effect(notes) == {"--input", "--top-k", "--budget"}
    assert (tmp_path / "passes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Hi", "--model", "./nowhere"], "./nowhere"),
        (["Hi", "--temperature", "nan"], "temperature is nan"),
        (["Hi", "--temperature", "warm"], "warm"),
        (["Hi", "--colour"], "--colour"),
        (["Hi", "--logit-bias", "7"], "--logit-bias"),
        (["x" * 600], "shorten the prompt"),
        ([""], "empty"),
        ([], "--input"),
        (["--input", "nowhere.jsonl"], "nowhere.jsonl"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, arguments, words):
    text, notes = run("generate", *arguments, status=2)
    assert (text, len(notes.splitlines())) == ("", 1)
    assert words in notes


def test_ctrl_c_stops_without_a_traceback(checkpoint, tmp_path):
    endless = edited_copy(checkpoint(), tmp_path, max_position_embeddings=10**6)
    command = [sys.executable, "-m", "drafttree", "generate", "Hi", "--model", endless, "--ignore-eos"]
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits SIG_IGN.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=listen) as process:
        try:
            process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            _, notes = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, notes.strip()) == (130, b"")


def test_a_repeated_flag_is_named(run, llm):
    flags = ["--seed=9", *FLAGS, "--stop", "aaa", "--stop", "bbb", "--prefix-cache", "--no-prefix-cache"]
    text, notes = run("generate", "Hi", *flags)
    assert text == llm.generate(chat("Hi"), PARAMS).text + "\n"
    assert "--seed is given 2 times and takes one value; '4' is used, not '9'" in notes
    assert "'--no-prefix-cache' is used" in notes and "--stop" not in notes
    _, notes = run("bench", "--model", "./nowhere", "--against-key", "secret", "--against-key", "other", status=2)
    assert "--model is given 2 times" in notes and "--against-key is given" in notes and "secret" not in notes


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (
            "generate Hi --max-tokens 1 --logprobs 1 --raw --chat-template-kwargs {}",
            "--logprobs --chat-template-kwargs",
        ),
        ("chat --prompt-logprobs 1", "--prompt-logprobs"),
        (
            "bench --max-tokens 1 --methods tree --method sd --requests 2 --against-key k",
            "--method --requests --against-key",
        ),
        ("bench --max-tokens 1 --method plain --depth 2", "--depth"),
        ("bench --max-tokens 1 --quality int8 --method tree", "--method"),
    ],
)
@pytest.mark.slow
def test_a_flag_without_effect_is_named(run, line, flags):
    assert without_effect(run(*line.split())[1]) == set(flags.split())
