"""Saves a benchmark's report: whole as JSON, or its main table as CSV."""

import json
import os
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.export import as_table, is_table
from drafttree.formats.writing import write_whole, writing

OPENINGS = (b'{"format_version":', b"benchmark,", b"benchmark\t")  # How our reports begin, spaces aside.


def report_path(output: Path, kind: str) -> Path:
    """The file for a report of this kind. Refuses one that cannot be written, or that holds anything but a report."""
    path = output / f"{kind}.json" if output.is_dir() else output
    is_known = is_table(path) or path.suffix.lower() in ("", ".json", ".jsonl")
    if not is_known or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise DrafttreeError(f"Cannot write the report to {path}; name a .json or .csv file in a folder that exists.")
    if path.is_file():
        with writing(path), path.open("rb") as file:
            start = file.read(200).translate(None, b" \n")
        if start and not (start.startswith(OPENINGS) and (is_table(path) or b',"kind":' in start)):
            raise DrafttreeError(f"{path} already holds data that is no report of ours; name another --output.")
    return path


def write_report(path: Path, report: dict[str, Any]) -> None:
    if is_table(path):
        data = as_table(path, [{"benchmark": report["kind"], **row} for row in _rows(report)])
    else:
        data = json.dumps(report, indent=None if path.suffix.lower() == ".jsonl" else 2).encode() + b"\n"
    if path.exists() and not path.is_file():  # A pipe or a device.
        with writing(path):
            path.write_bytes(data)
    else:
        write_whole(path.resolve(), data)


def _rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    match report["kind"]:
        case "methods":
            return [{"contender": name, **row} for name, row in (report["methods"] | report["servers"]).items()]
        case "quality":
            return [{"version": name, **row} for name, row in report["versions"].items()]
        case "profile":
            return [{"seconds_per_step": name, **row} for name, row in report["seconds_per_step"].items()]
        case "kernels":
            return list(report["passes"])
    return list(report["rows"])
