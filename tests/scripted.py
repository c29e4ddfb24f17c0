"""Drafters that follow a script, so that a test decides exactly which guesses are right."""

from driving import chunks_of, make_request
from tiny import VOCABULARY

from drafttree.speculation.methods import METHODS
from drafttree.speculation.strategy import Strategy
from drafttree.tree import ROOT

TRAINED = [name for name, recipe in METHODS.items() if recipe.kind]
UNTRAINED = [name for name in METHODS if name not in TRAINED]
SAMPLED = [name for name in UNTRAINED if "rrs" in METHODS[name].verifiers]
COUPLED = [name for name in UNTRAINED if name not in SAMPLED]
KINDS = ("oracle", "wrong at 0", "wrong at 2", "second child")


def scripted(kind, answer, depth=6):
    """`answer` is what plain decoding says, and may run on past any stop."""

    def grow(draft):
        node = ROOT
        for level, token in enumerate(answer[draft.sampler.generated :][: draft.limits.depth]):
            wrong = (token + 1) % VOCABULARY
            if kind == "second child":
                draft.add(draft.add(node, wrong), token)
            node = draft.add(node, wrong if kind == f"wrong at {level}" else token)
        yield from ()

    return Strategy(grow, 3 * depth, depth)


def run_scripted(llm, prompt, params, method):
    """Returns the result and the streamed pieces of text."""
    chunks = chunks_of(llm, make_request(llm, prompt, params, strategy=method))
    return chunks[-1].result, [chunk.text for chunk in chunks]
