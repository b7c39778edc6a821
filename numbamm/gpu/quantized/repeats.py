"""A short way for an eager product whose operands are all in place on the device.

Checking, choosing a kernel and packing its arguments take longer than a small product runs. So the
launches are kept for each shape, and a later call only writes its own addresses into them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16, FLOAT32
from ..._integers import round_up
from ...formats.matrix import Quantized
from ..context import Context
from ..copying import ALIGNMENT
from ..cuda import Function
from ..tensor import Tensor, adopt, is_device_array
from .product import Epilogue, multiply
from .storage import DeviceStorage

_DTYPES = frozenset({FLOAT32, FLOAT16, BFLOAT16})
_SCRATCH_ALIGNMENT = 256
_MOST_SHAPES = 64  # that are kept for one array
_MOST_ROWS = 256  # past this, the kernels take far longer than Python does


class _Launch(NamedTuple):
    function: Function
    grid: tuple[int, ...]
    arguments: bytes
    addresses: list[tuple[int, int, int]]  # which argument, which buffer, and how far into it


class _Repeat(NamedTuple):
    launches: list[_Launch]
    scratch_bytes: int


def product(
    context: Context, x: Any, matrix: Quantized, out: Any, bias: Any, scale: Any, exact: Any
) -> Any:
    """`qmatmul` of a user's own arguments, or None unless they are plainly right as they are."""
    storage, _, width, depth = matrix
    if not (is_device_array(x) and type(storage) is DeviceStorage and type(exact) is bool):
        return None
    dtype, leading = x.dtype, x.shape[:-1]
    shape, rows = (*leading, width), math.prod(leading)
    if not (
        dtype in _DTYPES
        and 0 < rows <= _MOST_ROWS
        and width * depth
        and (scale is None or (type(scale) is float and scale))  # 0.0 and -0.0 would be one key
        and context.fuses
        and not context.is_recording
        and (start := _address(x, (*leading, depth), dtype))
        and (offsets := bias is None or _address(bias, (width,), FLOAT32))
        and (out is None or (_address(out, shape, dtype) and not _overlaps(out, x, bias)))
    ):
        return None
    with context:
        result = out
        if out is None:
            memory = context.pool.allocate(rows * width * dtype.itemsize)
            result = context.cuda.array(shape, dtype, memory)
        key = matrix[1:], rows, dtype, bias is None, scale, exact
        if (repeat := storage.repeats.get(key)) is None:
            if len(storage.repeats) >= _MOST_SHAPES:
                storage.repeats.clear()
            buffers = [array if array is None else adopt(array) for array in (x, result, bias)]
            repeat = storage.repeats[key] = _learn(context, matrix, scale or 1.0, exact, *buffers)
        scratch = context.pool.allocate(repeat.scratch_bytes) if repeat.scratch_bytes else None
        bases = start, result.data.ptr, offsets, scratch.ptr if scratch else 0
        for function, grid, arguments, addresses in repeat.launches:
            words = memoryview(packed := bytearray(arguments)).cast("Q")
            for place, buffer, offset in addresses:
                words[place] = bases[buffer] + offset
            function(grid, packed)
    return result


def _address(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """That of a contiguous and aligned device array of this shape and dtype, or else 0."""
    if is_device_array(array) and array.shape == shape and array.dtype == dtype:
        address: int = array.data.ptr
        return address if array.flags.c_contiguous and not address % ALIGNMENT else 0
    return 0


def _overlaps(out: Any, *arrays: Any) -> bool:
    start, size = out.data.ptr, out.nbytes
    return any(a is not None and -a.nbytes < a.data.ptr - start < size for a in arrays)


def _learn(context: Context, matrix: Quantized, scale: float, exact: bool, *given: Any) -> _Repeat:
    """Record the product. It passes each buffer whole, so they are told apart by identity."""
    x, out, bias = given

    def run() -> None:
        multiply(context, x, matrix, out, Epilogue(bias, scale), exact)

    storage, launches, size = matrix.storage, [], 0
    kept = {id(tensor) for tensor in (storage.panels, storage.multipliers, storage.device_order)}
    places = {id(tensor): (buffer, 0) for buffer, tensor in enumerate(given)}
    for work in context.list_work(run):
        addresses = []
        for place, argument in enumerate(work.touches):
            if isinstance(argument, Tensor) and id(argument) not in kept:
                if id(argument) not in places:
                    places[id(argument)] = len(given), size
                    size += round_up(argument.nbytes, _SCRATCH_ALIGNMENT)
                addresses.append((place, *places[id(argument)]))
        grid, arguments = work.enqueue.args
        launches.append(_Launch(work.enqueue.func, grid, arguments, addresses))
    return _Repeat(launches, size)
