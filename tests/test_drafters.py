"""Retrieval, the n-gram model, fusion and the trimmed head, each against a naive version."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drafttree.backends.native import NativeOps
from drafttree.backends.ops import Limits
from drafttree.backends.torch.ops import TorchOps
from drafttree.drafters.trim import Shortlist, TrimmedHead, kept_tokens
from drafttree.models import load_model, open_checkpoint
from drafttree.models.lm_head import LmHead
from drafttree.sampling.verify import ScoredTree
from drafttree.speculation.draft import Draft, DraftLimits, Guess
from drafttree.speculation.policies.fusion import Fusion
from drafttree.speculation.proposers.conversations import LiveRetrieval, Turn
from drafttree.speculation.proposers.katz import Katz
from drafttree.speculation.proposers.retrieval import LENGTHS, OCCURRENCES, TAIL, CorpusIndex, Retrieval, TextIndex
from drafttree.tree import ROOT, Tree

TEXTS = st.lists(st.sampled_from([0, 0, 0, 1, 300]), min_size=1, max_size=45)


def scan(texts, tail):
    """For each length of suffix, the tokens that follow it, latest first."""
    found = {}
    for length in (length for length in reversed(LENGTHS) if length <= len(tail)):
        places = [(text, i) for text in texts for i in range(length, len(text))]
        if followers := [text[i] for text, i in places if tuple(text[i - length : i]) == tail[-length:]]:
            found[length] = followers[::-1]
    return found


@settings(derandomize=True, deadline=None)
@given(TEXTS, st.integers(0, 45), st.integers(1, 90))
def test_the_growing_index_equals_a_scan(text, cut, end):
    text, index = text * 2, TextIndex("own")
    index.add(text[:cut], 0)
    index.add(text, min(cut, len(text)))
    tail = tuple(text[:end][-TAIL:])
    assert list(index.matches(tail)) == [(n, tuple(f[:OCCURRENCES])) for n, f in scan([text], tail).items()]


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(1, 45))
def test_the_corpus_index_equals_a_scan(texts, end):
    tail = tuple(texts[-1][:end][-TAIL:])
    found, expected = dict(CorpusIndex.build(texts).matches(tail)), scan(texts, tail)
    assert list(found) == list(expected)
    for length, followers in expected.items():
        sampled = len(followers) >= 8 * OCCURRENCES
        assert Counter(found[length]) <= Counter(followers) if sampled else sorted(found[length]) == sorted(followers)


def test_retrieval_prefers_long_matches_and_never_matches_itself():
    index = TextIndex("own")
    index.add(list(range(50)), 0)
    assert Retrieval(index, 1).guess(tuple(range(18, 50)), ()) == []
    index.add([1, 2, 3, 90, 7, 3, 91], 0)
    assert [guess.token for guess in Retrieval(index, 1).guess((0, 1, 2, 3), ())] == [4, 90, 91]
    assert [guess.token for guess in Retrieval(index, 4).guess((0, 1, 2, 3), ())] == [4]


def test_retrieval_goes_on_copying_past_a_replaced_token():
    source = list(range(100, 160))
    tokenizer = SimpleNamespace(decode=lambda tokens: "")
    retrieval = LiveRetrieval(TextIndex("own"), 1, Turn(), tokenizer, list, None)

    def guesses(answer, path=()):
        sampler = SimpleNamespace(tokens=source + answer, prompt_length=len(source))
        retrieval.observe(SimpleNamespace(sampler=sampler), answer[-1:])
        return [guess.token for guess in retrieval.guess(sampler.tokens, path)]

    assert guesses([100, 101]) == [102]
    assert guesses([100, 101, 7]) == []  # Too little was copied for this to be an edit.
    renamed = [100, 101, 7, *range(103, 120), 8]
    assert guesses(renamed) == [121]
    [after] = retrieval.guess(source + renamed, (121,))
    assert after.token == 122 and after.prior > 0.9  # A match of one token would claim 0.2.
    assert retrieval.guess(source + renamed, (9,)) == []


@pytest.mark.parametrize("length", [0, 1, 8, 3000])
def test_katz_is_a_distribution_after_every_history(length):
    text = (np.random.default_rng(0).zipf(1.4, length) % 60).tolist()
    model = Katz(64)
    model.add(text[: length // 2])
    model.top((1, 1))
    model.add(text, length // 2)
    stored = Katz.from_table(model.to_table(), 64)
    for history in [(), (63,), (63, 63), (63, 1), *pairwise(text[:40])]:
        probabilities = [model.probability(history, token) for token in range(64)]
        assert sum(probabilities) == pytest.approx(1)
        assert probabilities == pytest.approx([stored.probability(history, token) for token in range(64)])
        if text:
            assert model.top(history)[0][0] == pytest.approx(max(probabilities))


def test_katz_discounts_by_good_turing():
    model = Katz(100)
    for token, count in enumerate([1] * 12 + [2] * 3 + [3, 9]):
        for _ in range(count):
            model.add([50, 51, token])
    assert model.probability((50, 51), 0) == pytest.approx(2 * 3 / 12 / 30)
    assert model.probability((50, 51), 16) == pytest.approx(9 / 30)
    assert model.probability((50, 51), 99) > 0


def test_a_fused_tree_holds_the_prefixes_of_both():
    retrieved = {(): [1, 7], (1,): [2], (1, 2): [5], (7,): [8]}
    source = SimpleNamespace(name="retrieval")
    source.guess = lambda text, path: [Guess(token, 0.4, "retrieval") for token in retrieved.get(path, [])]
    for allowed, extra in ((None, {(7,), (7, 8)}), ([1, 3], set())):
        draft = Draft(SimpleNamespace(constraint=None, tokens=[0], end_tokens=()), DraftLimits(budget=20, depth=5))
        fusion = Fusion(draft, [source], None)
        fusion.add_drafted(ROOT, {3: 0.5, 1: 0.3})
        fusion.add_drafted(draft.tree.children[ROOT][1], {4: 0.9})
        fusion.query_proposers(ROOT, allowed)
        fusion.expand_best_first(fusion.proposed(ROOT))
        paths = [draft.tree.paths[node] for node in draft.best()]
        assert sorted(paths) == sorted({(3,), (1,), (1, 4), (1, 2), (1, 2, 5)} | extra)
        assert paths[0] == (1,)  # Both guessed it.
        assert all(path[:-1] in [(), *paths[:i]] for i, path in enumerate(paths))


@pytest.mark.parametrize(("backend", "format"), [(NativeOps, None), (NativeOps, "int8"), (TorchOps, None)])
def test_a_trimmed_head_keeps_its_tokens_logits(checkpoint, backend, format):
    model = load_model(open_checkpoint(checkpoint()), backend(), format)
    ops, kept = model.ops, kept_tokens(40, model.vocab_size, [257, 999, 100])
    assert kept.tolist() == [257, 100, *range(38)]
    head = TrimmedHead(model, kept)
    first, second = Shortlist(head), Shortlist(head)
    assert first.add([3, 5]) == 0
    for tokens in ([200, 3, 999], [150, 151, 152], [153, 200]):
        second.add(tokens)
        second.parts()
    hidden = ops.from_numpy(np.random.default_rng(0).standard_normal((3, 48), dtype=np.float32))
    whole = ops.to_numpy(model.lm_head(hidden))
    expected = np.full_like(whole, -np.inf)
    expected[:, kept] = whole[:, kept]
    expected[1:, [150, 151, 152, 153, 200]] = whole[1:, [150, 151, 152, 153, 200]]
    np.testing.assert_allclose(ops.to_numpy(head.logits(hidden, [first, second], [1, 2])), expected, atol=1e-5)


def test_a_shortlist_follows_its_request_and_gives_up_on_foreign_text():
    ops = SimpleNamespace(limits=Limits(), subset=lambda weight, ids: None, ranks=lambda *args: [([70, 71], [])])
    sampler = SimpleNamespace(ops=ops, tokens=[1, 50, 60], prompt_length=2, vocabulary=99)
    scored = ScoredTree(Tree(50), {ROOT: None}, sampler)
    shortlist = Shortlist(
        TrimmedHead(SimpleNamespace(ops=ops, lm_head=LmHead(ops, None), vocab_size=99), np.arange(10))
    )
    shortlist.observe(scored, [60])
    assert sorted(shortlist.parts()[0][0]) == [50, 60, 70, 71]
    assert shortlist.head
    shortlist.observe(scored, range(80, 90))
    assert shortlist.head is None
