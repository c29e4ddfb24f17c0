"""The block that `drafttree bench` prints with no flags, for a user to paste into a report."""

from typing import Any

from drafttree.cli.output import print_fields

SHOWN_DEPTHS = 8
FEW_TOKENS = 64


def _acceptance(depths: list[dict[str, int]]) -> str:
    if not depths:
        return "no guess was worth checking"
    rows = {
        "depth": [str(each["depth"]) for each in depths],
        "accepted": [f"{each['accepted'] / each['offered']:.0%}" for each in depths],
        "of steps": [str(each["offered"]) for each in depths],
    }
    return "\n".join(f"{name:8}" + "".join(f"{cell:>6}" for cell in row[:SHOWN_DEPTHS]) for name, row in rows.items())


def print_gain(report: dict[str, Any], flags: dict[str, Any]) -> None:
    """`flags` are those that loaded the model."""
    from rich.filesize import decimal

    plain, auto = report["methods"]["plain"], report["methods"]["auto"]
    temperature = report["params"]["temperature"]
    sampling = f"temperature {temperature:g}" if temperature else "greedy"
    formats = "".join(f", {name} {flags[name]}" for name in ("weights", "kv_cache") if flags[name] != "auto")
    origins = sorted(report["accepted_by_origin"].items(), key=lambda item: -item[1])
    gains = (f"{name} {rows['auto']['decode_speedup']:.2f}x" for name, rows in report["categories"].items())
    same = f"{auto['same_tokens']} of {auto['prompts']}"
    tokens = plain["decode_tokens"] + plain["prompts"]
    peak, read = decimal(report["peak_memory_bytes"]), decimal(report["weight_bytes"])
    print_fields(
        {
            "drafttree": report["version"],
            "Processor": report["processor"],
            "Kernels": report["kernels"],
            "Layout": report["weight_layout"],
            "Model": f"{report['model']}{formats}",
            "Drafter": report["drafter"] or "none",
            "Memory": f"{peak} at its peak; a pass reads {read}",
            "Prompts": f"{plain['prompts']}, {sampling}, {tokens} new tokens in all",
            "Prefill": f"{plain['prefill_tokens_per_second']:.0f} tokens/s",
            "Plain": f"{plain['tokens_per_second']:.1f} tokens/s",
            "Speculative": f"{auto['tokens_per_second']:.1f} tokens/s, {auto['tokens_per_pass']:.2f} tokens per pass",
            "Guesses": _acceptance(report["acceptance_by_depth"]),
            "Guessed by": ", ".join(f"{origin} {count}" for origin, count in origins) or None,
            "By prompt": ", ".join(gains),
            "Gain": f"{auto['decode_speedup']:.2f}x, with the same tokens in {same} answers",
            "Note": "So few tokens give a rough figure; -n 96 measures more." if tokens < FEW_TOKENS else None,
        }
    )
