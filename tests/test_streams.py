"""What the command line does with pipes and terminals."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from tiny import edited_copy

from drafttree import SamplingParams

CHAT = [{"role": "user", "content": "Hi"}]
FLAGS = ["--seed", "4", "--max-tokens", "6", "--threads", "1"]


@pytest.fixture
def command(checkpoint):
    return [sys.executable, "-m", "drafttree", "generate", "--model", checkpoint(), *FLAGS]


def is_answer_to(llm, text, output):
    record = json.loads(output)
    expected = llm.generate([{"role": "user", "content": text}], SamplingParams(seed=4, max_tokens=6))
    return (record["token_ids"], record["stats"]["prompt_tokens"]) == (expected.token_ids, expected.stats.prompt_tokens)


@pytest.mark.parametrize(
    ("arguments", "asked"), [(["Why?"], "A file\n\nWhy?"), ([], "A file\n"), (["Why?", "--no-stdin"], "Why?")]
)
def test_a_pipe_and_a_prompt_are_both_read(run, llm, arguments, asked):
    assert is_answer_to(llm, asked, run("generate", *arguments, *FLAGS, "--json", stdin="A file\n")[0])


def test_an_idle_pipe_is_named_and_not_waited_for(command, llm):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        done = subprocess.run([*command, "Why?", "--json"], stdin=reader, capture_output=True, timeout=120)
    assert is_answer_to(llm, "Why?", done.stdout)
    assert b"--stdin waits for it" in done.stderr


def test_a_pipe_that_has_begun_is_read_to_its_end(command, llm):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "Why?", "--json"], **pipes) as process:
        process.stdin.write(b"Early, ")
        process.stdin.flush()
        assert b"Reading standard input" in process.stderr.readline()
        output, _ = process.communicate(b"late", timeout=120)
    assert is_answer_to(llm, "Early, late\n\nWhy?", output)


@pytest.mark.parametrize(("offset", "asked"), [(0, "One\nTwo\n\nWhy?"), (4, "Why?")])
def test_a_redirected_file_is_read_unless_a_shell_loop_is_reading_it(command, llm, tmp_path, offset, asked):
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    with (tmp_path / "in.txt").open("rb", buffering=0) as file:
        file.seek(offset)
        done = subprocess.run([*command, "Why?", "--json"], stdin=file, capture_output=True)
    assert is_answer_to(llm, asked, done.stdout)
    assert (b"left alone" in done.stderr) == bool(offset)


def test_a_pipe_beside_input_is_named(run, llm, tmp_path):
    (tmp_path / "in.txt").write_text("One\n")
    assert "Standard input is not read" in run("generate", "--input", tmp_path / "in.txt", *FLAGS, stdin="Two")[1]
    output, notes = run("generate", "--input", "-", *FLAGS, stdin="Two")
    assert is_answer_to(llm, "Two", output) and "Standard input" not in notes


def on_a_terminal(command, piped=False):
    """What a terminal receives from a command, and what its standard output holds if that is `piped` instead."""
    terminal, side = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE if piped else side, "stderr": side}
    with subprocess.Popen(command, **streams, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(side)
        received = b""
        with contextlib.suppress(OSError):  # Linux's way to say that the other side has closed.
            while data := os.read(terminal, 4096):
                received += data
        os.close(terminal)
        return received.decode(), process.communicate()[0]


def test_generated_escape_codes_are_text_on_a_terminal_and_exact_in_a_pipe(command, llm):
    spellings = {"\x1b": r"\x1b", "\x07": r"\x07", "\r": r"\x0d"}
    bias = {llm.encode(code)[-1]: 1000 for code in spellings}
    text = llm.generate(CHAT, SamplingParams(seed=4, max_tokens=6, logit_bias=bias, presence_penalty=2)).text
    assert set(text) == set(spellings)
    command += ["Hi", "--logit-bias", json.dumps(bias), "--presence-penalty", "2"]
    assert text.translate(str.maketrans(spellings)) in on_a_terminal(command)[0]
    assert on_a_terminal(command, piped=True)[1] == (text + "\n").encode()


def test_escape_codes_in_a_tensors_name_are_text(command, checkpoint, tmp_path):
    weights = edited_copy(checkpoint(), tmp_path / "model") / "model.safetensors"
    header = json.dumps({"\x1b[2J\x9b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}).encode()
    weights.unlink()
    weights.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    received, _ = on_a_terminal([*command, "Hi", "--model", weights.parent])
    assert r"\x1b[2J\x9b" in received and not {"\x1b", "\x9b"} & set(received)


def test_a_progress_bar_leaves_results_to_their_pipe(command, llm, tmp_path):
    (tmp_path / "in.txt").write_text("One\n")
    assert is_answer_to(llm, "One", on_a_terminal([*command, "--input", tmp_path / "in.txt"], piped=True)[1])
