"""Calls `after_fork` on watched objects in the child of an os.fork.

The child has only the thread that forked. Thread pools are gone, and a lock that another thread held stays locked.
"""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()


def watch(item: Forkable) -> None:
    _watched.add(item)


def _in_child() -> None:
    for item in list(_watched):
        item.after_fork()


os.register_at_fork(after_in_child=_in_child)
