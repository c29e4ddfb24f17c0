"""Reads the messages of `drafttree chat` from a terminal: editing, pasting, several lines and history."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.shortcuts import CompleteStyle

from drafttree.cli.chat_commands import COMMANDS, EXITS, SETTINGS
from drafttree.cli.output import note

QUOTES = '"""'


def _history() -> History:
    """Only its owner may read the file."""
    path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "drafttree", "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        warnings.warn(f"Cannot write {path} ({error.strerror}), so the history ends with this chat.", stacklevel=2)
        return InMemoryHistory()
    return FileHistory(path)


def _is_quoted(text: str) -> bool:
    return text.startswith(QUOTES) and text[len(QUOTES) :].rstrip().endswith(QUOTES)


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter")
    def send_or_go_on(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        # Not every terminal marks a paste. Keys that came together with Enter were not typed.
        is_pasted = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
        is_open = buffer.text.startswith(QUOTES) and buffer.text.count(QUOTES) == 1
        if is_open or (is_pasted and buffer.text.partition(" ")[0] not in (*COMMANDS, *EXITS)):
            buffer.insert_text("\n")
        elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    return bindings


def keyboard(keeps_history: bool) -> Callable[[], str]:
    """A function that waits for the next message. It raises EOFError at Ctrl-D."""
    commands = dict.fromkeys([*COMMANDS, EXITS[0]]) | {"/set": set(SETTINGS)}
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=lambda width, line, wraps: "  " if wraps else ". ",
        key_bindings=_bindings(),
        history=_history() if keeps_history else InMemoryHistory(),
        completer=NestedCompleter.from_nested_dict(commands),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        complete_style=CompleteStyle.READLINE_LIKE,
    )

    def read() -> str:
        while True:
            try:
                text = session.prompt()
            except KeyboardInterrupt:
                note("Ctrl-D or /exit leaves.")
            else:
                return text.rstrip()[len(QUOTES) : -len(QUOTES)] if _is_quoted(text) else text

    return read
