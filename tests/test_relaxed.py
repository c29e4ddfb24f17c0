"""Relaxed verification, which is lossy."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from test_structure import CHAT, SCHEMA
from tiny import outcome, pages_in_use, random_tokens

from drafttree import DrafttreeError, SamplingParams, Speculation
from drafttree.backends.native import NativeOps
from drafttree.backends.ops import Row
from drafttree.sampling.relaxed import relaxed
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.verify import ScoredTree
from drafttree.tree import Tree

GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=60, ignore_eos=True, logprobs=3)
FILLED = SamplingParams(temperature=0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0)


def scored(logits, guesses, end_tokens=()):
    """`guesses` are (parent, token)."""
    ops, tree = NativeOps(1), Tree(0)
    for guess in guesses:
        tree.add(*guess)
    matrix = ops.from_numpy(np.broadcast_to(np.float32(logits), (len(tree), np.shape(logits)[-1])).copy())
    sampler = Sampler(ops, FILLED, [0], np.shape(logits)[-1], frozenset(end_tokens))
    return ScoredTree(tree, {node: Row(matrix, node) for node in range(len(tree))}, sampler)


@pytest.mark.parametrize(
    ("guess", "beta", "tau", "kept"),
    [
        (1, 2, 1.0, True),
        (1, 1, 9.0, False),
        (1, 2, 0.999, False),
        (2, 2, 9.0, False),
        (2, 3, 1.0, True),
        (3, 4, 1.5, False),
    ],
)
def test_each_boundary(guess, beta, tau, kept):
    assert relaxed(scored([3, 2, 2, 1], [(0, guess)]), beta, tau) == [guess] * kept + [0]


def test_the_longest_path_wins_but_never_past_an_end_that_ranks_first():
    guesses = [(0, 0), (0, 1), (2, 1)]
    assert relaxed(scored([3, 2, 1], guesses), 2, 1.0) == [1, 1, 0]
    assert relaxed(scored([3, 2, 1], guesses[:2]), 2, 1.0) == [0, 0]
    assert relaxed(scored([3, 2, 1], guesses, end_tokens=[0]), 2, 1.0) == [0]


def test_a_looser_rule_never_accepts_less():
    random = np.random.default_rng(0)
    for _ in range(20):
        tree = Tree(0)
        while len(tree) < 12:
            tree.add(random.integers(len(tree)), random.integers(5))
        own = scored(random.standard_normal((12, 5)), list(zip(tree.parents, tree.tokens, strict=True))[1:])
        lengths = np.array([[len(relaxed(own, beta, tau)) for tau in (0, 0.5, 1, 9)] for beta in (1, 2, 3, 5)])
        assert min(np.diff(lengths, axis=0).min(), np.diff(lengths, axis=1).min()) >= 0
        assert lengths[-1, -1] == 1 + max(map(len, tree.paths))


@pytest.mark.parametrize("method", ["auto", "tree", "rsd-s", "lookup"])
def test_a_beta_of_one_is_greedy_decoding(llm, method):
    plain = llm.generate(random_tokens(9), GREEDY, Speculation("plain"))
    result = llm.generate(random_tokens(9), GREEDY, Speculation(method, verifier="relaxed", beta=1))
    assert (outcome(result), result.relaxed, plain.relaxed) == (outcome(plain), True, False)


def test_it_accepts_more_and_each_token_keeps_to_the_rule(llm):
    exact, loose = (llm.generate(random_tokens(9), GREEDY, Speculation("chain", verifier=v)) for v in (None, "relaxed"))
    assert loose.stats.tokens_per_pass > 1.2 * exact.stats.tokens_per_pass
    assert all(
        max(top.values()) - top[token] <= 1.0001 for token, top in zip(loose.token_ids, loose.top_logprobs, strict=True)
    )
    reread = llm.generate(random_tokens(9) + loose.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert (reread.prompt_logprobs[8:], pages_in_use(llm)) == (loose.logprobs, 0)
    params = SamplingParams(temperature=0, response_format=SCHEMA)
    assert set(json.loads(llm.generate(CHAT, params, Speculation("tree", verifier="relaxed")).text)) == set(
        SCHEMA["required"]
    )


def test_it_is_only_ever_asked_for_by_name(llm):
    with pytest.raises(DrafttreeError, match="verifier='relaxed'"):
        llm.generate("Hi", GREEDY, Speculation("tree", beta=3))
    with pytest.raises(DrafttreeError, match="temperature=0"):
        llm.generate("Hi", SamplingParams(temperature=0.5), Speculation("tree", verifier="relaxed"))


@pytest.mark.slow
def test_bench_scores_against_references_or_exact_output(run, llm, tmp_path):
    letters = dict.fromkeys(llm.encode("ab"), 30) | {llm.encode(" ")[0]: 30}
    flags = "--methods", "tree,tree:verifier=relaxed:beta=3:tau=9", "--logit-bias", json.dumps(letters), "--json"
    rows = json.loads(run("bench", *flags)[0])["methods"]
    exact, loose = (SimpleNamespace(**row) for row in list(rows.values())[1:])
    assert (exact.rouge_l, exact.bleu) == (pytest.approx(100), pytest.approx(100))
    assert (loose.rouge_l < 100, loose.bleu < 100, loose.tokens_per_pass > exact.tokens_per_pass) == (True,) * 3
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi", "reference": ["nothing like it"]}))
    text, _ = run("bench", *flags[:-1], "--input", tmp_path / "in.jsonl")
    assert "against the references" in text
