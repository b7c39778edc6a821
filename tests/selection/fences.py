import ctypes
import mmap
import os

import numpy as np
import pytest

needs_mprotect = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def fenced(dtype, size=1 << 17):
    """An array of `size` bytes, between pages that can't be read."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
    for start in 0, 2 * size:
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
    return memory[size : 2 * size].view(dtype)
