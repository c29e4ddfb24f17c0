"""The GPU path in the shapes of Llama-3.1-8B, with a drafter in those of Llama-3.2-1B. It needs no download.

    python benchmarks/gpu.py [--folder KEPT] [--rounds 4]

It takes 19 GB of disk and a GPU with 40 GB. Speeds are medians over rounds, in each of which the contenders take turns.
"""

import argparse
import dataclasses
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import gpu_shapes
import torch
import transformers
from gpu_shapes import SCRIPTED, VOCABULARY
from triton.testing import do_bench

from drafttree import LLM, Result, SamplingParams, Speculation
from drafttree.llm import runtime_of

PROMPT_TOKENS, LONG_PROMPT_TOKENS, TOKENS = 512, 8192, 192
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS + 1)
SAMPLED = dataclasses.replace(GREEDY, temperature=0.6, top_p=0.9, seed=1)  # Llama 3.1's own settings.
PLAIN, AUTO, TREE = Speculation("plain"), Speculation(), Speculation("tree", 63)


def prompt(first: int, length: int = PROMPT_TOKENS) -> list[int]:
    """Noise, which retrieval finds nothing in, and then the token that the answer counts up from."""
    return [*random.sample(range(SCRIPTED, VOCABULARY - 1), length - 1), first]


def read_bandwidth() -> float:
    """In bytes per second: the better of a copy, which reads and writes, and a sum."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    copying, summing = (
        do_bench(work, return_mode="median") / 1000 for work in (lambda: target.copy_(source), source.sum)
    )
    return source.nbytes * max(2 / copying, 1 / summing)


def check_same_tokens(llm: LLM) -> None:
    def outcome(result: Result) -> Any:
        return result.token_ids, result.logprobs, result.top_logprobs

    # At this temperature the script no longer decides, so that the smallest change in a logit can change a token.
    hot = SamplingParams(temperature=2.3, top_p=0.95, seed=7, max_tokens=48, logprobs=5)
    prompts = [prompt(100 * index, length) for index, length in enumerate((1, 40, 300, 1500, 63, 700))]
    params = [hot, dataclasses.replace(hot, temperature=0)] * 3
    alone = [outcome(llm.generate(*own, PLAIN)) for own in zip(prompts, params, strict=True)]
    for name, speculation in (("plain", PLAIN), ("auto", AUTO), ("tree", TREE)):
        llm.reset()
        assert list(map(outcome, llm.generate_batch(prompts, params, speculation))) == alone, f"{name} in a batch"
        for *own, expected in zip(prompts, params, alone, strict=True):
            assert outcome(llm.generate(*own, speculation)) == expected, f"{name} alone"
    print("Tokens and logprobs are identical with speculation on and off, alone and in a batch.")


def transformers_seconds(model: Any, tokens: list[int]) -> float:
    """For one token after the first, with its default attention and cache."""

    def generate(count: int) -> float:
        start = time.perf_counter()
        answer = model.generate(torch.tensor([tokens], device="cuda"), max_new_tokens=count, do_sample=False)
        assert answer[0, -1].item() == tokens[-1] + count
        return time.perf_counter() - start

    generate(2)
    return (generate(33) - generate(1)) / 32


def measure(llm: LLM, reference: Any, rounds: int) -> dict[str, float]:
    samples = defaultdict(list)

    def run(name: str, tokens: list[int], params: SamplingParams, speculation: Speculation) -> None:
        llm.reset()
        result = llm.generate(tokens, params, speculation)
        stats = result.stats
        assert params.temperature or result.token_ids == list(range(tokens[-1] + 1, tokens[-1] + TOKENS + 2))
        samples[name].append(stats.decode_seconds / stats.decode_tokens)
        samples[f"{name}: step less drafting"].append(
            (stats.decode_seconds - stats.draft_seconds) / stats.decode_passes
        )
        samples[f"{name}: drafting"].append(stats.draft_seconds / stats.decode_passes)
        samples[f"{name}: tokens"].append(stats.tokens_per_pass)
        samples[f"{name}: nodes"].append(stats.drafted_tokens / stats.decode_passes)
        samples[f"{name}: passes"].append(stats.draft_passes / stats.decode_passes)
        samples[f"{name}: prefill"].append(len(tokens) / stats.prefill_seconds)

    # `auto` learns each script apart, since what it has learned outlives a request. The first round of each warms up.
    for script, start in (("runners-up", 0), ("first only", SCRIPTED // 2)):
        for turn in range(-1, rounds):
            first = start + turn % 4 * 200
            short, long = prompt(first), prompt(first, LONG_PROMPT_TOKENS)
            runs = {f"plain, {script}": (short, GREEDY, PLAIN), f"auto, {script}": (short, GREEDY, AUTO)}
            if not start:
                runs |= {"plain, sampled": (short, SAMPLED, PLAIN), "auto, sampled": (short, SAMPLED, AUTO)}
                runs |= {"plain, long": (long, GREEDY, PLAIN), "auto, long": (long, GREEDY, AUTO)}
                runs["tree"] = (short, GREEDY, TREE)
                samples["transformers"].append(transformers_seconds(reference, short))
            for name in random.sample(list(runs), len(runs)):
                run(name, *runs[name])
    return {name: statistics.median(own[1:]) for name, own in samples.items()}


def report(found: dict[str, float], pass_bytes: int, bandwidth: float) -> None:
    plain = found["plain, runners-up"]
    print(
        f"plain: {1000 * plain:.2f} ms a token, {pass_bytes / plain / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s, "
        f"{found['transformers'] / plain:.2f}x transformers {transformers.__version__}"
    )
    print(
        f"A tree of {1 + found['tree: nodes']:.0f} nodes: {found['tree: step less drafting'] / plain:.2f} plain steps, "
        "without its drafting"
    )
    for case in ("runners-up", "first only", "sampled", "long"):
        auto, base = f"auto, {case}", found[f"plain, {case}"]
        tokens, nodes, passes, drafting, rest = (
            found[f"{auto}: {part}"] for part in ("tokens", "nodes", "passes", "drafting", "step less drafting")
        )
        print(
            f"{auto}: {base / found[auto]:.2f}x plain's {1000 * base:.2f} ms. A step has {tokens:.2f} tokens and "
            f"{nodes:.0f} guesses. Its {passes:.1f} draft passes take {1000 * drafting:.2f} ms, "
            f"and the rest {1000 * rest:.2f} ms"
        )
    print(f"Prefill of {LONG_PROMPT_TOKENS} tokens: {found['plain, long: prefill']:.0f} tokens a second")


def main(folder: Path, rounds: int) -> None:
    random.seed(0)
    target = gpu_shapes.write(folder / "target", gpu_shapes.TARGET)
    drafter = gpu_shapes.write(folder / "drafter", gpu_shapes.DRAFTER)
    bandwidth = read_bandwidth()
    reference = transformers.AutoModelForCausalLM.from_pretrained(target).cuda()
    with LLM(target, drafter, backend="triton", cache_bytes=3 * 10**9) as llm:
        print(runtime_of(llm).ops.name, flush=True)
        report(measure(llm, reference, rounds), runtime_of(llm).target.pass_bytes, bandwidth)
        check_same_tokens(llm)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="Keeps the weights here, for the next run.")
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.folder or Path(scratch), given.rounds)
