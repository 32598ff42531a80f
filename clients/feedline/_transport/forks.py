"""Slots that a forked child can still see. They must not be reused while it lives."""

import os
import threading
import weakref
from dataclasses import dataclass


@dataclass(frozen=True)
class _Child:
    pipe: int
    """The child holds the other end, so this one closes when the child ends, however it does."""
    slots: frozenset[int]

    def is_alive(self) -> bool:
        try:
            os.read(self.pipe, 1)
        except BlockingIOError:
            return True
        return False


class Heirs:
    def __init__(self) -> None:
        self.in_view: set[int] = set()
        """What a child would inherit now."""
        self._children: list[_Child] = []
        _watched.add(self)

    def held(self) -> set[int]:
        for child in [child for child in self._children.copy() if not child.is_alive()]:
            self._children.remove(child)
            os.close(child.pipe)
        return {slot for child in self._children.copy() for slot in child.slots}

    def close(self) -> None:
        self.in_view.clear()
        while self._children:
            os.close(self._children.pop().pipe)

    def expect_child(self) -> int:
        """The end of the pipe for the child to keep."""
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._children.append(_Child(ours, frozenset(self.in_view)))
        return theirs


_watched = weakref.WeakSet[Heirs]()
_forking = threading.local()


def _before_fork() -> None:
    _forking.ends = []
    _forking.ends.extend(heirs.expect_child() for heirs in _watched.copy() if heirs.in_view)


def _in_parent() -> None:
    for end in _forking.ends:
        os.close(end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_in_parent, after_in_child=_watched.clear
    )
