"""Makes a proposer of a user's own class, which follows the public `Drafter` protocol."""

import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from numbers import Integral, Real
from typing import Any

from drafttree.drafter import DrafterSetup
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.ollama_store import is_ollama_name
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.control.acceptance import bucket
from drafttree.speculation.draft import Guess
from drafttree.text.tokenizer import Tokenizer

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


def names_a_class(name: object) -> bool:
    """Whether a method or a drafter is given as "module:Class", rather than by one of our names or as a model."""
    if not isinstance(name, str) or not re.fullmatch(f"{_DOTTED}:{_DOTTED}", name):
        return False
    return not name.endswith(".gguf") and not is_ollama_name(name) and not os.path.exists(name)


def _import(name: str) -> Any:
    """As with uvicorn, the module may be in the working folder, which a console script's path lacks."""
    module, _, attributes = name.partition(":")
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        return reduce(getattr, attributes.split("."), importlib.import_module(module))
    except Exception as error:  # Importing runs the user's code.
        raise DrafttreeError(
            f"Cannot import the drafter {name!r} ({type(error).__name__}: {first_line(error)}); "
            "give module:Class, with the module installed or in the working folder."
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


class ExternalDrafter:
    """A user's class, imported."""

    def __init__(self, name: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.name = name
        self._class = _import(name)
        if not callable(getattr(self._class, "guess", None)):
            raise DrafttreeError(f"The drafter {name!r} has no method guess(text, path); see drafttree.Drafter.")
        encode = partial(tokenizer.encode, add_special_tokens=False)
        self._setup = DrafterSetup(vocab_size=vocab_size, encode=encode, decode=tokenizer.decode)

    def proposer(self) -> "ExternalProposer":
        try:
            return ExternalProposer(self.name, self._class(self._setup), self._setup.vocab_size)
        except Exception as error:
            raise _failed(self.name, "__init__(setup)", error) from error


class ExternalProposer:
    def __init__(self, name: str, drafter: Any, vocab_size: int) -> None:
        self.name = name
        self._drafter = drafter
        self._vocab_size = vocab_size

    def guess(self, text: Sequence[int], path: tuple[int, ...]) -> list[Guess]:
        try:
            found = self._drafter.guess(text, path)
        except Exception as error:
            raise _failed(self.name, "guess(text, path)", error) from error
        if not isinstance(found, Mapping) or not all(self._is_valid(token, prob) for token, prob in found.items()):
            raise DrafttreeError(
                f"The drafter {self.name!r} guessed {found!r:.80}; "
                f"return a dict from token ids below {self._vocab_size} to probabilities from 0 to 1."
            )
        return [Guess(int(token), float(prob), self.name, bucket(prob)) for token, prob in found.items()]

    def _is_valid(self, token: Any, prob: Any) -> bool:
        are_numbers = isinstance(token, Integral) and isinstance(prob, Real)
        return are_numbers and 0 <= token < self._vocab_size and 0 <= prob <= 1

    def observe(self, scored: ScoredTree, tokens: Sequence[int]) -> None:
        """The class sees the new tokens in its next call's text."""


def _failed(name: str, call: str, error: Exception) -> DrafttreeError:
    return DrafttreeError(
        f"The drafter {name!r} raised {type(error).__name__} in {call} ({first_line(error)}); mend it."
    )
