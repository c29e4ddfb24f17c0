"""How time and memory grow at ten times the size: of the output, of a batch, and of a corpus.

    python benchmarks/growth.py [--tokens 400] [--prompts 2000] [--megabytes 2]

The model is tiny and random, so that the engine's own work shows. Nothing is downloaded.
Only the public API is used, so any release's Python can run this file.
"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import tokenizers

from drafttree import LLM, SamplingParams, Speculation

FACTOR = 10
SHORT_RUNS = 5  # The shorter output is too quick to be timed once.
VOCABULARY = 16384  # Enough that a long output keeps meeting new tokens.
HIDDEN = 16
END = "</s>"
LONE_BYTE = "\u00a1"  # The byte-level token for 0xA1, which cannot start a character of UTF-8.
MEGABYTE = 10**6

SPECULATIONS = {"plain": Speculation("plain"), "tree": Speculation("tree", 8)}
PENALTIES: dict[str, dict[str, Any]] = {
    "No penalties": {},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "presence_penalty": {"presence_penalty": 0.5},
    "frequency_penalty": {"frequency_penalty": 0.5},
}
CORPUS_FORMS: dict[str, Callable[[str], str]] = {
    "corpus.txt": lambda line: line,
    "corpus.jsonl": lambda line: json.dumps({"text": line}),
}

T = TypeVar("T")


def made_up_lines() -> Iterator[str]:
    """Endless lines of twelve words, whose frequencies follow Zipf's law. They are the same on every run."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    while True:
        yield " ".join(rng.choices(words, cum_weights=weights, k=12))


def write_tokenizer(folder: Path) -> int:
    """Trains a byte-level BPE. Returns the id of LONE_BYTE."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(islice(made_up_lines(), 20_000), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.get_vocab()[LONE_BYTE]


def write_model(folder: Path, context: int) -> None:
    """Writes a Llama of one layer. Its logits are almost flat, so few tokens come twice: the worst for penalties."""
    rng = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"layers.0.{name}"] = (HIDDEN,)
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
        shapes[f"layers.0.{name}_proj"] = (HIDDEN, HIDDEN)
    weights = {f"model.{name}.weight": rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": context,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_corpus(path: Path, size_bytes: int) -> None:
    lines = map(CORPUS_FORMS[path.name], made_up_lines())
    with path.open("wb") as file:
        while file.tell() < size_bytes:
            file.write(f"{next(lines)}\n".encode())


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """A child's peak memory starts at its parent's, so everything large runs in a child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def generation_seconds(llm: LLM, options: dict[str, Any], speculation: Speculation, tokens: int) -> float:
    params = SamplingParams(temperature=1.0, seed=0, max_tokens=tokens, ignore_eos=True, **options)
    llm.reset()
    start = time.process_time()
    result = llm.generate([1], params, speculation)
    seconds = time.process_time() - start
    assert len(result.token_ids) == tokens
    return seconds


def measure_load(model: Path, corpus: list[Path]) -> tuple[float, int]:
    """The seconds that loading takes, and the peak resident bytes of the whole process."""
    start = time.process_time()
    LLM(model, None, threads=1, corpus=corpus)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak if sys.platform == "darwin" else peak * 1024


def print_row(label: str, *cells: str) -> None:
    print(f"{label:32}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def print_times(label: str, small: float, large: float) -> None:
    print_row(label, f"{small:.3f} s", f"{large:.3f} s", f"{large / small:.1f}x")


def report_output(model: Path, lone_byte: int, tokens: int) -> None:
    llm = LLM(model, model, threads=1)
    sizes = (tokens, FACTOR * tokens)
    cases = PENALTIES | {"Invalid bytes": {"logit_bias": {lone_byte: 100.0}}}
    print_row("Output", *(f"{size:,} tokens" for size in sizes), "Growth")
    for method, speculation in SPECULATIONS.items():
        generation_seconds(llm, {}, speculation, tokens)  # Warms up.
        for label, options in cases.items():
            short = fmean(generation_seconds(llm, options, speculation, tokens) for _ in range(SHORT_RUNS))
            long = generation_seconds(llm, options, speculation, FACTOR * tokens)
            print_times(f"{label}, {method}", short, long)


def batch_seconds(llm: LLM, count: int) -> float:
    rng = random.Random(0)
    prompts = [rng.choices(range(1, VOCABULARY), k=4) for _ in range(count)]
    llm.reset()
    start = time.process_time()
    llm.generate_batch(prompts, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
    return time.process_time() - start


def report_batch(model: Path, prompts: int) -> None:
    llm = LLM(model, None, threads=1)
    sizes = (prompts, FACTOR * prompts)
    print_row("Batch", *(f"{size:,} prompts" for size in sizes), "Growth")
    batch_seconds(llm, 32)  # Warms up.
    print_times("generate_batch", *(batch_seconds(llm, size) for size in sizes))


def report_corpus(model: Path, size_bytes: int) -> None:
    sizes = (size_bytes, FACTOR * size_bytes)
    print_row("Corpus", *(f"{size / MEGABYTE:g} MB" for size in sizes), "Growth", "Peak / file")
    for name in CORPUS_FORMS:
        path = model / name
        loads = []
        for size in sizes:
            write_corpus(path, size)
            loads.append(in_new_process(measure_load, model, [path]))
        seconds, peaks = zip(*loads, strict=True)
        print_times(f"{name}, time", *seconds)
        cells = [f"{peak / MEGABYTE:.0f} MB" for peak in peaks]
        print_row(f"{name}, peak memory", *cells, f"{peaks[1] / peaks[0]:.1f}x", f"{peaks[1] / sizes[1]:.1f}x")
    base_seconds, base_peak = in_new_process(measure_load, model, [])
    print(f"These include loading without a corpus: {base_seconds:.3f} s and {base_peak / MEGABYTE:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print how time and memory grow at ten times the size.")
    parser.add_argument("--tokens", type=int, default=400, help="the shorter output (default: 400)")
    parser.add_argument("--prompts", type=int, default=2000, help="the smaller batch (default: 2000)")
    parser.add_argument("--megabytes", type=float, default=2, help="the smaller corpus (default: 2)")
    flags = parser.parse_args()
    for name, value in vars(flags).items():
        if not value > 0:
            parser.error(f"--{name} is {value}; give a number above 0.")

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        lone_byte = in_new_process(write_tokenizer, model)
        write_model(model, context=FACTOR * flags.tokens + 64)
        print("Times are CPU seconds. The model runs on one thread.\n", flush=True)
        in_new_process(report_output, model, lone_byte, flags.tokens)
        print()
        in_new_process(report_batch, model, flags.prompts)
        print()
        report_corpus(model, round(flags.megabytes * MEGABYTE))


if __name__ == "__main__":
    main()
