"""Chooses how weights lie in memory, by timing the candidates once on this machine.

Processors differ in how they read fastest. A layout never changes a result, so the file that remembers the choice is
only a cache: if it is missing, damaged or from another version, the candidates are timed again.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from drafttree.errors import DrafttreeError
from drafttree.formats.writing import write_whole

LAYOUT_VARIABLE = "DRAFTTREE_LAYOUT"
FORMAT_VERSION = 1

TRIAL_FORMATS = ("q4_k", "q8_0")
TRIAL_ROWS = (1, 3, 6)  # Plain decoding, and small trees.


class WeightLayout(NamedTuple):
    streams: int = 1  # Far-apart regions of memory that a matmul reads in rotation.
    lead_bytes: int = 4096  # How far past the block in hand it prefetches, in each stream.
    bf12: bool = False  # Whether bf16 weights are held in 12 bits, without loss.

    @property
    def name(self) -> str:
        """Such as "4x1024-bf16"."""
        return f"{self.streams}x{self.lead_bytes}-bf{12 if self.bf12 else 16}"


READING_PATTERNS = [
    WeightLayout(*pattern) for pattern in ((1, 4096), (1, 1024), (2, 2048), (2, 512), (2, 0), (4, 1024), (4, 0))
]
LAYOUTS = {layout.name: layout for pattern in READING_PATTERNS for layout in (pattern, pattern._replace(bf12=True))}

# Takes trials of (weight format, layout, rows), and returns the seconds of each.
Timer = Callable[[Sequence[tuple[str, WeightLayout, int]]], Sequence[float]]


def forced_layout() -> WeightLayout | None:
    """The layout that the environment names, if any."""
    name = os.environ.get(LAYOUT_VARIABLE)
    if name and name not in LAYOUTS:
        raise DrafttreeError(f"{LAYOUT_VARIABLE} is {name!r}; unset it, or choose from: {', '.join(LAYOUTS)}.")
    return LAYOUTS[name] if name else None


def measure_layout(timer: Timer) -> WeightLayout:
    """The fastest way of reading, and then whether 12-bit bf16 is faster when read in that way."""

    def fastest(layouts: Sequence[WeightLayout], formats: Sequence[str]) -> WeightLayout:
        trials = [(format, layout, rows) for format in formats for rows in TRIAL_ROWS for layout in layouts]
        seconds = timer(trials)
        products = [math.prod(seconds[index :: len(layouts)]) for index in range(len(layouts))]
        return layouts[products.index(min(products))]

    pattern = fastest(READING_PATTERNS, TRIAL_FORMATS)
    return fastest([pattern, pattern._replace(bf12=True)], ["bf16"])


def choose_layout(machine: str, timer: Timer) -> WeightLayout:
    """The layout remembered for `machine`, or else a newly measured one. Machines may share a home folder."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "drafttree", "layouts.json")
    names = _read_names(path)
    if names.get(machine) not in LAYOUTS:
        names[machine] = measure_layout(timer).name
        with suppress(OSError, DrafttreeError):  # With nowhere to write, each start measures again.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps({"format_version": FORMAT_VERSION, "layouts": names}, indent=2).encode())
    return LAYOUTS[names[machine]]


def _read_names(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        if stored["format_version"] == FORMAT_VERSION:
            return {machine: str(name) for machine, name in stored["layouts"].items()}
    return {}
