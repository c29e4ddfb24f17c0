"""Merges the guesses of the drafter and of the proposers into one tree."""

import heapq
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from drafttree.speculation.control.acceptance import MAX_ACCEPT_PROB, RequestAcceptance, bucket
from drafttree.speculation.draft import DRAFTER, GRAMMAR, Draft, Guess, Proposer
from drafttree.tree import ROOT

# A merged guess counts as one more proposer's, so that the merging rule's own errors are learned and corrected too.
MERGED = "merged with the drafter"
MERGED_WITHOUT_DRAFTER = "merged"

AGREEMENT = 2.0  # The weight of a proposer's guess where the drafter makes it too. What it gets wrong is learned.
NOTABLE_ODDS = 0.5  # A trace credits a proposer beside the drafter from these odds on.

# Proposers are asked about a node if its path probability would pay for a row, but within these bounds. A likely node
# is followed even if the next row is dear, since the rows after that one fill the same register tile and are cheap.
FOLLOW_NEVER_BELOW, FOLLOW_ALWAYS_ABOVE = 0.01, 0.5
# A guess with a lower prior gets no node where rows are priced. It would never pay for one, and there are many.
NEGLIGIBLE_PRIOR = 0.008
REPRICE_EVERY = 3  # Nodes. Pricing sorts the whole tree.


class Support(NamedTuple):
    """The proposers' evidence for one token."""

    odds: float = 0.0  # The sum of p / (1 - p) over their guesses of it.
    origin: str = ""  # The proposer that gave most of that.


NO_SUPPORT = Support()


class Fusion:
    def __init__(self, draft: Draft, proposers: Sequence[Proposer], acceptance: RequestAcceptance | None) -> None:
        """Without `acceptance`, each guess's prior is taken as it is."""
        self._draft = draft
        self._proposers = proposers
        self._acceptance = acceptance
        self._least_prior = NEGLIGIBLE_PRIOR if draft.costs else 0.0
        self._supports: dict[int, dict[int, Support]] = {}  # By node, then by the token after it.
        self._drafted: dict[int, dict[int, float]] = {}  # Likewise, the drafter's probability of acceptance...
        self._priors: dict[int, Mapping[int, float]] = {}  # ...and what the drafter itself claimed.

    def _accept_prob(self, guess: Guess) -> float:
        return self._acceptance.accept_prob(guess) if self._acceptance else min(MAX_ACCEPT_PROB, guess.prior)

    def add_drafted(self, node: int, priors: Mapping[int, float]) -> None:
        """Gives a node the drafter's top tokens as children."""
        if self._draft.forced.get(node):
            return
        self._priors[node] = priors
        guesses = [
            Guess(token, prob, DRAFTER, bucket(prob)) for token, prob in priors.items() if prob >= self._least_prior
        ]
        self._draft.guesses[node] += guesses
        self._drafted[node] = {guess.token: self._accept_prob(guess) for guess in guesses}
        self._merge(node)

    def add_joined(self, node: int, priors: Mapping[int, float], only_best: bool) -> Mapping[int, float]:
        """Puts together the tokens that a drafter with another tokenizer guesses in parts. Returns its other guesses.

        If it expects "\\n" after the node ".", and the target has a token ".\\n", that is its real guess. So a part
        of the node's probability moves to that sibling. Where "." does stand, the target has decided against "\\n".
        """
        draft, tree = self._draft, self._draft.tree
        assert draft.limits.join
        token, parent = tree.tokens[node], tree.parents[node]
        joined = {after: whole for after in priors if (whole := draft.limits.join(token, after)) is not None}
        if not joined:
            return priors
        stays = max(1 - MAX_ACCEPT_PROB, 1 - sum(priors[after] for after in joined))
        if claimed := self._priors.get(parent, {}).get(token):
            revised = {**self._priors[parent], token: claimed * stays}
            for after, whole in joined.items():
                revised[whole] = revised.get(whole, 0.0) + claimed * priors[after]
            if only_best:
                revised = dict([max(revised.items(), key=lambda item: item[1])])
            draft.add(parent, token, 0.0)  # Unless it is among the revised guesses.
            draft.guesses[parent] = [
                guess for guess in draft.guesses[parent] if guess.proposer not in (DRAFTER, MERGED)
            ]
            self.add_drafted(parent, revised)
        elif only_best:
            return priors  # Its one guess is better than none.
        return {after: min(1.0, prob / stays) for after, prob in priors.items() if after not in joined}

    def query_proposers(self, node: int, allowed: Container[int] | None = None) -> None:
        """Gives a node the proposers' guesses as children, if they are `allowed` and fit the grammar."""
        draft = self._draft
        supports = self._supports[node] = {}
        draft.add_forced(node)
        if draft.forced.get(node):
            supports.update(dict.fromkeys(draft.tree.children[node], Support(0.0, GRAMMAR)))
            return
        path, constraint = draft.tree.paths[node], draft.sampler.constraint
        for proposer in self._proposers:
            for guess in proposer.guess(draft.sampler.tokens, path):
                if guess.prior < self._least_prior or (allowed is not None and guess.token not in allowed):
                    continue
                if constraint and not constraint.allows(path, guess.token):
                    continue
                draft.guesses[node].append(guess)
                prob = self._accept_prob(guess)
                odds = prob / (1 - prob)
                before = supports.get(guess.token, NO_SUPPORT)
                origin = proposer.name if odds >= before.odds else before.origin
                supports[guess.token] = Support(before.odds + odds, origin)
        if supports:
            self._merge(node)

    def expand_best_first(self, starts: Sequence[int] | None = None) -> None:
        """Queries the proposers at the likeliest node that they have not seen, for as long as its children could pay.

        It begins at `starts`, or at any node.
        """
        if not self._proposers:
            return
        draft = self._draft
        nodes = (ROOT, *draft.best()) if starts is None else starts
        heap = sorted((-draft.path_probs[node], node) for node in nodes if node not in self._supports)
        threshold = 0.0
        for count in range(draft.limits.budget):
            if count % REPRICE_EVERY == 0:
                threshold = max(FOLLOW_NEVER_BELOW, min(FOLLOW_ALWAYS_ABOVE, draft.min_path_prob()))
            if not heap or -heap[0][0] <= threshold:
                return
            _, node = heapq.heappop(heap)
            if node not in self._supports and draft.can_grow(node):
                self.query_proposers(node)
                for child in self.proposed(node):
                    heapq.heappush(heap, (-draft.path_probs[child], child))

    def proposed(self, node: int) -> list[int]:
        """The children of a node that a proposer guessed."""
        return [self._draft.tree.children[node][token] for token in self._supports.get(node, ())]

    def _merge(self, node: int) -> None:
        """Sets the children of a node from all that is known about it.

        Let d be the drafter's probability for a token, and `other` its probability for all that it did not guess. A
        token's weight is d + odds * (AGREEMENT * d + other). The weights and `other` are then scaled to add up to 1.
        With no drafter and one guess, that gives odds / (odds + 1), which is the guess's own probability.
        """
        draft = self._draft
        drafted = self._drafted.get(node, {})
        supports = self._supports.get(node)
        if not supports:
            for token, prob in drafted.items():
                draft.add(node, token, prob)
            return

        other = max(1 - MAX_ACCEPT_PROB, 1 - sum(drafted.values()))
        weights = dict(drafted)
        for token, support in supports.items():
            prob = drafted.get(token, 0.0)
            weights[token] = prob + support.odds * (AGREEMENT * prob + other)
        total = other + sum(weights.values())

        proposer = MERGED if drafted else MERGED_WITHOUT_DRAFTER
        for token, weight in weights.items():
            prior = weight / total
            guess = Guess(token, prior, proposer, kind=(token in drafted, token in supports, bucket(prior)))
            odds, origin = supports.get(token, NO_SUPPORT)
            if token in drafted:
                origin = f"{origin} and {DRAFTER}" if odds >= NOTABLE_ODDS else DRAFTER
            draft.guesses[node].append(guess)
            # Its parts have this request's corrections already. A second would overshoot after a few lucky guesses.
            prob = self._acceptance.overall.accept_prob(guess) if self._acceptance else self._accept_prob(guess)
            draft.add(node, token, prob, origin)
