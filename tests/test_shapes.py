"""Whole models of random, odd shapes on every set of kernels. `make check-sanitizers` watches their memory."""

import random

import pytest
from tiny import FUZZ, make_checkpoint, outcome, random_tokens

from drafttree import LLM, SamplingParams, Speculation
from drafttree.backends import _native
from drafttree.backends.native import KERNELS_VARIABLE


def odd_shape(rng, family):
    heads, vocabulary = rng.choice([1, 3, 5]), rng.choice([258, 259, 301])
    width, inner, size = rng.choice([2, 17, 33, 65]), rng.choice([1, 31, 97]), rng.choice([2, 6, 18, 66])
    if family == "t5":
        return {"vocab_size": vocabulary, "d_model": width, "d_ff": inner, "d_kv": size - 1, "num_heads": heads}
    if family == "mamba2":
        shape = {"hidden_size": heads * (size - 1), "num_heads": 2 * heads, "head_dim": size - 1}
        return shape | {"vocab_size": vocabulary, "state_size": inner, "n_groups": rng.choice([1, heads])}
    shape = {"num_attention_heads": heads, "num_key_value_heads": rng.choice([1, heads]), "head_dim": size}
    return shape | {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}


@pytest.mark.parametrize("seed", range(FUZZ))
@pytest.mark.parametrize("family", ["qwen3", "mamba2", "t5"])
def test_odd_shapes_speculate_exactly(tmp_path, monkeypatch, family, seed):
    rng = random.Random(f"{family} {seed}")
    make_checkpoint(tmp_path, family, rng.choice(["float32", "float16", "bfloat16"]), **odd_shape(rng, family))
    for kernels in _native.supported_kernels():
        monkeypatch.setenv(KERNELS_VARIABLE, kernels)
        for weights in ("auto", "int4"):
            llm = LLM(tmp_path, tmp_path, weights=weights, threads=rng.choice([1, 3]), prefix_cache=False)
            prompt = random_tokens(rng.choice([1, 31, 33, 67]), seed)
            params = SamplingParams(seed=seed, top_p=0.9, top_k=rng.choice([0, 7]), max_tokens=9, logprobs=3)
            tree = Speculation("tree", rng.choice([2, 13, 37]), trim=rng.choice([1, 77]))
            plain, drafted = llm.generate_batch([prompt] * 2, params, [Speculation("plain"), tree])
            assert outcome(drafted) == outcome(plain) == outcome(llm.generate(prompt, params, tree))
