"""What drafters know beyond one request: calibration, a corpus, acceptance rates, and shared text."""

from collections.abc import Sequence

from drafttree.drafters.draft import Source
from drafttree.drafters.katz import Katz, NGrams
from drafttree.drafters.odds import Odds
from drafttree.drafters.recycling import Recycling, Successors
from drafttree.drafters.retrieval import CorpusIndex, LiveRetrieval, Retrieval, TextIndex
from drafttree.drafters.trim import TrimmedHead, default_size, kept_tokens
from drafttree.formats.calibration import Calibration
from drafttree.models.base import Model

SHARED_ENTRIES = 1_000_000  # Shared text is forgotten when a table outgrows this: some 150,000 tokens.
HEADS_KEPT = 4


class Knowledge:
    def __init__(
        self,
        vocabulary: int,
        draft_model: Model | None,
        special_tokens: Sequence[int],
        calibration: Calibration | None,
        corpus: Sequence[Sequence[int]],
    ) -> None:
        self.draft_model = draft_model
        self.odds = Odds()
        self.katz = Katz.from_table(calibration.ngrams, vocabulary) if calibration else None
        self._vocabulary = vocabulary
        self._calibrated: list[int] = calibration.vocabulary.tolist() if calibration else []
        self._special_tokens = special_tokens
        self._corpora = [CorpusIndex(calibration.corpus, calibration.order)] if calibration else []
        self._corpora += [CorpusIndex.build(corpus)] if corpus else []
        self._heads: dict[int, TrimmedHead] = {}
        self.forget()

    def forget(self) -> None:
        self._shared_text = TextIndex("retrieval")
        self._shared_successors: Successors = {}

    def retrieval(self, min_match: int, share: bool) -> list[Source]:
        """Unless it shares, a request has an index of its own: even timing then tells nothing of others' text."""
        if max(len(self._shared_text), len(self._shared_successors)) > SHARED_ENTRIES:
            self.forget()
        own = LiveRetrieval(self._shared_text if share else TextIndex("retrieval"), min_match)
        return [own, *(Retrieval(index, max(2, min_match)) for index in self._corpora)]

    def recycling(self, share: bool) -> Source:
        return Recycling(self._shared_successors if share else {})

    def ngrams(self) -> Source:
        return NGrams(self.katz, self._vocabulary)

    def head(self, trim: bool | int | None) -> TrimmedHead | None:
        model = self.draft_model
        if not trim or not model:
            return None
        size = (len(self._calibrated) or default_size(model.vocab_size)) if trim is True else trim
        if size >= model.vocab_size:
            return None
        head = self._heads.get(size)
        if head is None:
            kept = kept_tokens(size, model.vocab_size, [*self._special_tokens, *self._calibrated])
            head = TrimmedHead(model.ops, model.head, model.norm, model.vocab_size, kept)
            self._heads = dict([*self._heads.items(), (size, head)][-HEADS_KEPT:])
        return head
