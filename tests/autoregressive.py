"""Compares an autoregressive head's logits with a reference's, at every node that real requests have it score."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from driving import preemptions, with_costs
from test_faults import PLAIN, check_each_method_once
from tiny import as_array, outcome, pages_in_use, random_tokens

from drafttree import LLM, SamplingParams, Speculation

# With so few tokens to choose from, a random head is right now and then.
FEW = dict.fromkeys((10, 40, 70), 100.0)
PARAMS = SamplingParams(temperature=3.0, seed=1, max_tokens=14, logit_bias=FEW)
TREE = Speculation("tree", 6, 3, width=2)


class Scored(NamedTuple):
    text: tuple
    path: tuple
    logits: np.ndarray


def load_exact(target, draft, **options):
    """The head keeps its weights in fp32."""
    with mock.patch("drafttree.drafters.published.autoregressive.WEIGHT_FORMAT", None):
        return with_costs(LLM(target, draft, **options), 12, draft_seconds=0.01)


def head_of(llm):
    return llm._runtime.engine.speculator.drafter


@contextlib.contextmanager
def watching(llm):
    head, seen = head_of(llm), []
    score = head.score

    def watched(jobs):
        result = score(jobs)
        for job, rows in zip(jobs, result.logits, strict=True):
            for node, logits in zip(job.nodes, as_array(head, rows), strict=True):
                seen.append(Scored(tuple(job.state.context.text), job.tree.paths[node], logits))
        return result

    with mock.patch.object(head, "score", watched):
        yield seen


@torch.no_grad()
def largest_error(reference, seen):
    """`reference` has features(tokens), layer(features, next tokens) for a whole text, and logits(one output)."""
    texts = sorted({scored.text for scored in seen}, key=len, reverse=True)
    features, largest = {}, 0.0
    for text in texts:
        longer = next((known for known in features if known[: len(text)] == text), None)
        features[text] = features[longer][: len(text)] if longer else reference.features(text)
    for text, path, logits in seen:
        previous, tokens = features[text][:-1], list(text[1:])
        output = reference.layer(previous, tokens)[-1:]
        for token in path:
            previous, tokens = torch.cat([previous, output]), [*tokens, token]
            output = reference.layer(previous, tokens)[-1:]
        expected = reference.logits(output)[0].numpy()
        assert np.array_equal(np.isinf(expected), np.isinf(logits))
        known = np.isfinite(expected)
        largest = max(largest, np.abs(expected[known] - logits[known]).max())
    return largest


def error_in_trees(llm, reference, params=PARAMS):
    """Over several steps, in which some guesses are accepted and some are not."""
    with watching(llm) as seen:
        stats = llm.generate(random_tokens(30), params, TREE).stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.decode_passes > 2
    assert max(len(scored.path) for scored in seen) == 2
    return largest_error(reference, seen)


def check_every_method(llm):
    coupled = [Speculation(name) for name in ("auto", "chain", "tree", "staged", "rasd")]
    coupled += [Speculation("tree", trim=100), Speculation("tree", trim=False), Speculation("sd", verifier="match")]
    rejecting = [Speculation(name) for name in ("sd", "spectr", "rsd-c", "rsd-s", "dyspec")]
    with mock.patch("test_faults.speculations_for", lambda _: (coupled, rejecting)):
        check_each_method_once(llm, SamplingParams(temperature=3.0, seed=2, max_tokens=25, logprobs=2, logit_bias=FEW))


def check_crowded_batch(llm, reference):
    """`llm` has too small a cache for all of the requests at once."""
    prompts = [random_tokens(length, length) for length in (1, 50, 7, 31)]
    params = [SamplingParams(temperature=3.0, seed=seed, max_tokens=70, logit_bias=FEW) for seed in range(4)]
    speculations = [TREE, Speculation("staged", 6), Speculation(budget=8), Speculation("chain", 2)]
    with watching(llm) as seen:
        batch = llm.generate_batch(prompts, params, speculations)
    assert preemptions(llm) > 0
    assert pages_in_use(llm) == 0
    assert largest_error(reference, seen[::23]) < 1e-3
    alone = [llm.generate(prompt, own, PLAIN) for prompt, own in zip(prompts, params, strict=True)]
    assert list(map(outcome, batch)) == list(map(outcome, alone))


def check_later_turns(llm, plain_llm, reference):
    """The target takes as much from its cache as it does without a head, wherever a text leaves the cached one."""
    prompt = random_tokens(40, seed=3)
    answer = plain_llm.generate(prompt, PARAMS, PLAIN).token_ids
    llm.generate(prompt, PARAMS, TREE)
    later = [
        ([*prompt, *answer, 5, 6], len(prompt) + len(answer) - 1),
        ([*prompt, *answer[:-1], 7, 8], len(prompt) + len(answer) - 1),
        (prompt, len(prompt) - 1),
        ([*prompt[:-1], 9, 9], len(prompt) - 1),
        ([prompt[0] + 1, *prompt[1:]], 0),
    ]
    for text, cached in later:
        with watching(llm) as seen:
            stats = llm.generate(text, PARAMS, TREE).stats
        assert stats.cached_tokens == plain_llm.generate(text, PARAMS, PLAIN).stats.cached_tokens == cached
        assert largest_error(reference, seen[:4]) < 1e-3
    assert pages_in_use(llm) == 0
