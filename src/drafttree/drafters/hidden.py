"""The target's hidden states, on their way to a trained drafter or to training."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from drafttree.backends.ops import Matrix
from drafttree.models.base import State


class HiddenNeed(IntEnum):
    """Which tokens' hidden states are wanted, of those that a pass adds to the text."""

    NONE = 0
    LAST = 1
    ALL = 2


class HiddenStates(NamedTuple):
    """The hidden states of the tokens that one request has just committed.

    Row `rows[-1]` of each matrix belongs to position `state.length - 1` of the text, `rows[-2]` to the one before it,
    and so on. The matrices hold the whole pass, and are valid only during this step.
    """

    state: State  # The target's.
    rows: Sequence[int]
    last: Matrix  # [rows of the pass, hidden_size], after the last layer and before its norm.
    taps: Sequence[Matrix]  # The same shape, entering each of the drafter's `taps`.


class HiddenStateSink(Protocol):
    """Takes the hidden states of every token of one request."""

    def on_hidden(self, text: Sequence[int], hidden: HiddenStates) -> None: ...
