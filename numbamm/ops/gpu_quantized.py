"""The quantized operations on a GPU, once their arguments are checked."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..formats.panels import PANEL_ROWS
from ..gpu.batching import map_rows
from ..gpu.context import Context
from ..gpu.copying import contiguous, packed
from ..gpu.dense import finish
from ..gpu.quantized.product import Epilogue, Routing, multiply
from ..gpu.quantized.storage import DeviceStorage, Matrix
from ..gpu.simt import register_dtype
from ..gpu.tensor import Tensor
from . import placement
from .arguments import native
from .operands import on_device
from .placement import Array

if TYPE_CHECKING:
    from .array import QuantizedArray


def matrix_of(context: Context, q: "QuantizedArray") -> Matrix:
    """All of an array's rows, which are uploaded if they are on the host."""
    q = q._to_device(context)
    assert isinstance(q._storage, DeviceStorage)
    return Matrix(q._storage, q._first_row, q._rows, q.shape[-1])


def dequantize(context: Context, q: "QuantizedArray", dtype: np.dtype[Any]) -> Any:
    """The result lies where `q` does."""

    def decode(part: "QuantizedArray") -> Tensor:
        matrix_of(context, part).decode(context, floats := context.empty(part.shape, dtype))
        return floats

    with context:
        if q._device_id is not None:
            return placement.export(context, decode(q))
        out = np.empty((q._rows, q.shape[-1]), dtype)
        for rows, part in _parts(context, q, out.nbytes):
            context.read(decode(part), out[rows])
        return out.reshape(q.shape)


def qmatmul(
    context: Context,
    x: Array,
    q: "QuantizedArray",
    out: Array | None,
    bias: Array | None,
    scale: float,
    exact: bool,
) -> Array:
    """The result is `out` if that could be filled in place, and otherwise lies where `x` does."""
    width, columns = q.shape
    shape, dtype, rows = (*x.shape[:-1], width), native(x.dtype), math.prod(x.shape[:-1])
    with context:
        biases = None if bias is None else on_device(context, bias, register_dtype(dtype))
        if isinstance(x, Tensor):
            x = packed(context, x)
        result = _room_for(context, shape, x, out, biases)
        x_rows, result_rows = x.reshape((rows, columns)), result.reshape((rows, width))
        for chosen, part in _parts(context, q, 0):
            epilogue = Epilogue(scale, None if biases is None else biases[chosen])
            _fill(context, _step(context, part, epilogue, exact), x_rows, result_rows[:, chosen])
        return result


def gather_qmatmul(
    context: Context,
    x: Array,
    q: "QuantizedArray",
    routing: Routing,
    bias: Array | None,
    scale: float,
    exact: bool,
) -> Tensor:
    """A row for each slot. Of experts on the host, only those in use are uploaded."""
    with context:
        dtype, width = native(x.dtype), q.shape[1]
        if q._device_id is None:
            used, experts = np.unique(routing.experts, return_inverse=True)
            if len(used) < len(q) and not isinstance(bias, Tensor):
                q, bias = q[used], None if bias is None else bias[used]
                routing = routing._replace(experts=experts)
        biases = None if bias is None else on_device(context, bias, register_dtype(dtype))
        result = context.empty((len(routing.experts), width), dtype)
        matrix, epilogue = matrix_of(context, q)._replace(rows=width), Epilogue(scale, biases)
        x = on_device(context, x, dtype)
        multiply(context, x, matrix, result, epilogue, is_exact=exact, routing=routing)
        return result


def hand_over(context: Context, result: Array, x: Array, out: Array | None) -> Any:
    """Put the result in `out` or, if there is none, give it as an array where `x` lies."""
    with context:
        if out is None:
            return placement.deliver(context, result, x) if isinstance(result, Tensor) else result
        if isinstance(out, np.ndarray) and isinstance(result, np.ndarray):
            out[...] = result
        elif out is not result:
            placement.fill(context, out, context.tensor(result))
        return None


def _room_for(
    context: Context, shape: tuple[int, ...], x: Array, out: Array | None, bias: Tensor | None
) -> Array:
    if isinstance(x, np.ndarray):
        return np.empty(shape, native(x.dtype))
    inputs = [x] if bias is None else [x, bias]
    if isinstance(out, Tensor) and out.is_contiguous and not any(map(out.may_overlap, inputs)):
        return out
    return context.empty(shape, x.dtype)


def _parts(
    context: Context, q: "QuantizedArray", result_bytes: int
) -> Iterator[tuple[slice, "QuantizedArray"]]:
    """Runs of rows that fit the pool with their share of a result: all at once, if they can."""
    rows = step = max(q._rows, 1)
    if q._device_id is None and context.config.enable_memory_optimization:
        fitting = rows * (context.free_bytes() // 3) // max(q.nbytes + result_bytes, 1)
        step = rows if fitting >= rows else max(fitting // PANEL_ROWS, 1) * PANEL_ROWS
    for top in range(0, q._rows, step):
        shape = min(step, rows - top), q.shape[-1]
        yield slice(top, top + step), q._over(q._storage, shape, q._first_row + top)


def _step(
    context: Context, q: "QuantizedArray", epilogue: Epilogue, exact: bool
) -> Callable[[Tensor, Tensor], None]:
    matrix = matrix_of(context, q)

    def step(x: Tensor, out: Tensor) -> None:
        if context.fuses or epilogue == Epilogue():
            return multiply(context, x, matrix, out, epilogue, is_exact=exact)
        x = contiguous(context, x, register_dtype(x.dtype))
        sums = context.empty(out.shape, x.dtype)
        multiply(context, x, matrix, sums, Epilogue(), is_exact=exact)
        finish(context, sums, out, epilogue.scale, epilogue.bias)

    return step


def _fill(context: Context, step: Callable[[Tensor, Tensor], None], x: Array, out: Array) -> None:
    if isinstance(x, np.ndarray):
        assert isinstance(out, np.ndarray)
        map_rows(context, step, x, out)
    elif isinstance(out, Tensor) and out.is_contiguous:
        step(x, out)
    else:
        step(x, part := context.empty(out.shape, x.dtype))
        placement.fill(context, out, part)
