"""The rules that an encoder-decoder's checkpoint sets for its answers, on each node's own path."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from drafttree.models.generation import AnswerRules


class Seq2SeqRules:
    """A `Constraint`, with transformers' meaning of each rule. A forced token overrides the others."""

    error = ""

    def __init__(self, rules: AnswerRules, vocabulary: int, end_tokens: Collection[int], limit: int) -> None:
        """`limit` is the most tokens that the answer can have."""
        self._rules, self._end_tokens = rules, end_tokens
        self._forced = {0: rules.first_token} | ({} if rules.last_token is None else {limit - 1: rules.last_token})
        self._all = bytes([255]) * -(-vocabulary // 8)
        self._text: list[int] = []
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self.append(rules.start_token)

    def append(self, token: int) -> None:
        self._text.append(token)
        if 0 < (size := self._rules.no_repeat) <= len(self._text):
            self._followers[tuple(self._text[-size:-1])].add(token)

    def _only(self, path: Sequence[int]) -> int | None:
        return self._forced.get(len(self._text) - 1 + len(path))

    def _banned(self, path: Sequence[int]) -> set[int]:
        banned = set(self._end_tokens if len(self._text) + len(path) < self._rules.min_length else ())
        if 0 < (size := self._rules.no_repeat) <= len(self._text) + len(path) + 1:
            recent = (*self._text[-size:], *path)
            before = recent[len(recent) - size + 1 :]
            banned |= self._followers.get(before, set())
            banned.update(recent[at] for at in range(size - 1, len(recent)) if recent[at - size + 1 : at] == before)
        return banned

    def allows(self, path: Sequence[int], token: int) -> bool:
        only = self._only(path)
        return token not in self._banned(path) if only is None else token == only

    def forced(self, path: Sequence[int]) -> list[int]:
        only = self._only(path)
        return [] if only is None or only in self._end_tokens else [only]

    def mask(self, path: Sequence[int]) -> bytes:
        only = self._only(path)
        if only is not None:
            return (1 << only).to_bytes(only // 8 + 1, "little")
        mask = bytearray(self._all)
        for token in self._banned(path):
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)
