"""Memory for new residuals. A step writes them beside the old ones, so that it can fail cleanly."""

import ctypes
import functools
import mmap
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._memory import HUGE_PAGE, aligned_bytes

_LEAST_BYTES = 4 << 20  # NumPy asks for huge pages from here on, and only those are cheap to lend


class Spares:
    """Recycles large arrays, since fresh pages must be cleared, which takes a third of a step.

    An array's memory is reused only once nothing refers to it. Until then the system may take the
    pages back if it runs short, so spares crowd out nothing.
    """

    def __init__(self) -> None:
        # By size: each buffer, and the array that was last made over it.
        self._buffers: dict[int, list[tuple[NDArray[np.uint8], weakref.ref[Any]]]]
        self._buffers = defaultdict(list)

    def empty(self, shape: tuple[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = shape[0] * dtype.itemsize
        if nbytes < _LEAST_BYTES or not hasattr(mmap, "MADV_FREE"):
            return np.empty(shape, dtype)
        buffers = self._buffers[nbytes]
        unused = next((n for n, (_, array) in enumerate(buffers) if array() is None), None)
        buffer = aligned_bytes(nbytes, HUGE_PAGE) if unused is None else buffers.pop(unused)[0]
        array = np.frombuffer(buffer.data, dtype)  # through a memoryview, so its views refer to it
        advice = buffer.ctypes.data, nbytes - nbytes % mmap.PAGESIZE, mmap.MADV_FREE
        buffers.append((buffer, weakref.ref(array, functools.partial(_madvise(), *advice))))
        return array


@functools.cache
def _madvise() -> Any:
    """C's, as a weak reference's callback: it ignores the reference.

    A callback in Python could swallow Ctrl-C, or let another thread reuse the buffer first.
    """
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.py_object
    return ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)(("madvise", ctypes.CDLL(None)))
