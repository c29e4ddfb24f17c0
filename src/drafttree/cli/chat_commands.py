"""The commands of `drafttree chat`, which start with a slash."""

import dataclasses
import json
import os
import textwrap
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from drafttree.cli.conversation import Conversation, changed_fields
from drafttree.cli.options import LOGPROB_FLAGS, parse_object
from drafttree.cli.output import note
from drafttree.errors import DrafttreeError
from drafttree.formats.chat import read_chat, write_chat
from drafttree.formats.settings import FIELDS, read_setting, setting_name
from drafttree.params import SamplingParams, Speculation, check_choice, parse_setting

HELP = '''\
  /set               Show the settings
  /set NAME VALUE    Change one, as in /set temperature 0.7 or /set method plain
  /set NAME default  Unset one
  /set system TEXT   Change the system message
  /set think off     Turn reasoning off or on, if the model's template allows it
  /save FILE         Save the chat and its settings
  /load FILE         Go on with a saved chat
  /clear             Start again
  /exit              Leave, as Ctrl-D does

Enter sends. For a new line press Alt-Enter, end the line with \\, or put the
message between """ and """. Pasted text stays one message. Up and Ctrl-R find
earlier messages. Ctrl-C stops an answer.'''

EXITS = ("/exit", "/quit", "/bye")
DEFAULT = "default"
SAMPLING = sorted(FIELDS - set(LOGPROB_FLAGS))
SPECULATION = [field.name for field in dataclasses.fields(Speculation)]
SETTINGS = [*SAMPLING, *SPECULATION, "system", "think", "chat_template_kwargs"]
OLLAMA_NAMES = {"num_predict": "max_tokens", "temp": "temperature"}


def _split(text: str) -> tuple[str, str]:
    """The first word, and the rest."""
    first, *rest = text.strip().split(maxsplit=1) or [""]
    return first, "".join(rest)


def _show_settings(chat: Conversation) -> None:
    from drafttree.llm import runtime_of

    own = changed_fields(chat.params)
    filled = changed_fields(runtime_of(chat.llm).intake.defaults.fill_unset(chat.params))
    settings = {"method": chat.speculation.method, **changed_fields(chat.speculation), **filled}
    settings |= {"system": chat.system, "chat_template_kwargs": chat.template or None}
    for name, value in settings.items():
        if value is not None:
            origin = " (default)" if name in filled and name not in own else ""
            note(f"  {name} {json.dumps(value, ensure_ascii=False)}{origin}")


def _changed(chat: Conversation, name: str, text: str) -> Conversation:
    is_default = text == DEFAULT
    if name == "system":
        return dataclasses.replace(chat, system=None if is_default else text)
    if name == "think":
        check_choice("think", text, ("on", "off", DEFAULT))
        others = {key: value for key, value in chat.template.items() if key != "enable_thinking"}
        return dataclasses.replace(chat, template=others if is_default else others | {"enable_thinking": text == "on"})
    if name == "chat_template_kwargs":
        template = parse_object(name, None if is_default else text, '{"enable_thinking": false}')
        return dataclasses.replace(chat, template=template or {})
    if name in SAMPLING:
        value = getattr(SamplingParams(), name) if is_default else read_setting(name, text, is_cell=True)
        return dataclasses.replace(chat, params=dataclasses.replace(chat.params, **{name: value}))
    value = getattr(Speculation(), name) if is_default else parse_setting(name, text)
    base = Speculation() if name == "method" else chat.speculation  # The old method's settings may not suit the new.
    return dataclasses.replace(chat, speculation=dataclasses.replace(base, **{name: value}))


def _set(chat: Conversation, argument: str) -> None:
    from drafttree.llm import runtime_of

    if not argument:
        return _show_settings(chat)
    word, text = _split(argument.removeprefix("parameter "))  # Ollama's spelling.
    name = OLLAMA_NAMES.get(word, setting_name(word))
    if (word, text) in (("think", ""), ("nothink", "")):
        name, text = "think", "on" if word == "think" else "off"
    if name not in SETTINGS and (close := get_close_matches(name, SETTINGS, n=1, cutoff=0.8)):
        raise DrafttreeError(f"There is no setting {word!r}; try {close[0]}.")
    check_choice("The setting", name, SETTINGS)
    if not text:
        raise DrafttreeError(f"/set {word} needs a value; give one, or `{DEFAULT}` to unset it.")
    new = _changed(chat, name, text)
    greeting = [{"role": "user", "content": "Hi"}]
    runtime_of(chat.llm).intake.request(greeting, new.params, new.speculation, new.template)  # Refuses what cannot run.
    chat.params, chat.speculation, chat.template, chat.system = new.params, new.speculation, new.template, new.system
    note(f"Unset {name}." if text == DEFAULT else f"Set {name} to {text}")


def _path(command: str, argument: str) -> Path:
    if not argument:
        raise DrafttreeError(f"{command} needs a file; give one, as in {command} chat.json.")
    is_quoted = len(argument) > 2 and argument[0] == argument[-1] and argument[0] in "'\""
    return Path(os.path.expanduser(argument[1:-1] if is_quoted else argument))


def _turns(chat: Conversation) -> str:
    return "1 turn" if len(chat.turns) == 1 else f"{len(chat.turns)} turns"


def _save(chat: Conversation, argument: str) -> None:
    path = _path("/save", argument)
    write_chat(path, chat.saved())
    note(f"Saved {_turns(chat)} to {path}")


def _load(chat: Conversation, argument: str) -> None:
    path = _path("/load", argument)
    saved = read_chat(path)
    chat.restore(saved)
    origin = "" if saved.model == chat.model else f", a chat with {saved.model}"
    note(f"Loaded {_turns(chat)} from {path}{origin}")
    for message in chat.turns[-1] if chat.turns else ():
        note(f"  {message['role']}: {textwrap.shorten(message['content'], 64, placeholder='...')}")


def _help(chat: Conversation, argument: str) -> None:
    note(HELP)


def _clear(chat: Conversation, argument: str) -> None:
    chat.clear()
    note("Cleared.")


COMMANDS: dict[str, Callable[[Conversation, str], None]] = {
    "/set": _set,
    "/save": _save,
    "/load": _load,
    "/clear": _clear,
    "/help": _help,
    "/?": _help,
}


def run_command(chat: Conversation, line: str, catches_typos: bool) -> bool:
    """Whether the line was a command. Other text that starts with a slash, such as /no_think, is for the model."""
    word, argument = _split(line)
    if word in COMMANDS and not (argument and COMMANDS[word] is _clear):
        COMMANDS[word](chat, argument)
        return True
    close = get_close_matches(word, [*COMMANDS, *EXITS], n=1, cutoff=0.75)
    if catches_typos and close and line.startswith("/"):
        raise DrafttreeError(f"{line!r:.40} is no command; try {close[0]}, or start with a space to send it.")
    return False
