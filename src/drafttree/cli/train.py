"""`drafttree train`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from drafttree.cli.flags import parse_size, warn_of_ignored
from drafttree.cli.options import Load, model_flags, template_flags, with_groups
from drafttree.cli.output import note
from drafttree.cli.stdin import prompt_file
from drafttree.errors import require_extra
from drafttree.formats.terminal import shown


@with_groups(load=model_flags, template=template_flags)
def train(
    context: Context,
    load: Load,
    template: dict[str, Any] | None,
    output: Annotated[
        Path, Option(metavar="PATH", help="A new folder for the drafter, or that of an unfinished run to resume.")
    ],
    kind: Annotated[str, Option(metavar="NAME", help="redrafter or specdec.")] = "redrafter",
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Prompts, chats or plain text. By default, the model writes its own prompts."),
    ] = None,
    minutes: Annotated[float, Option(metavar="X", help="The limit for the whole job.")] = 30.0,
    disk_bytes: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="The limit for the stored features, such as 8G.")
    ] = 8 * 10**9,
    depth: Annotated[
        int | None, Option(metavar="N", help="How far ahead to learn to guess: for specdec, the block.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Decides the prompts, the answers and the first weights.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Train a drafter for a model, to use with --draft."""
    started, flags = time.monotonic(), load.flags
    require_extra("Training", "torch")
    from drafttree.backends import choose_backend
    from drafttree.backends.torch.ops import TorchOps
    from drafttree.train.job import Settings, TrainingJob, as_percentages

    warn_of_ignored(context, ["draft"], "on training, which makes a new drafter")
    data = prompt_file(data, "--data")
    settings = Settings(kind, output.expanduser(), data, minutes, disk_bytes, depth, seed, template)
    # On the CPU, int8 generates about twice as fast, and its hidden states are nearly the same.
    quantize = flags["weights"] == "auto" and choose_backend(flags["backend"], flags["device"]) == "native"
    ops = TorchOps(flags["device"], flags["threads"])
    report = TrainingJob(settings, load, note, started).run(ops, "int8" if quantize else flags["weights"])
    if as_json:
        return print(json.dumps(report))
    trained = f"Trained on {report['tokens']:,} tokens in {report['minutes']:.1f} minutes."
    print(shown(f"{trained} Use it with --draft {output}"))
    print(f"Held-out acceptance by depth: {as_percentages(report['acceptance'])}")
    print(f"Greedy decoding of {report['methods']['plain']['prompts']} held-out prompts:")
    for label, row in report["methods"].items():
        print(
            f"  {label:16}{row['tokens_per_second']:8.1f} tokens/s {row['decode_speedup']:6.2f}x "
            f"{row['tokens_per_pass']:6.2f} tokens per pass"
        )
