"""`drafttree chat`: its commands, its context, its saved chats, and a real terminal."""

import json
import os
import pty
import select
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from scripted_server import TEMPLATE
from tiny import edited_copy

from drafttree import (
    CallArguments,
    CallEnd,
    CallStart,
    Chunk,
    DrafttreeError,
    Reasoning,
    SamplingParams,
    Speculation,
    Text,
)
from drafttree.cli.chat import _print_styled, _stopped_between_steps
from drafttree.cli.conversation import Conversation
from drafttree.formats.chat import read_chat

SAMPLE = Path(__file__).parent / "samples/chat-v1.json"
PARAMS = SamplingParams(seed=4, max_tokens=6)
DIM, PLAIN = "\x1b[2m", "\x1b[0m"


def messages(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


@pytest.fixture
def talk(call, checkpoint):
    def talk(*lines, flags=()):
        return call("chat", checkpoint(), "--seed", 4, "-n", 6, *flags, stdin="".join(f"{line}\n" for line in lines))

    return talk


def test_set_changes_the_next_answer(talk, llm):
    lines = ["/set parameter num_predict 3", "/set temperature 0", "/set system Be brief", "/set method lookup", "One"]
    text, notes = talk(*lines, "/set", "/clear", "/set temperature default", "/set system default", "One")
    first = llm.generate(messages("One", system="Be brief"), SamplingParams(temperature=0, max_tokens=3)).text
    second = llm.generate(messages("One"), SamplingParams(seed=4, max_tokens=3)).text
    assert text == f"{first}\n{second}\n"
    shown = {'method "lookup"', "temperature 0.0", "top_k 0 (default)", "max_tokens 3", 'system "Be brief"'}
    assert shown <= set(map(str.strip, notes.splitlines()))


def test_a_bad_command_is_explained_and_changes_nothing(talk, llm, tmp_path):
    (tmp_path / "mine.json").write_text('{"a": 1}')
    mistakes = {
        "/set temperature warm": "temperature is 'warm'",
        "/set colour red": "'colour'; choose one of",
        "/set temprature 1": "try temperature",
        "/set seed": "needs a value",
        "/set method best": "'best'",
        "/set think maybe": "'maybe'",
        "/save": "needs a file",
        f"/save {tmp_path}/no/chat.json": "Cannot write",
        f"/save {tmp_path}/mine.json": "other than a saved chat",
        f"/load {tmp_path}/mine.json": "not a saved chat",
        f"/load {tmp_path}/none.json": "Cannot read",
    }
    text, notes = talk(*mistakes, "One")
    assert text == llm.generate(messages("One"), PARAMS).text + "\n"
    for words, line in zip(mistakes.values(), notes.splitlines()[:-1], strict=True):
        assert words in line
    assert (tmp_path / "mine.json").read_text() == '{"a": 1}'


@pytest.mark.parametrize("line", ["/no_think Why?", "/usr/bin is what?", "/clear the table", "/hlep"])
def test_other_slashes_in_a_pipe_are_for_the_model(talk, llm, line):
    assert talk(line)[0] == llm.generate(messages(line), PARAMS).text + "\n"


def test_a_loaded_chat_goes_on_as_the_saved_one_would(talk, tmp_path):
    opening = ["/set system Sé bref", '/set logit_bias {"50": 3}', "/set stop 12", "/set think off", "One"]
    whole = talk(*opening, f"/save '{tmp_path}/a b.json'", "Two", f"/save {tmp_path}/whole.json")[0]
    rest = talk("Other", f"/load {tmp_path}/a b.json", "Two", f"/save {tmp_path}/a b.json")[0]
    assert whole.split("\n")[-2] == rest.split("\n")[-2]
    saved = read_chat(tmp_path / "a b.json")
    assert saved == read_chat(tmp_path / "whole.json")
    assert (len(saved.messages), saved.chat_template_kwargs) == (5, {"enable_thinking": False})


def test_the_sample_of_version_1_loads(talk, llm):
    history = messages("Name a river.", "The Loire.", "Another?", "The Seine.", "More", system="Answer briefly.")
    history[2]["reasoning_content"] = "One in France."
    params = SamplingParams(temperature=0.5, seed=4, max_tokens=5, logit_bias={50: 3}, stop="END")
    text, notes = talk(f"/load {SAMPLE}", "More")
    assert text == llm.generate(history, params).text + "\n"
    assert "Loaded 2 turns" in notes and "a chat with HuggingFaceTB/SmolLM2-135M-Instruct" in notes
    assert read_chat(SAMPLE).messages == history[:-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 2}, "version 2"),
        ({"messages": "Hi"}, "messages is 'Hi'"),
        ({"messages": [{"role": "user"}]}, "message 0"),
        ({"params": {"top_k": -1}}, "top_k is -1"),
        ({"params": {"colour": 1}}, "'colour'"),
    ],
)
def test_a_damaged_chat_is_refused(tmp_path, change, words):
    (tmp_path / "chat.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(DrafttreeError, match=words):
        read_chat(tmp_path / "chat.json")


def test_old_turns_give_way_and_the_system_message_stays(pair):
    llm = pair(max_context=400)
    chat = Conversation(llm, "tiny", PARAMS, Speculation(), {}, "Be brief")
    drops = []
    for number in range(12):
        drops.append(chat.make_room(f"Turn {number}"))
        kept = [message for turn in chat.turns[sum(drops) :] for message in turn]
        prompt = [*messages(system="Be brief"), *kept, *messages(f"Turn {number}")]
        *_, last = chat.ask(f"Turn {number}")
        assert last.result.stats.prompt_tokens == len(llm.encode(prompt)) <= (200 if drops[-1] else 394)
        assert kept or not number
    assert 0 < sum(map(bool, drops)) <= 2  # Each drop costs a prefill, so it frees room for several turns.
    assert len(chat.saved().messages) == 1 + 2 * 12

    with pytest.raises(DrafttreeError, match="shorten the prompt"):
        chat.make_room("x" * 400)
    assert chat.dropped == sum(drops)


def test_a_full_context_is_announced(talk):
    notes = talk("a" * 40, "b" * 40, "c" * 68, flags=["-c", 96, "-n", 24, "--ignore-eos"])[1]
    assert notes.count("The context of 96 tokens is full, so the oldest turn is dropped.") == 2
    assert notes.count("cut short at the end of the context") == 1


def test_ctrl_c_in_an_answer_keeps_the_cached_history(llm):
    chat = Conversation(llm, "tiny", SamplingParams(max_tokens=99, ignore_eos=True), Speculation(), {}, "Be brief")
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        for _ in _stopped_between_steps(chat.ask("One")):
            signal.raise_signal(signal.SIGINT)
    assert (chat.turns, signal.getsignal(signal.SIGINT)) == ([], handler)
    assert list(chat.ask("Two"))[-1].result.stats.cached_tokens > len("Be brief")


def test_each_part_of_an_answer_is_a_paragraph(llm, capsys):
    events = [Reasoning("H"), Reasoning("m"), Text("So"), Text(":"), CallStart(0, "id", "f"), CallArguments(0, "{}")]
    _print_styled(iter([Chunk(text="", events=[*events, CallEnd(0)], result=llm.generate("Hi", PARAMS))]))
    assert capsys.readouterr().out.startswith(f"{DIM}H{PLAIN}{DIM}m{PLAIN}\n\nSo:\n\n\x1b[1mf{PLAIN}({{}})\n")


class Terminal:
    """A command on a pseudo-terminal, which is its controlling one, so that Ctrl-C is a signal."""

    READY = "\x1b[?2004h"  # The prompt asks for pastes to be marked.
    MAIN = (
        "import fcntl, signal, termios; from drafttree.cli import main; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); main()"  # A background job inherits SIG_IGN.
    )

    def __init__(self, arguments, **variables):
        self._end, side = pty.openpty()
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", self.MAIN, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), side),
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **variables},
            start_new_session=True,
        )
        os.close(side)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._end)

    def type(self, keys, until=READY):
        """Returns what the terminal receives before the text `until`."""
        os.write(self._end, keys.encode())
        while until.encode() not in self._unread:
            assert select.select([self._end], [], [], 120)[0], self._unread
            self._unread += os.read(self._end, 4096)
        received, _, self._unread = self._unread.partition(until.encode())
        return received.decode()


def test_in_a_terminal(checkpoint, tmp_path):
    model = edited_copy(checkpoint(), tmp_path / "model", max_position_embeddings=10**6)
    always_thinks = TEMPLATE.replace("assistant:", "assistant:<think>")
    command = ["chat", model, "--chat-template", always_thinks, "--seed", 4, "-n", 6, "-t", 1, "--ignore-eos"]
    with Terminal(command, XDG_STATE_HOME=str(tmp_path)) as terminal:
        opening = terminal.type("")
        assert "drafted by no model" in opening and "Kernels: native" in opening and "1,000,000 tokens" in opening

        answer = terminal.type("\x1b[200~One\r\r  two\x1b[201~\r")
        assert answer.count("tokens per second") == 1 and answer.count(DIM) > 1
        terminal.type("Three\rfour\r")  # A paste that is not marked.
        terminal.type("Five\x1b\rsix\r")
        terminal.type("Seven\\\r", until=".")
        terminal.type("eight\r")
        terminal.type('"""Nine\r', until=".")
        terminal.type('ten"""\r')

        assert "try /help" in terminal.type("/hlep\r")
        assert "/save FILE" in terminal.type("/help\r")
        assert "Ctrl-D" in terminal.type("Unsent\x03")
        terminal.type("/set max_tokens 900000\r")
        terminal.type("Endless\r", until=DIM)
        assert "Stopped" in terminal.type("\x03")
        terminal.type(f"/save {tmp_path}/chat.json\r")
        terminal.type("\x04", until="\x1b[?2004l")
        assert terminal.process.wait(60) == 0

    saved = read_chat(tmp_path / "chat.json").messages
    sent = ["One\n\n  two", "Three\nfour", "Five\nsix", "Seven\neight", "Nine\nten"]
    assert [message["content"] for message in saved[::2]] == sent
    assert all(message["reasoning_content"] for message in saved[1::2])
    assert stat.S_IMODE((tmp_path / "drafttree/history").stat().st_mode) == 0o600

    (tmp_path / "chat.json").unlink()
    with Terminal(command, XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.type("")
        terminal.type("", until=">")
        terminal.type("\x1b[A", until="/save")
        assert "Saved 0 turns" in terminal.type("\r")
