"""Arrays in read-only file maps: giving their pages back, and noticing that the file has changed.

A map shows whatever is written to its file later, as by `cp`, and reading past a new end kills the
process. So whatever reads a map long after it was made calls `check_unchanged` first.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError

_MOST_DESCRIPTORS = 64  # of the 256 or 1,024 that a process may usually open
_TAIL_BYTES = 4096


class _Watch:
    """A mapped file's state when it was opened.

    A descriptor follows the file through renames. Once too many are held, its path has to do.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._path, self._status = os.path.abspath(file.name), os.fstat(file.fileno())
        if len(_watches) < _MOST_DESCRIPTORS:
            self._handle: str | int = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._handle)
        else:
            self._handle = os.path.realpath(file.name)
        # `cp -p` can restore the time of the last write, so the last bytes are compared too.
        self._tail_start = file.seek(max(self._status.st_size - _TAIL_BYTES, 0))
        self._tail = file.read(_TAIL_BYTES)

    def check(self, data: mmap.mmap) -> None:
        then = self._status
        try:
            now = os.stat(self._handle)
        except OSError:  # deleted, and so out of any writer's reach
            return
        if os.path.samestat(now, then) and (
            (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            or (now.st_ctime_ns != then.st_ctime_ns and not self._has_its_tail(data))
        ):
            raise FormatError(f"{self._path!r} was overwritten after it was loaded; load it again")

    def _has_its_tail(self, data: mmap.mmap) -> bool:
        """A map of only a part of the file can't tell."""
        return len(data) != self._status.st_size or data[self._tail_start :] == self._tail


_watches: "weakref.WeakKeyDictionary[mmap.mmap, _Watch]" = weakref.WeakKeyDictionary()


def watch(data: mmap.mmap, file: BinaryIO) -> None:
    """Note the state of the open file behind a read-only map."""
    _watches[data] = _Watch(file)


def can_read_later(array: NDArray[Any]) -> bool:
    """Whether an array's bytes can't change unnoticed. This starts to watch an `np.memmap`."""
    *views, owner = _owners(array)
    if isinstance(owner, bytes):
        return not any(isinstance(view, np.ndarray) and view.flags.writeable for view in views)
    if not isinstance(owner, mmap.mmap):
        return False
    whole = views[-1]
    path = whole.filename if isinstance(whole, np.memmap) and whole.mode == "r" else None
    if path and owner not in _watches:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            watch(owner, file)
    return owner in _watches


def check_unchanged(data: object) -> None:
    """Raise FormatError if `data` is, or lies in, the map of a file that has been written to."""
    if (mapping := _watched_map(data)) is not None:
        _watches[mapping].check(mapping)


def release_pages(array: NDArray[Any] | None = None) -> None:
    """Drop an array's mapped pages from memory, or those of every map. The files keep the bytes."""
    if array is None:
        for reference in _watches.keyrefs():
            if (mapping := reference()) is not None:
                _release(mapping)
    elif array.size and (mapping := _watched_map(array)) is not None:
        base = np.frombuffer(mapping, np.uint8).ctypes.data
        low, high = np.lib.array_utils.byte_bounds(array)
        start = (low - base) // mmap.PAGESIZE * mmap.PAGESIZE
        _release(mapping, start, high - base - start)


def _release(mapping: mmap.mmap, *start_and_length: int) -> None:
    if hasattr(mmap, "MADV_DONTNEED") and not mapping.closed:
        with contextlib.suppress(OSError):  # locked pages can't be dropped, and need not be
            mapping.madvise(mmap.MADV_DONTNEED, *start_and_length)


def _watched_map(data: object) -> mmap.mmap | None:
    *_, owner = _owners(data)
    return owner if isinstance(owner, mmap.mmap) and owner in _watches else None


def _owners(data: object) -> Iterator[object]:
    """`data`, what it is a view of, and so on."""
    yield data
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
        yield data
