"""Compares this Python's drafttree with another's: their tokens, or their speed.

    python benchmarks/compare.py OTHER_PYTHON --tokens
    python benchmarks/compare.py OTHER_PYTHON --speed

Each Python runs this file as a worker, which answers JSON lines. Workers use only the public API.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

TESTS = Path(__file__).resolve().parent.parent / "tests"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "opt", "mamba2", "granitemoehybrid", "t5", "bart")
METHODS = ("plain", "auto", "chain", "tree", "staged", "lookup", "rasd", "sd", "spectr", "rsd-c", "rsd-s", "dyspec")
TRAINED = {"redrafter": "llama", "specdec": "t5"}  # The family that each sample in tests/samples drafts for.
LONGER = {"gpt2": {"n_positions": 512}} | {name: {"max_position_embeddings": 512} for name in ("opt", "bart")}
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.8, "seed": 1}}
SMOLLM = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
QUESTIONS = (
    "Write the opening of a story about a lighthouse keeper.",
    "Explain why bread dough rises.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2 hours. What is its speed? Show each step.",
    "List the planets, with one fact about each.",
    "Write an email that asks to move a meeting.",
)


def work() -> None:
    from drafttree import LLM, SamplingParams, Speculation

    loaded = None
    for job in map(json.loads, sys.stdin):
        if job["models"] != loaded:
            loaded = job["models"]
            llm = LLM(*loaded, backend="native", threads=job["threads"])
        llm.reset()
        params = SamplingParams(ignore_eos=True, **job["params"])
        results = llm.generate_batch(job["prompts"], params, Speculation(job["method"]))
        outputs = [[result.token_ids, result.logprobs, result.top_logprobs] for result in results]
        print(json.dumps({"outputs": outputs, "speed": results[0].stats.tokens_per_second}), flush=True)


def send(worker: subprocess.Popen[str], **job: Any) -> None:
    print(json.dumps(job), file=worker.stdin, flush=True)


def receive(worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout
    return json.loads(worker.stdout.readline() or sys.exit(f"The worker {worker.args!r} failed."))


def make_cases(folder: Path) -> list[tuple[str, list[str], tuple[str, ...]]]:
    """Writes tiny checkpoints. Returns a label, a target and drafter, and the methods, for each pair."""
    sys.path.insert(0, str(TESTS))
    from tiny import fixed_target, make_checkpoint

    def checkpoint(family: str, **options: Any) -> Path:
        return make_checkpoint(Path(tempfile.mkdtemp(dir=folder)), family, **LONGER.get(family, {}), **options)

    cases = [(name, [str(checkpoint(name)), str(checkpoint(name, disturb=0.015))], METHODS) for name in FAMILIES]
    for kind, family in TRAINED.items():
        models = [str(fixed_target(checkpoint, folder / kind, family)), str(TESTS / "samples" / f"{kind}-v1")]
        cases.append((f"{family} with {kind}", models, (kind, "auto", "tree", "sd")))
    return cases


def compare_tokens(workers: list[subprocess.Popen[str]]) -> bool:
    short, long = (random.Random(size).choices(range(2, 258), k=size) for size in (12, 300))
    batches = {"12 tokens": [short], "300 tokens": [long], "batch": [short, long, long[:12]]}
    identical = True
    with tempfile.TemporaryDirectory() as folder:
        for label, models, methods in make_cases(Path(folder)):
            runs = [(method, sampling, batch) for method in methods for sampling in SAMPLING for batch in batches]
            differing = []
            for method, sampling, batch in runs:
                params = {"max_tokens": 16, "logprobs": 2, **SAMPLING[sampling]}
                job = {"models": models, "threads": 1, "method": method, "params": params, "prompts": batches[batch]}
                for worker in workers:
                    send(worker, **job)
                ours, theirs = (receive(worker)["outputs"] for worker in workers)
                if ours != theirs:
                    differing.append(f"  differs: {method}, {sampling}, {batch}")
            print(f"{label}: {len(runs) - len(differing)} of {len(runs)} identical", *differing, sep="\n", flush=True)
            identical = identical and not differing
    return identical


def compare_speed(workers: list[subprocess.Popen[str]], tokens: int) -> None:
    def speed(worker: subprocess.Popen[str], method: str, question: str, count: int) -> float:
        prompts = [[{"role": "user", "content": question}]]
        params = {"temperature": 0, "max_tokens": count}
        send(worker, models=SMOLLM, threads=None, method=method, params=params, prompts=prompts)
        return receive(worker)["speed"]

    for method in ("auto", "plain"):
        for worker in workers:
            speed(worker, method, "Name some kitchen tools.", 8)  # Loads, and warms up.
        speeds: list[list[float]] = [[], []]
        for turn, question in enumerate(QUESTIONS):
            for side in (turn % 2, 1 - turn % 2):
                speeds[side].append(speed(workers[side], method, question, tokens))
        ratios = [ours / theirs for ours, theirs in zip(*speeds, strict=True)]
        print(
            f"{method}: {median(speeds[0]):.1f} against the other's {median(speeds[1]):.1f} tokens/s. "
            f"Median ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare this Python's drafttree with another's.")
    parser.add_argument("other_python")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--tokens", action="store_true", help="compare tokens and logprobs; exit with 1 if any differ")
    mode.add_argument("--speed", action="store_true", help="compare decode speed, taking turns")
    parser.add_argument("--max-tokens", type=int, default=64, help="per answer, with --speed (default: 64)")
    flags = parser.parse_args()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, __file__, "--worker"], **pipes) as ours,
        subprocess.Popen([flags.other_python, __file__, "--worker"], **pipes) as theirs,
    ):
        if flags.speed:
            compare_speed([ours, theirs], flags.max_tokens)
        elif not compare_tokens([ours, theirs]):
            sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        work()
    else:
        main()
