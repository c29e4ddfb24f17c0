"""One request's way of drafting, and its state while the request runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafttree.drafters.base import DrafterState
from drafttree.drafters.hidden import HiddenNeed
from drafttree.drafters.trim import Shortlist
from drafttree.params import Stats
from drafttree.sampling.sampler import Sampler
from drafttree.sampling.verify import ScoredTree, Verifier, match
from drafttree.speculation.control.acceptance import RequestAcceptance
from drafttree.speculation.draft import Draft, Policy, Proposer
from drafttree.speculation.proposers.conversations import LiveRetrieval
from drafttree.speculation.steps import Step
from drafttree.tree import ROOT


@dataclass(frozen=True)
class Strategy:
    """Where guesses come from, how the tree grows, and how it is checked. The default is plain decoding.

    Each request has its own, since its proposers, its acceptance and its shortlist learn from that request's text.
    """

    policy: Policy | None = None
    budget: int = 0
    depth: int = 0
    proposers: Sequence[Proposer] = ()
    acceptance: RequestAcceptance | None = None
    uses_drafter: bool = False  # Whether the policy asks for the drafter's logits.
    shortlist: Shortlist | None = None
    window: int | None = None  # How many tokens of a long text the draft model reads. None is all of them.
    verifier: Verifier | None = None  # None verifies by matching, which keeps plain decoding's tokens...
    relaxed: Callable[[ScoredTree], list[int]] | None = None  # ...unless this lossy rule takes its place.

    @property
    def adaptive(self) -> bool:
        """Whether the controller sizes each tree. The budget and the depth are then only upper limits."""
        return self.acceptance is not None


class Proposal(NamedTuple):
    """The part of a draft that goes to the target."""

    draft: Draft
    nodes: list[int]  # The root first, and parents before children.


class Verdict(NamedTuple):
    """What the target made of a proposal."""

    scored: ScoredTree
    tokens: list[int]  # The accepted tokens, and then the bonus token: the target's own, after the last accepted node.
    path: list[int]  # The root and the accepted nodes. Token i was chosen from the logits of node i.

    def cut(self, count: int) -> "Verdict":
        """Only the first tokens, for a text that stops inside the accepted run."""
        return Verdict(self.scored, self.tokens[:count], self.path[:count])


@dataclass(eq=False)
class Drafting:
    """One request, as the speculator knows it. Only the speculator changes it."""

    strategy: Strategy
    sampler: Sampler
    max_length: int  # The most tokens, prompt included.
    stats: Stats
    uses_prefix_cache: bool = True
    steps: list[Step] | None = None  # Every step's tree, if they are wanted for a trace.
    own_prompt: Sequence[int] | None = None  # As in `DrafterContext`.

    drafter_state: DrafterState | None = None  # Made on first use, and closed when the request leaves the batch.
    needs_hidden: HiddenNeed = HiddenNeed.NONE
    prefill_seconds: float = 0.0  # Time after the first token that still counts as prefill.

    def empty_proposal(self) -> Proposal:
        return Proposal(Draft(self.sampler), [ROOT])

    def finish(self, answer: Mapping[str, Any]) -> None:
        """Takes the finished answer as a message, by which the conversation's next turn will be known."""
        for proposer in self.strategy.proposers:
            if isinstance(proposer, LiveRetrieval):
                proposer.finish(self.sampler.tokens, answer)

    def verify(self, proposal: Proposal, scored: ScoredTree) -> Verdict:
        """Decides which guesses to keep, from the target's logits after each node."""
        draft = proposal.draft
        if self.strategy.verifier and draft.draws:
            tokens = self.strategy.verifier(scored, draft.draws)
        else:
            tokens = (self.strategy.relaxed or match)(scored)
        return Verdict(scored, tokens, draft.tree.follow(tokens[:-1]))
