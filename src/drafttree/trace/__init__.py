"""One self-contained page that shows where each token came from, and each step's tree."""

import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.writing import write_output
from drafttree.params import Result
from drafttree.speculation.steps import TARGET, Step
from drafttree.text.stream import TextStream
from drafttree.text.tokenizer import Tokenizer


def _page_data(title: str, steps: Sequence[Step], result: Result, tokenizer: Tokenizer) -> dict[str, Any]:
    def label(token: int) -> str:
        return tokenizer.decode([token], skip_special_tokens=False)

    stream, shown = TextStream(tokenizer), []
    for step in steps:
        pieces = []
        for token, origin in zip(step.tokens, step.origins, strict=True):
            stream.add(token)
            pieces.append({"text": stream.release(final=False), "origin": origin})
        nodes = [{**node._asdict(), "text": label(node.token)} for node in step.nodes]
        nodes.append({"text": label(step.tokens[-1]), "parent": step.path[-1], "origin": TARGET, "path_prob": None})
        shown.append(
            {"pieces": pieces, "nodes": nodes, "path": [*step.path, len(step.nodes)], "passes": step.draft_passes}
        )
    pieces[-1]["text"] += stream.release(final=True)
    per_pass, per_second = result.stats.tokens_per_pass, result.stats.tokens_per_second
    summary = f"{len(result.token_ids)} tokens, {per_pass:.2f} per pass, {per_second:.1f} per second"
    return {"title": title, "summary": summary, "steps": shown}


def write_trace(path: Path, title: str, steps: Sequence[Step], result: Result, tokenizer: Tokenizer) -> None:
    # Without "<", no text can end the script element. The page itself only ever sets text, never markup.
    data = json.dumps(_page_data(title, steps, result, tokenizer)).replace("<", "\\u003c")
    page = resources.files(__name__).joinpath("page.html").read_text("utf-8")
    try:
        write_output(path, page.replace("TRACE_DATA", data).encode())
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise DrafttreeError(
            f"Cannot write the trace to {path} ({cause}); free some space, or name another file."
        ) from error
