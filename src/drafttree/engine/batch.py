"""The rows of one pass of the target, and every mapping between the ways to count them.

A request's rows are the text that the target has not read, and then its proposal's other nodes. The last token of the
text is the tree's root. Take two unread tokens, and a proposal of the tree's nodes [0, 1, 3, 4], where 1 and 3 are
children of the root and 4 is a child of 3:

    row of the feed      0     1     2    3    4
    holds              text   root   n1   n3   n4
    parent              -1     0     1    1    3
    has logits                 x     x    x    x

If the target accepts the nodes [0, 3, 4], it commits the rows [0, 1, 3, 4]. A prompt's chunk has only text, and no
logits until its last token. Plain decoding has only the root.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from drafttree.backends.ops import Row
from drafttree.drafters.hidden import HiddenNeed, HiddenStates
from drafttree.engine.request import Request
from drafttree.engine.scheduler import Work
from drafttree.models.base import Feed, Output, chain
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.strategy import Proposal


@dataclass(frozen=True)
class Entry:
    """One request's part of a batch."""

    work: Work
    proposal: Proposal | None  # None for a chunk that does not reach the end of the text, and so samples nothing.
    feed: Feed
    index: int  # Among the batch's feeds.
    first_kept_row: int  # Where its rows start in the output's hidden states.

    @property
    def request(self) -> Request:
        return self.work.request

    def prompt_logits(self, output: Output) -> list[Row]:
        """The logits after its text rows, but for the root. There are any only if the prompt's logprobs are wanted."""
        logits = output.logits[self.index]
        return logits[: -len(self.proposal.nodes)] if self.proposal else logits

    def scored_tree(self, output: Output) -> ScoredTree | None:
        """The proposal's tree, with the logits after each of its nodes."""
        if not self.proposal:
            return None
        draft, nodes = self.proposal
        logits = dict(zip(nodes, output.logits[self.index][-len(nodes) :], strict=True))
        return ScoredTree(draft.tree, logits, draft.sampler)

    def rows_to_commit(self, path: Sequence[int]) -> list[int]:
        """The feed's rows that stay in the cache: the text, and the nodes of `path` after the root."""
        root_row = self.work.rows - 1
        nodes = self.proposal.nodes if self.proposal else []
        return [*range(self.work.rows), *(root_row + nodes.index(node) for node in path[1:])]

    def hidden_states(self, output: Output, committed: Sequence[int]) -> HiddenStates:
        """The hidden states of the `committed` rows, for as many of them as the pass has kept."""
        dropped = len(self.feed.tokens) - self.feed.kept_rows
        rows = [self.first_kept_row + row - dropped for row in committed if row >= dropped]
        return HiddenStates(self.feed.state, rows, output.hidden, output.taps)


@dataclass(frozen=True)
class Batch:
    entries: Sequence[Entry]

    @property
    def feeds(self) -> list[Feed]:
        return [entry.feed for entry in self.entries]

    @property
    def rows(self) -> int:
        return sum(len(entry.feed.tokens) for entry in self.entries)

    @property
    def mean_context(self) -> float:
        return sum(entry.work.end for entry in self.entries) / len(self.entries)


def pack(plan: Sequence[Work], proposals: Mapping[Request, Proposal]) -> Batch:
    """Lays out a pass. A decoding request that has no proposal is left out."""
    entries: list[Entry] = []
    kept_rows = 0
    for work in plan:
        proposal = proposals.get(work.request)
        if work.decodes and not proposal:
            continue
        if work.samples and not proposal:
            proposal = work.request.drafting.empty_proposal()
        feed = _feed(work, proposal)
        entries.append(Entry(work, proposal, feed, len(entries), kept_rows))
        kept_rows += feed.kept_rows
    return Batch(entries)


def _feed(work: Work, proposal: Proposal | None) -> Feed:
    request = work.request
    assert request.state
    tokens = request.tokens[work.start : work.end]
    parents = list(chain(work.rows))
    if proposal:
        tree = proposal.draft.tree
        tokens += [tree.tokens[node] for node in proposal.nodes[1:]]
        parents[-1:] = tree.pack(proposal.nodes, {}, work.rows - 1)

    tree_rows = len(proposal.nodes) if proposal else 0
    logit_rows = len(tokens) if request.output.scores_prompt else tree_rows

    # An encoder's tokens have no hidden states in the decoder.
    encoder_rows = max(0, request.sampler.source_length - work.start)
    decoder_rows = max(0, len(tokens) - encoder_rows)
    hidden_rows = {
        HiddenNeed.NONE: 0,
        HiddenNeed.LAST: max(tree_rows, min(1, decoder_rows)),  # Any node may turn out to be the last.
        HiddenNeed.ALL: decoder_rows,
    }[request.needs_hidden]
    return Feed(request.state, tokens, parents, logit_rows, hidden_rows)
