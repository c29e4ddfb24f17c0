"""Reports as tables for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from drafttree.formats.terminal import shown


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*map(shown, headers), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(shown, row))
    Console(markup=False).print(table)


def print_table(report: dict[str, Any], headers: Sequence[str], rows: Iterable[Sequence[str]], footer: str) -> None:
    print(shown(f"{report['engine']}\n{report['processor']}"))
    _table(headers, rows)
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
    if report.get("scored_against"):
        scores = [
            [label, f"{row['decode_speedup']:.2f}x", f"{row['bleu']:.1f}", f"{row['rouge_l']:.1f}"]
            for label, row in report["methods"].items()
        ]
        _table(["method", "decode speed-up", "BLEU", "ROUGE-L"], scores)
        print(f"Scored against {report['scored_against']}.")
    if report["servers"]:
        _print_servers(report)


def _print_servers(report: dict[str, Any]) -> None:
    def against(ours: dict[str, Any], theirs: dict[str, Any], key: str) -> str:
        return f"{ours[key] / theirs[key]:.2f}x" if theirs[key] else ""

    methods = report["methods"]
    headers = ["server", "tokens/s", *(f"{label}\nagainst it" for label in methods)]
    rows = [
        [
            url,
            f"{row['tokens_per_second']:.1f}",
            *(against(ours, row, "tokens_per_second") for ours in methods.values()),
            f"{row['prefill_tokens_per_second']:.0f}",
            against(methods["plain"], row, "prefill_tokens_per_second"),
            f"{row['same_text']}/{row['prompts']}",
        ]
        for url, row in report["servers"].items()
    ]
    _table([*headers, "prefill\ntokens/s", "our prefill\nagainst it", "our\ntext"], rows)
    for url, leads in report["leads"].items():
        for label, lead in leads.items():
            if lead:
                runs = ", ".join(f"{ratio:.2f}x" for ratio in lead["runs"])
                interval = f"95% interval over prompts {lead['low']:.2f}x to {lead['high']:.2f}x"
                print(shown(f"{label} against {url}: {interval}; by run {runs}."))


def print_load(report: dict[str, Any]) -> None:
    figures = ("first_token_p50", "first_token_p90", "latency_mean", "latency_p50", "latency_p90", "latency_p99")
    headers = ["contender", "load", "first token\nmedian", "90%", "latency\nmean", "median", "90%", "99%", "tokens/s"]
    rows = [
        [
            row["contender"],
            f"{row['rate']:g}/s" if row["rate"] else f"{row['clients']} clients",
            *(f"{row[key]:.2f}" for key in figures),
            f"{row['tokens_per_second']:.1f}",
        ]
        for row in report["rows"]
    ]
    print_table(report, headers, rows, "Times are in seconds.")


def print_quality(report: dict[str, Any]) -> None:
    rows = [
        [
            name,
            f"{row['weight_bytes'] / 1e9:.2f}",
            f"{row['kl_divergence']:.5f} ({row['kl_standard_error']:.5f})",
            f"{row['top_1_agreement']:.1%}",
        ]
        for name, row in report["versions"].items()
    ]
    positions = next(iter(report["versions"].values()))["positions"]
    footer = f"Means over {positions} tokens of the original's answers. In brackets: standard errors."
    print_table(report, ["weights", "GB", "KL divergence", "same top token"], rows, footer)


def print_profile(report: dict[str, Any]) -> None:
    parts = report["seconds_per_step"]
    whole = sum(sum(kinds.values()) for kinds in parts.values())
    rows = [[kind, *(f"{1e3 * kinds[kind]:.1f}" for kinds in parts.values())] for kind in parts["target"]]
    footer = (
        f"A step takes {1e3 * whole:.1f} ms. It makes {report['draft_passes_per_step']:.2f} draft passes, "
        f"verifies {report['nodes_per_pass']:.1f} nodes and yields {report['tokens_per_pass']:.2f} tokens."
    )
    if serial := report.get("serial_seconds_per_step"):
        footer += f"\n{1e3 * serial:.1f} ms of it ({serial / whole:.1%}) runs on one thread."
    print_table(report, ["ms per step", *parts], rows, footer)


def print_passes(report: dict[str, Any]) -> None:
    size, bandwidth, one = report["weight_bytes"], report["read_bytes_per_second"], report["passes"][0]["seconds"]
    rows = [
        [
            str(row["rows"]),
            f"{1e3 * row['seconds']:.1f}",
            f"{row['seconds'] / one:.2f}x",
            f"{size / row['seconds'] / 1e9:.1f}",
            f"{size / row['seconds'] / bandwidth:.0%}" if bandwidth else "",
            f"{row['limit_seconds'] / row['seconds']:.0%}" if bandwidth else "",
        ]
        for row in report["passes"]
    ]
    footer = f"A pass reads {size / 1e9:.2f} GB of weights."
    if bandwidth:
        footer += f" This machine reads {bandwidth / 1e9:.1f} GB/s"
        footer += f" and does {report['multiply_adds_per_second'] / 1e9:.0f}G multiply-adds a second."
    if layout := report["weight_layout"]:
        footer += "\nWeight layout {name}: {streams} stream(s), prefetched {lead_bytes} bytes ahead".format(**layout)
        footer += f", with bf16 held in {12 if layout['bf12'] else 16} bits."
    if tree := report.get("tree_seconds"):
        together, in_turn = (report[f"paths_{how}_seconds"] / tree for how in ("together", "in_turn"))
        footer += f"\nA binary tree of 15 nodes takes {1e3 * tree:.1f} ms."
        footer += f" Its 8 paths take {together:.2f}x that as one batch, and {in_turn:.2f}x in turn."
    print_table(report, ["rows", "ms", "of one row", "GB/s", "of bandwidth", "of the limit"], rows, footer)


def print_study(report: dict[str, Any]) -> None:
    def cell(estimate: dict[str, float]) -> str:
        return "{value:.2f} ({low:.2f}-{high:.2f})".format(**estimate)

    headers = ["method", report["study"], "shape", "block efficiency", "MBSU", "measured"]
    figures = ("block_efficiency", "memory_bound_speedup", "measured_speedup")
    rows = [
        [row["method"], str(row["x"]), row["shape"], *(cell(row[key]) for key in figures)] for row in report["rows"]
    ]
    print_table(report, headers, rows, "In brackets: 95% intervals, by resampling the prompts.")
