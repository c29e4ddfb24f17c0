"""Each method names a combination: where guesses come from, how the tree grows, and how it is checked."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from drafttree.drafters.foreign import ForeignDrafter
from drafttree.errors import DrafttreeError
from drafttree.formats.drafter import MOST_DEPTH
from drafttree.params import Speculation, check_choice, check_integer
from drafttree.sampling import relaxed, verify
from drafttree.speculation import shapes
from drafttree.speculation.control.acceptance import RequestAcceptance
from drafttree.speculation.draft import Growth, Proposer
from drafttree.speculation.policies import best_first, sampled
from drafttree.speculation.policies.auto import grow_auto
from drafttree.speculation.policies.shaped import ShapedTrees
from drafttree.speculation.proposers.external import ExternalDrafter, names_a_class
from drafttree.speculation.resources import Resources
from drafttree.speculation.strategy import Strategy

VERIFIERS = {"match": None, "rrs": verify.rrs, "traversal": verify.traversal, "kseq": verify.kseq}
WIDTH = 6  # For best-first trees: the nodes scored per draft pass, and the children that each gets.
WINDOW = 1024  # The tokens of a long text that auto's draft model reads. Retrieval still sees all of it.


def _upper_limits(settings: Speculation, resources: Resources) -> tuple[int, int]:
    """The budget and the depth, where the controller sizes the trees."""
    return settings.budget or resources.limits.tree_nodes, settings.depth or resources.limits.tree_depth


def _auto(settings: Speculation, resources: Resources) -> Strategy:
    share = bool(settings.share)
    retrieval = resources.retrieval(settings.min_match or 1, share)
    proposers = [*retrieval, resources.ngrams(with_request_text=False)]
    if resources.external_drafter and settings.draft_model is not False:
        proposers.append(resources.external_drafter.proposer())
    if not resources.drafter or settings.draft_model is False:
        return _without_drafter(settings, [*proposers, resources.recycling(share)], resources)

    # A head, or a model of another family, misses much that the target's own runners-up know.
    if resources.drafter.needs_hidden or isinstance(resources.drafter, ForeignDrafter):
        proposers.append(resources.recycling(share))
    acceptance = RequestAcceptance(resources.acceptance)
    on_host = partial(grow_auto, width=WIDTH, proposers=proposers, acceptance=acceptance)
    # On a GPU a whole head costs little. One that was trained with fewer tokens keeps to those.
    trims = not resources.limits.buckets or resources.drafter.trained_vocabulary is not None
    return Strategy(
        ShapedTrees(retrieval, acceptance, on_host),
        *_upper_limits(settings, resources),
        proposers=proposers,
        acceptance=acceptance,
        uses_drafter=True,
        shortlist=resources.heads.shortlist(trims if settings.trim is None else settings.trim),
        window=WINDOW,
    )


def _without_drafter(settings: Speculation, proposers: Sequence[Proposer], resources: Resources) -> Strategy:
    acceptance = RequestAcceptance(resources.acceptance_without_drafter)
    policy = partial(best_first.grow_lookup, proposers=proposers, acceptance=acceptance)
    return Strategy(policy, *_upper_limits(settings, resources), proposers, acceptance)


def _external(settings: Speculation, resources: Resources) -> Strategy:
    """A user's class alone. With a budget its trees have a fixed size; without one the controller sizes them."""
    proposers = [ExternalDrafter(settings.method, resources.tokenizer, resources.vocab_size).proposer()]
    if not settings.budget:
        return _without_drafter(settings, proposers, resources)
    policy = partial(best_first.grow_lookup, proposers=proposers)
    return Strategy(policy, settings.budget, settings.depth or settings.budget, proposers)


def _tree_shape(settings: Speculation) -> tuple[int, int, int]:
    """The budget, the depth and the width."""
    if settings.width == 1:
        return shapes.chain_length(settings), shapes.chain_length(settings), 1
    budget = settings.budget or 15
    return budget, min(budget, settings.depth or 8), settings.width or max(WIDTH, budget // 4)


def _tree(settings: Speculation, resources: Resources) -> Strategy:
    budget, depth, width = _tree_shape(settings)
    return Strategy(partial(best_first.grow_tree, width=width), budget, depth)


def _chain(settings: Speculation, resources: Resources) -> Strategy:
    return _tree(dataclasses.replace(settings, width=1), resources)


def _staged(settings: Speculation, resources: Resources) -> Strategy:
    budget, depth, width = _tree_shape(settings)
    ngrams = resources.ngrams(with_request_text=True)
    return Strategy(partial(best_first.grow_tree, width=width, second_stage=ngrams), budget, depth, [ngrams])


def _lookup(settings: Speculation, resources: Resources) -> Strategy:
    proposers = resources.retrieval(settings.min_match or 2, bool(settings.share))
    budget = settings.budget or settings.depth or 5
    return Strategy(partial(best_first.grow_lookup, proposers=proposers), budget, settings.depth or budget, proposers)


def _rasd(settings: Speculation, resources: Resources) -> Strategy:
    """Without a budget, it is the tree that `tree` would grow, with retrieved nodes on top."""
    budget, depth, width = _tree_shape(settings)
    if settings.budget:
        retrieved = check_integer("retrieved", settings.retrieved or 0, 0, budget - 1)
    else:
        retrieved = 8 if settings.retrieved is None else settings.retrieved
        budget += retrieved
    proposers = resources.retrieval(settings.min_match or 2, bool(settings.share))
    prune = settings.prune or 8
    policy = partial(
        best_first.grow_rasd, width=width, depth=depth, proposers=proposers, prune=prune, retrieved=retrieved
    )
    return Strategy(policy, budget, settings.depth or budget, proposers)


def _redrafter(settings: Speculation, resources: Resources) -> Strategy:
    width, depth = shapes.beam(settings)
    return Strategy(partial(best_first.grow_beam, width=width), settings.budget or width * depth, depth)


def _specdec(settings: Speculation, resources: Resources) -> Strategy:
    """Its block is a chain. A budget or a width lets runners-up widen that into a tree."""
    if settings.budget or (settings.width or 1) > 1:
        return _tree(settings, resources)
    return _chain(dataclasses.replace(settings, depth=settings.depth or MOST_DEPTH), resources)


def _drawn(
    settings: Speculation, grow: Callable[[sampled.Drawing], Growth], budget: int, depth: int, replacement: bool = False
) -> Strategy:
    return Strategy(sampled.sampled(grow, replacement, settings.draft_temperature), budget, depth)


def _sd(settings: Speculation, resources: Resources) -> Strategy:
    length = shapes.chain_length(settings)
    return _drawn(settings, partial(sampled.grow_chains, width=1), length, length, replacement=True)


def _spectr(settings: Speculation, resources: Resources) -> Strategy:
    width, depth = shapes.rectangle(settings)
    return _drawn(settings, partial(sampled.grow_chains, width=width), width * depth, depth, replacement=True)


def _rsd_c(settings: Speculation, resources: Resources) -> Strategy:
    factors = shapes.branching(settings)
    return _drawn(
        settings, partial(sampled.grow_branching, branching=factors), shapes.count_nodes(factors), len(factors)
    )


def _rsd_s(settings: Speculation, resources: Resources) -> Strategy:
    width, depth = shapes.rectangle(settings)
    return _drawn(settings, partial(sampled.grow_beam, width=width), width * depth, depth)


def _dyspec(settings: Speculation, resources: Resources) -> Strategy:
    budget = settings.budget or shapes.DEFAULT_BUDGET
    threshold = settings.threshold
    grow = partial(sampled.grow_dyspec_layers, threshold=threshold) if threshold else sampled.grow_dyspec
    return _drawn(settings, grow, budget, settings.depth or min(budget, 32))


class Recipe(NamedTuple):
    """A method: how to build its strategy, and what a request may combine it with."""

    build: Callable[[Speculation, Resources], Strategy]
    settings: tuple[str, ...] = ()  # Beyond budget, depth and verifier.
    verifiers: tuple[str, ...] = ("match",)  # Those that are exact for its trees. The first is the default.
    needs_drafter: bool = True
    kind: str | None = None  # The kind of trained drafter that it needs, if not just any drafter will do.


DRAWN = ("trim", "draft_temperature")
RETRIEVED = ("min_match", "share")
REJECTION = ("rrs", "traversal", "match")

METHODS = {
    "auto": Recipe(_auto, ("trim", "draft_model", *RETRIEVED), needs_drafter=False),
    "plain": Recipe(lambda settings, resources: Strategy(), needs_drafter=False),
    "chain": Recipe(_chain, ("trim",)),
    "tree": Recipe(_tree, ("trim", "width")),
    "staged": Recipe(_staged, ("trim", "width")),
    "lookup": Recipe(_lookup, RETRIEVED, needs_drafter=False),
    "rasd": Recipe(_rasd, ("trim", "width", "prune", "retrieved", *RETRIEVED)),
    "redrafter": Recipe(_redrafter, ("trim", "width"), kind="redrafter"),
    "specdec": Recipe(_specdec, ("trim", "width"), kind="specdec"),
    "sd": Recipe(_sd, DRAWN, (*REJECTION, "kseq")),
    "spectr": Recipe(_spectr, ("width", *DRAWN), ("kseq", *REJECTION)),
    "rsd-c": Recipe(_rsd_c, ("branching", *DRAWN), REJECTION),
    "rsd-s": Recipe(_rsd_s, ("width", *DRAWN), REJECTION),
    "dyspec": Recipe(_dyspec, ("threshold", *DRAWN), REJECTION),
}
EXTERNAL = Recipe(_external, needs_drafter=False)


def _relaxed(settings: Speculation, greedy: bool) -> Callable[[verify.ScoredTree], list[int]] | None:
    if settings.verifier != "relaxed":
        if (settings.beta, settings.tau) != (None, None):
            raise DrafttreeError("beta and tau make verification lossy; add verifier='relaxed', or leave them out.")
        return None
    if not greedy:
        raise DrafttreeError("The verifier 'relaxed' has no sampling form; set temperature=0, or leave it out.")
    tau = relaxed.TAU if settings.tau is None else settings.tau
    return partial(relaxed.relaxed, beta=settings.beta or relaxed.BETA, tau=tau)


def build_strategy(settings: Speculation, resources: Resources, greedy: bool) -> Strategy:
    """One request's strategy. Refuses settings that the method lacks, and pairs that would bias the output."""
    name = settings.method
    if names_a_class(name):
        recipe = EXTERNAL
    else:
        check_choice("method", name, [*METHODS, "module:Class"])
        recipe = METHODS[name]
    known = ("method", "budget", "depth", "verifier", "beta", "tau", *recipe.settings)
    for field in dataclasses.fields(settings):
        if getattr(settings, field.name) is not None and field.name not in known:
            takers = ", ".join(other for other, their in METHODS.items() if field.name in their.settings)
            raise DrafttreeError(f"The method {name!r} has no setting {field.name}; leave it out, or use: {takers}.")
    verifier = settings.verifier or recipe.verifiers[0]
    check_choice("verifier", verifier, [*VERIFIERS, "relaxed"])
    rule = _relaxed(settings, greedy)
    if not rule and verifier not in recipe.verifiers:
        why = "drawn independently" if "rrs" in recipe.verifiers else "drawn at random from the drafter"
        raise DrafttreeError(
            f"The verifier {verifier!r} would bias the output of {name!r}: it is exact only for guesses that were "
            f"{why}, and these are not. Use: {', '.join(recipe.verifiers)}."
        )
    if recipe.kind and recipe.kind != (resources.drafter and resources.drafter.kind):
        raise DrafttreeError(
            f"The method {name!r} needs a drafter from `drafttree train --kind {recipe.kind}`; give its folder with "
            "`draft`, or use 'auto'."
        )
    if not resources.drafter and (recipe.needs_drafter or (settings.draft_model and not resources.external_drafter)):
        raise DrafttreeError(f"The method {name!r} needs a draft model; give one with `draft`, or use 'auto'.")
    if settings.budget == 0 or settings.depth == 0:
        return Strategy()
    strategy = recipe.build(settings, resources)
    if recipe.needs_drafter:
        strategy = dataclasses.replace(strategy, uses_drafter=True, shortlist=resources.heads.shortlist(settings.trim))
    return dataclasses.replace(strategy, verifier=None if greedy else VERIFIERS[verifier], relaxed=rule)
