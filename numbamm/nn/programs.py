"""A model's prepared passes, kept for the next call of the same shape."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from ..device.host import thread_count

_Prepared = TypeVar("_Prepared")


class Programs(Generic[_Prepared]):
    """What `prepare(*key)` makes, for the most recent keys. Each serves one thread at a time."""

    def __init__(self, prepare: Callable[..., _Prepared], most: int = 8) -> None:
        self._prepare, self._most, self._lock = prepare, most, threading.Lock()
        self._idle: list[tuple[Hashable, _Prepared]] = []

    @contextlib.contextmanager
    def borrow(self, *key: Hashable) -> Iterator[_Prepared]:
        label = thread_count(), key  # the CPU's plans cut their tasks for so many threads
        with self._lock:
            places = (n for n, (known, _) in enumerate(self._idle) if known == label)
            place = next(places, None)
            prepared = None if place is None else self._idle.pop(place)[1]
        if prepared is None:
            prepared = self._prepare(*key)
        try:
            yield prepared
        finally:
            with self._lock:
                self._idle = [(label, prepared), *self._idle[: self._most - 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, (self._prepare, self._most)
