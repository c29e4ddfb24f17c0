"""Keeps text from a model or a file from controlling the terminal that shows it."""

import os
import re

STDOUT, STDERR = 1, 2  # Descriptors. A progress bar replaces sys.stdout and sys.stderr, so those cannot be asked.
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def shown(text: str, descriptor: int = STDOUT) -> str:
    r"""For a terminal, `text` with its control characters spelled out, as in `\x1b[2J`. For a pipe, `text` itself."""
    if not os.isatty(descriptor):
        return text
    return CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)
