"""Reports as tables for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(report: dict[str, Any], headers: Sequence[str], rows: Iterable[Sequence[str]], footer: str) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    print(f"{report['engine']}\n{report['processor']}")
    Console(markup=False).print(table)
    print(footer)


def print_methods(report: dict[str, Any]) -> None:
    headers = ["method", "tokens/s", "decode\nspeed-up", "request\nspeed-up", "tokens\n/pass", "nodes\n/pass"]
    headers += ["draft\nms/pass", "verify\nms/pass", "same\ntokens"]
    rows = [
        [
            label,
            f"{row['tokens_per_second']:.1f}",
            *(f"{row[key]:.2f}x" for key in ("decode_speedup", "request_speedup")),
            f"{row['tokens_per_pass']:.2f}",
            f"{row['nodes_per_pass']:.1f}",
            *(f"{1e3 * row[key] / max(1, row['decode_passes']):.1f}" for key in ("draft_seconds", "verify_seconds")),
            f"{row['same_tokens']}/{row['prompts']}",
        ]
        for label, row in report["methods"].items()
    ]
    prefill = report["methods"]["plain"]["prefill_tokens_per_second"]
    print_table(
        report,
        headers,
        rows,
        f"Prefill {prefill:.0f} tokens/s. Peak memory {report['peak_memory_bytes'] / 1e9:.2f} GB.",
    )


def print_passes(report: dict[str, Any]) -> None:
    size, bandwidth, one = report["weight_bytes"], report["read_bytes_per_second"], report["passes"][0]["seconds"]
    rows = [
        [
            str(row["rows"]),
            f"{1e3 * row['seconds']:.1f}",
            f"{row['seconds'] / one:.2f}x",
            f"{size / row['seconds'] / 1e9:.1f}",
            f"{size / row['seconds'] / bandwidth:.0%}" if bandwidth else "",
        ]
        for row in report["passes"]
    ]
    footer = f"A pass reads {size / 1e9:.2f} GB of weights."
    if bandwidth:
        footer += f" This machine reads {bandwidth / 1e9:.1f} GB/s."
    print_table(report, ["rows", "ms", "of one row", "GB/s", "of bandwidth"], rows, footer)


def print_study(report: dict[str, Any]) -> None:
    def cell(estimate: dict[str, float]) -> str:
        return "{value:.2f} ({low:.2f}-{high:.2f})".format(**estimate)

    headers = ["method", report["study"], "shape", "block efficiency", "MBSU", "measured"]
    figures = ("block_efficiency", "memory_bound_speedup", "measured_speedup")
    rows = [
        [row["method"], str(row["x"]), row["shape"], *(cell(row[key]) for key in figures)] for row in report["rows"]
    ]
    print_table(report, headers, rows, "In brackets: 95% intervals, by resampling the prompts.")
