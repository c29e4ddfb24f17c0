"""What outlives a request, for its strategy to draw on. Requests are built on any thread."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from itertools import chain

from drafttree.backends.ops import Limits
from drafttree.drafters.base import AnyDrafter
from drafttree.drafters.trim import Shortlist, TrimmedHead, default_size, kept_tokens
from drafttree.formats.calibration import Calibration
from drafttree.speculation.control.acceptance import AcceptanceStats
from drafttree.speculation.draft import Proposer
from drafttree.speculation.proposers.conversations import Conversations, LiveRetrieval, Turn
from drafttree.speculation.proposers.corpus import split_text
from drafttree.speculation.proposers.external import ExternalDrafter
from drafttree.speculation.proposers.katz import Katz, NGrams
from drafttree.speculation.proposers.recycling import Recycling, Successors
from drafttree.speculation.proposers.retrieval import CorpusIndex, Retrieval, TextIndex
from drafttree.text.tokenizer import Tokenizer

MAX_SHARED_ENTRIES = 1_000_000  # Shared text is forgotten when a table outgrows this: some 150,000 tokens.
HEADS_KEPT = 4


class Corpora:
    """Text that the operator gave, as a calibration or as corpus files. It never changes."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, calibration: Calibration | None, texts: Iterable[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._calibration = calibration
        self.indexes = [CorpusIndex.from_arrays(calibration.corpus, calibration.order)] if calibration else []
        index = CorpusIndex.build(map(self.encode, texts))
        if len(index.order):
            self.indexes.append(index)

    def _encode(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token < self._vocab_size]

    def encode(self, text: str) -> Iterator[int]:
        """The tokens of a text of any size, to guess from."""
        return chain.from_iterable(map(self._encode, split_text(text)))

    @cached_property
    def ngrams(self) -> Katz:
        """Without calibration, a few pages of everyday English give a request's first steps something to go on."""
        if self._calibration:
            return Katz.from_table(self._calibration.ngrams, self._vocab_size)
        model = Katz(self._vocab_size)
        model.add(
            self._encode(files("drafttree.speculation.proposers").joinpath("common_english.txt").read_text("utf-8"))
        )
        return model


class SharedText:
    """What the requests with `share=True` have learned from each other's text."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Requests that are running keep the old tables."""
        self.index = TextIndex("retrieval")
        self.successors: Successors = {}

    def forget_if_full(self) -> None:
        if max(len(self.index), len(self.successors)) > MAX_SHARED_ENTRIES:
            self.forget()


class TrimmedHeads:
    """The drafter's output head, cut down to the sizes that requests have lately asked for."""

    def __init__(self, drafter: AnyDrafter | None, special_tokens: Collection[int], calibrated: Sequence[int]) -> None:
        """`calibrated` is the target's commonest tokens, if a calibration says which those are."""
        self._drafter = drafter
        self._preferred = [*special_tokens, *calibrated]
        self._calibrated_size = len(calibrated)
        self._heads: dict[int, TrimmedHead] = {}

    def shortlist(self, trim: bool | int | None) -> Shortlist | None:
        """For one request, whose `Speculation.trim` this is. None means the whole head."""
        if not self._drafter:
            return None
        if self._drafter.trained_vocabulary and (trim is None or trim is True):
            return Shortlist(self._drafter.trained_vocabulary)
        model = self._drafter.network
        if trim is None:  # A head's layers cost less than a whole output head.
            trim = bool(self._drafter.needs_hidden)
        if not trim or model.lm_head is None:
            return None
        size = (self._calibrated_size or default_size(model.vocab_size)) if trim is True else trim
        if size >= model.vocab_size:
            return None
        head = self._heads.get(size)
        if head is None:
            kept = kept_tokens(size, model.vocab_size, self._preferred)
            if not len(model.lm_head.known(kept)):
                return None
            head = TrimmedHead(model, kept)
            self._heads = dict([*self._heads.items(), (size, head)][-HEADS_KEPT:])  # Replaced whole, for other threads.
        return Shortlist(head)


@dataclass(frozen=True)
class Resources:
    tokenizer: Tokenizer
    vocab_size: int
    special_tokens: Sequence[int]
    drafter: AnyDrafter | None
    external_drafter: ExternalDrafter | None
    corpora: Corpora
    heads: TrimmedHeads
    limits: Limits
    conversations: Conversations | None = None  # None if nothing of a request may outlive it.
    shared_text: SharedText = field(default_factory=SharedText)
    # A proposer's guesses are right less often where the drafter disagrees, so the two cases are counted apart.
    acceptance: AcceptanceStats = field(default_factory=AcceptanceStats)
    acceptance_without_drafter: AcceptanceStats = field(default_factory=AcceptanceStats)
    # These two are set only in the copy that builds one request's strategy.
    prediction: Proposer | None = None
    turn: Turn = field(default_factory=Turn)

    def retrieval(self, min_match: int, share: bool) -> list[Proposer]:
        """Unless it shares, a conversation has an index of its own: even timing tells nothing of others' text."""
        self.shared_text.forget_if_full()
        index = self.shared_text.index if share else TextIndex("retrieval")
        conversations = None if share else self.conversations
        live = LiveRetrieval(index, min_match, self.turn, self.tokenizer, self.corpora.encode, conversations)
        fixed = [Retrieval(corpus, max(2, min_match)) for corpus in self.corpora.indexes]
        return [live, *fixed, *([self.prediction] if self.prediction else [])]

    def forget_text(self) -> None:
        self.shared_text.forget()
        if self.conversations:
            self.conversations.forget()

    def recycling(self, share: bool) -> Proposer:
        return Recycling(self.shared_text.successors if share else {})

    def ngrams(self, with_request_text: bool) -> Proposer:
        return NGrams(self.corpora.ngrams, Katz(self.vocab_size) if with_request_text else None)
