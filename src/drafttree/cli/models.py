"""`drafttree models` and `drafttree pull`."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from drafttree.cli.flags import warn_of_ignored
from drafttree.cli.options import DEFAULT_MODEL, MODEL_HELP, Draft, KvCache, Revision, Weights, draft_or_none
from drafttree.cli.output import note, print_fields
from drafttree.formats.terminal import shown

if TYPE_CHECKING:
    from drafttree.inventory import Description

COUNTED_TOKENS = 4096  # The text whose KV cache counts towards the memory that a model needs.


def models(
    context: Context,
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="One model, here or on the hub. Only its header is read.")
    ] = None,
    weights: Weights = "auto",
    kv_cache: KvCache = "auto",
    revision: Revision = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the models on this machine, or describe one.

    It looks in Hugging Face's cache, Ollama's store and LM Studio's folder. For one model it also gives the memory
    that it needs.
    """
    from drafttree.inventory import describe

    if name is None:
        warn_of_ignored(context, ["weights", "kv_cache", "revision"], "without a model's name")
        _list(as_json)
    elif as_json:
        print(json.dumps(dataclasses.asdict(describe(name, revision, weights, kv_cache)), indent=2))
    else:
        _print_description(describe(name, revision, weights, kv_cache))


def _list(as_json: bool) -> None:
    from rich.filesize import decimal

    from drafttree.formats.installed import installed_models, shortest_name
    from drafttree.inventory import describe_installed

    installed = installed_models()
    records: list[dict[str, Any]] = [
        dataclasses.asdict(describe_installed(model))
        | {"short_name": shortest_name(model, installed), "source": model.source, "path": str(model.path)}
        for model in installed
    ]
    if as_json:
        return print(json.dumps(records, indent=2))
    if not records:
        return note(f"No model is on this machine yet. Fetch one with `drafttree pull {DEFAULT_MODEL}`.")
    rows = [
        [
            record["short_name"],
            decimal(record["size_bytes"]),
            record["source"],
            "yes" if record["runs_on"] else "no",
            PurePath(record["drafter"] or "-").name,
        ]
        for record in records
    ]
    _print_columns([["NAME", "SIZE", "FROM", "KERNELS", "DRAFTER"], *rows])
    if any(record["problem"] for record in records):
        note("Where our kernels cannot run a model, `drafttree models NAME` says why, or that transformers can.")


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    """No name is cut or folded, so that each can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(shown("  ".join(map(str.ljust, row, widths)).rstrip()))


def _memory(model: "Description") -> list[str]:
    from rich.filesize import decimal

    tokens = min(COUNTED_TOKENS, model.max_context or 0)
    parts = {
        "weights": model.weight_bytes,
        "the drafter's weights": model.drafter_bytes,
        f"KV cache for {tokens:,} tokens": tokens * (model.token_bytes or 0),
    }
    total, free = sum(filter(None, parts.values())), model.free_bytes or 0
    lines = [f"{decimal(total)}, {'of' if total <= free else 'more than the'} {decimal(free)} free"]
    lines += [f"  {decimal(size)} of {part}" for part, size in parts.items() if size]
    return lines


def _print_description(model: "Description") -> None:
    from rich.filesize import decimal

    assert model.size_bytes is not None
    print_fields(
        {
            "Model": model.name,
            "Size": f"{decimal(model.size_bytes)}, {'on this machine' if model.is_downloaded else 'not downloaded'}",
            "Type": model.architecture,
            "Runs on": "drafttree's kernels" if model.runs_on == "kernels" else "transformers, which is slower",
            "Context": f"{model.max_context:,} tokens" if model.max_context else None,
            "Drafter": model.drafter or "none; it guesses from the prompt and its own text",
            "Memory": "\n".join(_memory(model)),
        }
    )


def pull(
    name: Annotated[str, Argument(metavar="NAME", help=MODEL_HELP)],
    draft: Draft = "auto",
    weights: Weights = "auto",
    revision: Revision = None,
) -> None:
    """Download a model with its drafter.

    They go to Hugging Face's cache, and then work offline. A model that cannot run here, or cannot fit in memory, is
    refused before its weights are fetched.
    """
    from drafttree import inventory
    from drafttree.formats.installed import installed_models, shortest_name

    model, drafter = inventory.pull(name, draft_or_none(draft), revision, weights)
    installed = installed_models()
    short_name = next((shortest_name(each, installed) for each in installed if each.name == model), name)
    command = ["drafttree", "chat", name if revision else short_name]
    for flag, value in (("--draft", draft), ("--weights", weights), ("--revision", revision)):
        if value and value != "auto":
            command += [flag, value]
    print_fields({"Model": model, "Drafter": drafter or "none", "Try": shlex.join(command)})
