"""Host memory for buffers."""

import math
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

from ..codegen.values import builder
from .simd import Pointer, tile
from .simd.memory import ADDRESS

CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line, and take no memory until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def named_words(name: str, words: NDArray[np.int64]) -> Any:
    """A tile that points to an array. It goes by name, so that users can cache their functions."""
    llvm.add_symbol(name, words.ctypes.data)

    @tile
    def pointer() -> Pointer:
        module = builder().module
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(64), name)
        return Pointer(builder().bitcast(symbol, ADDRESS), np.int64)

    return pointer
