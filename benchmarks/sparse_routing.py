"""How many experts neighbouring tokens share, and the most that dropping dear nodes in mid-pass could gain.

    python benchmarks/sparse_routing.py MODEL [--counting]

It records the routing of the model's own answers, and times nothing. Each run of tokens stands for a drafted chain.
One controller cuts chains by their average cost, as ours does. The other knows each chain's routing in all layers
before the pass, and for free. None that learns it during the pass can do better.
The model's routers must have no selection bias.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from drafttree import LLM, SamplingParams
from drafttree.llm import runtime_of
from drafttree.models.base import Feed, Model, chain

QUESTIONS = ("Why is the sky blue?", "Write a Python function that merges two sorted lists.", "Tell me a short story.")
TOKENS = 128  # More than a pass that is replayed, whose ops cannot be watched.
ROWS = 9  # The root, and the longest chain.
ACCEPT_PROBS = ((0.5, 0.5), (0.8, 0.8), (0.2, 1.0))  # The range that each node's is drawn from.
ROW_COSTS = (0.0, 0.15)  # A row's arithmetic, in passes of one row.


def routing_of(model: Model, tokens: Sequence[int]) -> NDArray[np.bool_]:
    """Whether a token chooses an expert, as [tokens, experts of all layers]."""
    ops, state = model.ops, model.open()
    with patch.object(ops, "mix_experts", wraps=ops.mix_experts) as mix:
        model.forward([Feed(state, tokens, chain(len(tokens)), len(tokens))])
    model.free(state)
    logits = np.stack([ops.to_numpy(call.args[1]) for call in mix.call_args_list], 1)
    active = round(logits.shape[-1] / model.sparsity.full_spread)
    return (logits >= np.sort(logits)[..., -active, None]).reshape(len(tokens), -1)


def spreads_of(routing: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Of the first 1, 2, 3... rows of each chain, as [chains, ROWS]."""
    chains = np.lib.stride_tricks.sliding_window_view(routing, ROWS, 0)
    experts = np.logical_or.accumulate(chains, -1).sum(1)
    return experts / experts[:, :1]


def speedup(tokens: NDArray[np.float64], believed: NDArray[np.float64], costs: NDArray[np.float64]) -> float:
    """Over plain decoding, if each chain is cut where its `believed` cost says. The price of time is found by turns."""
    rate, chains = 1.0, np.arange(len(tokens))
    for _ in range(20):
        cuts = (tokens - rate * believed).argmax(1)
        rate = tokens[chains, cuts].sum() / costs[chains, cuts].sum()
    return rate


def report(spreads: NDArray[np.float64], share: float) -> None:
    """`share` is the experts' part of the bytes that one row reads."""
    means = spreads.mean(0)
    print(f"Experts are {share:.0%} of a pass, and neighbours share {2 - means[1]:.0%} of them.")
    print(f"Spread of 2, 4 and 8 rows: {means[[1, 3, 7]].round(2)}")
    for (low, high), row_cost in product(ACCEPT_PROBS, ROW_COSTS):
        accept_probs = np.random.default_rng(0).uniform(low, high, spreads.shape)
        accept_probs[:, 0] = 1
        tokens = accept_probs.cumprod(1).cumsum(1)
        costs = 1 + share * (spreads - 1) + row_cost * np.arange(ROWS)
        ours, best = speedup(tokens, costs.mean(0), costs), speedup(tokens, costs, costs)
        print(f"Accepting {low} to {high}, rows at {row_cost}: {ours:.2f}x plain; foresight adds {best / ours - 1:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--counting", action="store_true", help="for a file from sparse_shapes.py")
    given = parser.parse_args()
    with LLM(given.model, draft=None) as llm:
        model, texts = runtime_of(llm).target, []
        for index, question in enumerate(QUESTIONS, 1):
            if given.counting:
                texts.append(range(1000 * index, 1000 * index + TOKENS))
            else:
                params = SamplingParams(temperature=0, max_tokens=TOKENS, min_tokens=TOKENS)
                texts.append(llm.generate([{"role": "user", "content": question}], params).token_ids)
        spreads = np.concatenate([spreads_of(routing_of(model, text)) for text in texts])
        report(spreads, model.sparsity.row_bytes / model.pass_bytes)
