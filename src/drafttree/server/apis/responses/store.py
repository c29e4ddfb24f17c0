"""Finished responses, in memory, for later requests to refer to."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from drafttree.server.failure import Failure
from drafttree.server.settings import STORE_BYTES, STORE_RESPONSES


class Stored(NamedTuple):
    """It is all JSON text, so that its size is known. It holds its whole conversation, and so needs no other entry."""

    response: bytes
    input: bytes  # A list of items.
    output: Sequence[bytes]  # One for each item.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input) + sum(map(len, self.output))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id, from which the store can find it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """When it is full, it forgets the response that was used longest ago. Any thread may use it."""

    def __init__(self, max_bytes: int = STORE_BYTES, max_responses: int = STORE_RESPONSES) -> None:
        self._max_bytes = max_bytes
        self._max_responses = max_responses
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def put(self, id: str, stored: Stored) -> None:
        if stored.size > self._max_bytes:
            return
        with self._lock:
            self._entries[id] = stored
            self._bytes += stored.size
            while self._bytes > self._max_bytes or len(self._entries) > self._max_responses:
                self.delete(next(iter(self._entries)))

    def get(self, id: str, param: str | None = None) -> Stored:
        with self._lock:
            if id not in self._entries:
                message = f"The response {id!r:.80} is not stored, or no longer; send the whole conversation as input."
                raise Failure(404, message, param, "previous_response_not_found" if param else None)
            self._entries.move_to_end(id)
            return self._entries[id]

    def find_item(self, id: str) -> bytes | None:
        match id.split("_"):
            case [_, response, index]:
                with self._lock:
                    stored = self._entries.get(f"resp_{response}")
                if stored and index.isdecimal() and len(index) < 10 and int(index) < len(stored.output):
                    return stored.output[int(index)]
        return None

    def delete(self, id: str) -> None:
        with self._lock:
            self._bytes -= self.get(id).size
            del self._entries[id]
