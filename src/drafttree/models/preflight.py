"""The checks that a model on the hub must pass before its weights are downloaded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from rich.filesize import decimal

from drafttree.errors import DrafttreeError
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.drafter import is_drafter
from drafttree.formats.gguf import UnsupportedType
from drafttree.formats.gguf_checkpoint import GgufMap, read_gguf_checkpoint
from drafttree.formats.hub_headers import RemoteGguf
from drafttree.models.families import read_family
from drafttree.models.memory import TooLarge
from drafttree.text.loading import load_tokenizer

# Refuses a checkpoint that cannot run where it is meant to. It reads no weights.
Admit = Callable[[Checkpoint], object]

MOST_SUGGESTED, MOST_TRIED = 3, 8  # Trying a file costs the download of its header.


class Preflight:
    """The `Checks` that `locate` runs."""

    def __init__(
        self, check_config: Callable[[Mapping[str, Any]], object], admit: Admit, architectures: Mapping[str, GgufMap]
    ) -> None:
        self._architectures = architectures
        self.check_config = check_config
        self._admit = admit
        self.admitted = False

    def check_safetensors(self, checkpoint: Checkpoint) -> None:
        self._admit(checkpoint)
        self.admitted = True

    def check_gguf(self, model: RemoteGguf) -> None:
        """Where another quantization could help, the refusal names some that pass the same checks."""
        try:
            self._check_header(model)
        except UnsupportedType as error:
            if working := self._working(model, model.others()):
                raise DrafttreeError(f"{error.problem}; use {working}.") from error
            raise
        except TooLarge as error:
            most_bytes = model.size_bytes * error.free_bytes / error.needed_bytes
            working = self._working(model, [other for other in model.others() if other.size_bytes <= most_bytes])
            if working:
                raise TooLarge(error.name, error.needed_bytes, error.free_bytes, f"use {working}") from None
            raise
        self.admitted = True

    def _check_header(self, model: RemoteGguf) -> None:
        checkpoint = read_gguf_checkpoint(model.name, model.path, self._architectures, model.read())
        if not is_drafter(checkpoint.config):
            read_family(checkpoint.config)
            load_tokenizer(checkpoint)
        self._admit(checkpoint)

    def _passes(self, model: RemoteGguf) -> bool:
        with suppress(DrafttreeError):
            self._check_header(model)
            return True
        return False

    def _working(self, refused: RemoteGguf, others: list[RemoteGguf]) -> str:
        """The names of those nearest in size that can run."""
        nearest = sorted(others, key=lambda other: abs(other.size_bytes - refused.size_bytes))[:MOST_TRIED]
        passing = islice(filter(self._passes, nearest), MOST_SUGGESTED)
        return " or ".join(f"{model.name} ({decimal(model.size_bytes)})" for model in passing)
