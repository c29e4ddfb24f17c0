"""What quantized weights, or a quantized KV cache, lose against the original on its own answers."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drafttree.backends.native import QUANTIZED
from drafttree.bench import report_header
from drafttree.bench.prompts import encode, generate, token_ids
from drafttree.engine.footprint import PREFILL_ROWS
from drafttree.errors import DrafttreeError
from drafttree.formats.prompts import Entry
from drafttree.llm import LLM, runtime_of
from drafttree.models import open_target
from drafttree.models.base import Feed, Model, chain
from drafttree.params import SamplingParams

# The versions that are the same model, with these arguments of `LLM`.
OWN_VERSIONS = {format: {"weights": format} for format in QUANTIZED} | {"kv-int8": {"kv_cache": "int8"}}


def _logits(model: Model, tokens: Sequence[int], first: int) -> Iterator[NDArray[np.float32]]:
    """Those that predict the tokens from `first` on, a pass at a time."""
    state = model.open((), tokens[:first])
    for start in range(0, len(tokens) - 1, PREFILL_ROWS):
        part = tokens[start : min(start + PREFILL_ROWS, len(tokens) - 1)]
        scored = max(0, min(len(part), start + len(part) - first + 1))
        (rows,) = model.forward([Feed(state, part, chain(len(part)), scored)]).logits
        model.commit(state, range(len(part)))
        if rows:
            yield model.ops.to_numpy(rows[0].logits)
    model.free(state)


def divergence(original: NDArray[np.float32], other: NDArray[np.float32]) -> NDArray[np.float64]:
    """KL(original || other) in nats, for each row of logits."""
    width = min(original.shape[1], other.shape[1])  # Vocabularies may be padded differently.
    shifted = [x[:, :width].astype(np.float64) - x.max(1, keepdims=True) for x in (original, other)]
    p, q = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in shifted)
    return np.asarray((np.exp(p) * (p - q)).sum(1))


def measure(
    load: Callable[..., LLM],
    versions: Sequence[str],
    entries: list[Entry],
    template: dict[str, Any] | None,
    params: SamplingParams,
    advance: Callable[[], None],
) -> dict[str, Any]:
    """A version is a format of ours, or another model. One is in memory at a time, so logits wait on disk."""
    tokenizers = {name: open_target(name)[1] for name in versions if name not in OWN_VERSIONS}
    llm = load()
    for name, tokenizer in tokenizers.items():
        if difference := runtime_of(llm).tokenizer.difference(tokenizer):
            raise DrafttreeError(f"{name} has another tokenizer ({difference}); give a version of the same model.")
    header, texts, rows = report_header(llm, "quality"), [], {}
    with tempfile.TemporaryDirectory() as folder:
        for index, entry in enumerate(encode(llm, entries, template, params)):
            start = runtime_of(llm).intake.with_start(token_ids(llm, entry))
            texts.append(([*start, *generate(llm, entry, params).token_ids], len(start)))
            for part, logits in enumerate(_logits(runtime_of(llm).target, *texts[-1])):
                np.save(Path(folder, f"{index}-{part}.npy"), logits)
            advance()
        for name in versions:
            llm.close()
            llm = load(draft=None, **OWN_VERSIONS.get(name, {"model": name, "revision": None}))
            losses, agreed = [], 0
            for index, text in enumerate(texts):
                for part, logits in enumerate(_logits(runtime_of(llm).target, *text)):
                    original = np.load(Path(folder, f"{index}-{part}.npy"))
                    losses += divergence(original, logits).tolist()
                    agreed += int((original.argmax(1) == logits.argmax(1)).sum())
                advance()
            rows[name] = {
                "weight_bytes": runtime_of(llm).target.pass_bytes,
                "kl_divergence": float(np.mean(losses)),
                "kl_standard_error": float(np.std(losses) / len(losses) ** 0.5),
                "top_1_agreement": agreed / len(losses),
                "positions": len(losses),
            }
    return {**header, "versions": rows}
