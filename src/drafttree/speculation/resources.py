"""What drafters know beyond one request: calibration, a corpus, acceptance rates, and shared text."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from importlib import resources
from itertools import chain

from drafttree.drafters.base import Drafter
from drafttree.drafters.trim import Shortlist, TrimmedHead, default_size, kept_tokens
from drafttree.formats.calibration import Calibration
from drafttree.speculation.control.acceptance import AcceptanceStats
from drafttree.speculation.draft import Proposer
from drafttree.speculation.proposers.corpus import split_text
from drafttree.speculation.proposers.katz import Katz, NGrams
from drafttree.speculation.proposers.recycling import Recycling, Successors
from drafttree.speculation.proposers.retrieval import CorpusIndex, LiveRetrieval, Retrieval, TextIndex
from drafttree.text.tokenizer import Tokenizer

SHARED_ENTRIES = 1_000_000  # Shared text is forgotten when a table outgrows this: some 150,000 tokens.
HEADS_KEPT = 4


class Resources:
    def __init__(
        self,
        vocabulary: int,
        drafter: Drafter | None,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        calibration: Calibration | None,
        corpus: Iterable[str],
    ) -> None:
        self.drafter = drafter
        self.odds = AcceptanceStats()
        self.odds_without_drafter = AcceptanceStats()
        self._tokenizer = tokenizer
        self._calibration = calibration
        self.vocabulary = vocabulary
        self._calibrated: list[int] = calibration.vocabulary.tolist() if calibration else []
        self.special_tokens = [*end_tokens, *tokenizer.added_tokens()]
        self._corpora = [CorpusIndex.from_arrays(calibration.corpus, calibration.order)] if calibration else []
        index = CorpusIndex.build(map(self._encode_in_pieces, corpus))
        if len(index.order):
            self._corpora.append(index)
        self._heads: dict[int, TrimmedHead] = {}
        self.forget()

    def _encode(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token < self.vocabulary]

    def _encode_in_pieces(self, text: str) -> Iterator[int]:
        return chain.from_iterable(map(self._encode, split_text(text)))

    @cached_property
    def katz(self) -> Katz:
        """Without calibration, a few pages of everyday English give a request's first steps something to go on."""
        if self._calibration:
            return Katz.from_table(self._calibration.ngrams, self.vocabulary)
        model = Katz(self.vocabulary)
        model.add(
            self._encode(
                resources.files("drafttree.speculation.proposers").joinpath("common_english.txt").read_text("utf-8")
            )
        )
        return model

    def forget(self) -> None:
        self._shared_text = TextIndex("retrieval")
        self._shared_successors: Successors = {}

    def retrieval(self, min_match: int, share: bool) -> list[Proposer]:
        """Unless it shares, a request has an index of its own: even timing then tells nothing of others' text."""
        if max(len(self._shared_text), len(self._shared_successors)) > SHARED_ENTRIES:
            self.forget()
        own = LiveRetrieval(self._shared_text if share else TextIndex("retrieval"), min_match)
        return [own, *(Retrieval(index, max(2, min_match)) for index in self._corpora)]

    def recycling(self, share: bool) -> Proposer:
        return Recycling(self._shared_successors if share else {})

    def ngrams(self, with_own_text: bool) -> Proposer:
        return NGrams(self.katz, Katz(self.vocabulary) if with_own_text else None)

    def shortlist(self, trim: bool | int | None) -> Shortlist | None:
        if self.drafter and self.drafter.own_head and (trim is None or trim is True):
            return Shortlist(self.drafter.own_head)
        model = self.drafter.model if self.drafter else None
        if not trim or not model or model.lm_head is None:
            return None
        size = (len(self._calibrated) or default_size(model.vocab_size)) if trim is True else trim
        if size >= model.vocab_size:
            return None
        head = self._heads.get(size)
        if head is None:
            kept = kept_tokens(size, model.vocab_size, [*self.special_tokens, *self._calibrated])
            head = TrimmedHead(model, kept)
            self._heads = dict([*self._heads.items(), (size, head)][-HEADS_KEPT:])
        return Shortlist(head)
