"""Other spellings of a text, in which an answer may copy it.

A file that a tool returned is written back inside a JSON string, or came in one and is written back plain, or came with
line numbers. Its tokens then differ at every line's end and every quote, so retrieval would lose its place there.
"""

import json
import re
from collections.abc import Iterator

ESCAPES = re.compile(r"""(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+""")
LINE_NUMBER = re.compile(r"^ *\d{1,7}(?:\t|\u2192|: ?|\| ?)")
LEAST_LINES = 3  # Fewer are not taken for a file.


def escaped(text: str) -> str:
    """A text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unescaped(text: str) -> str:
    plain = ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    return plain.encode(errors="replace").decode()  # An escape may stand for half a character.


def respellings(text: str, writes_json: bool) -> Iterator[str]:
    """The parts of a text that have another spelling, in that one. Escapes are added only if the answer may be JSON."""
    if writes_json:
        yield escaped(text)
    unescaped = _unescaped("\n".join(line for line in text.split("\n") if line.count("\\n") >= LEAST_LINES - 1))
    if unescaped:
        yield unescaped
    for numbered in (text, unescaped):
        lines = [line[number.end() :] for line in numbered.split("\n") if (number := LINE_NUMBER.match(line))]
        if len(lines) >= LEAST_LINES:
            yield "\n".join(lines)
            if writes_json:
                yield escaped("\n".join(lines))
