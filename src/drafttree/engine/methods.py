"""Each method names a way to grow a tree and a way to check it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from drafttree.backends.ops import Row
from drafttree.drafters.coupled import grow_best_first, grow_chain
from drafttree.drafters.draft import Policy
from drafttree.drafters.odds import Odds
from drafttree.errors import DrafttreeError
from drafttree.params import Speculation, check_choice
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.verify import match
from drafttree.tree import Tree

Verifier = Callable[[Tree, Mapping[int, Row], Sampler], list[int]]

METHODS = ("auto", "plain", "chain", "tree")


@dataclass(frozen=True)
class Method:
    policy: Policy | None = None
    budget: int = 0
    depth: int = 0
    odds: Odds | None = None  # If set, the controller sizes each tree, within the budget and the depth.
    verifier: Verifier = match


def build_method(speculation: Speculation, has_draft_model: bool, odds: Odds) -> Method:
    name, budget, depth = speculation.method, speculation.budget, speculation.depth
    check_choice("method", name, METHODS)
    if name == "plain" or budget == 0 or depth == 0 or (name == "auto" and not has_draft_model):
        return Method()
    if not has_draft_model:
        raise DrafttreeError(f"The method {name!r} needs a draft model; give one with `draft`, or use 'auto'.")
    if name == "chain":
        return Method(grow_chain, budget or depth or 4, depth or budget or 4)
    if name == "tree":
        return Method(grow_best_first, budget or 15, depth or 8)
    return Method(partial(grow_best_first, odds=odds), budget or 63, depth or 16, odds)
