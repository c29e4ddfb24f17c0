"""A training run's folder: who owns it, how far it has come, and its clock."""

import dataclasses
import json
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.drafter import HeadConfig
from drafttree.formats.writing import lock, write_whole, writing

WORK = "training"
STATE = "run.json"
VERSION = 2  # Version 1 did not say which examples were stored.


@dataclass
class Progress:
    """The state of a run at its last checkpoint."""

    seconds: float = 0.0
    rows: int = 0  # In the feature store.
    texts: int = 0  # In the feature store.
    prompts: list[list[int]] = field(default_factory=list)  # The prompts of the held-out texts.
    gathered_at: float | None = None  # The seconds at which training began.
    # Texts finish out of order. Every example before `next_example` is stored, except the missing ones.
    next_example: int = 0
    missing_examples: list[int] = field(default_factory=list)

    def stored_examples(self) -> set[int]:
        return set(range(self.next_example)).difference(self.missing_examples)

    def set_stored_examples(self, numbers: set[int]) -> None:
        self.next_example = max(numbers, default=-1) + 1
        self.missing_examples = [number for number in range(self.next_example) if number not in numbers]


def check_folder(folder: Path) -> None:
    """Refuses one that is neither empty nor an unfinished run."""
    if (folder / WORK / STATE).exists() or not folder.exists():
        return
    if (
        not folder.is_dir()
        or [path.name for path in folder.iterdir()] not in ([], [WORK])
        or _holds_data(folder / WORK)
    ):
        raise DrafttreeError(f"{folder} holds a finished drafter or other files already; name a new --output.")


def _holds_data(work: Path) -> bool:
    return work.exists() and not (work.is_dir() and all(path.suffix == ".partial" for path in work.iterdir()))


class Run:
    """Holds the folder's lock until it is closed."""

    def __init__(
        self,
        folder: Path,
        head_config: HeadConfig,
        settings: dict[str, Any],
        started: float,
        formerly: dict[str, Any] | None = None,
    ) -> None:
        """`formerly` holds those of the `settings` that an earlier release spelled differently."""
        self._former_settings = settings | (formerly or {})
        self.folder, self.work = folder, folder / WORK
        self.head_config, self._settings = head_config, settings
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder, os.O_RDONLY)
        try:
            lock(self._descriptor, folder)
            check_folder(folder)
            self.resumed = (self.work / STATE).exists()
            self.progress = self._read() if self.resumed else Progress()
            self._zero = started - self.progress.seconds
            with writing(folder):
                self.work.mkdir(exist_ok=True)
                for stale in (*folder.glob(".*.partial"), *self.work.glob(".*.partial")):
                    stale.unlink()
            self.save()
        except BaseException:
            self.close()
            raise

    def _read(self) -> Progress:
        try:
            state = json.loads((self.work / STATE).read_text("utf-8"))
            if state["version"] not in (1, VERSION):
                raise DrafttreeError(
                    f"{self.folder} holds a run of version {state['version']!r:.20}; upgrade drafttree."
                )
            theirs, progress = HeadConfig.from_json(state["blueprint"]), Progress(**state["progress"])
            if state["version"] == 1:
                progress.next_example = progress.texts  # The best guess is that they finished in order.
            spellings = {name: (value, self._former_settings[name]) for name, value in self._settings.items()}
            differing = [f"--{name}" for name, values in spellings.items() if state["settings"][name] not in values]
        except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise DrafttreeError(
                f"{self.work / STATE} is damaged ({first_line(error)}); name a new --output."
            ) from error
        if theirs.target.difference(self.head_config.target):
            differing.insert(0, "--model")
        if differing:
            raise DrafttreeError(
                f"{self.folder} holds an unfinished run with another {differing[0]}; "
                "repeat that run's command to resume it, or name a new --output."
            )
        self.head_config = theirs
        return progress

    @property
    def seconds(self) -> float:
        """Spent so far, over all the starts of this run."""
        return time.monotonic() - self._zero

    def save(self) -> None:
        self.progress.seconds = self.seconds
        state = {"version": VERSION, "settings": self._settings}
        state |= {"blueprint": dataclasses.asdict(self.head_config), "progress": dataclasses.asdict(self.progress)}
        write_whole(self.work / STATE, json.dumps(state).encode())

    def finish(self) -> None:
        """Leaves only the drafter."""
        with writing(self.work):
            (self.work / STATE).unlink()
            shutil.rmtree(self.work)

    def close(self) -> None:
        os.close(self._descriptor)
