"""The decoder's pieces on a GPU, once their arguments are checked. They work in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gpu.context import Context
from ..gpu.copying import contiguous, copy
from ..gpu.tensor import Tensor
from ..gpu.transformer import rows
from ..gpu.transformer.attention import attend
from ..gpu.transformer.ring import Ring
from ..ops.arguments import native
from ..ops.operands import on_device
from ..ops.placement import Array, deliver


def rms_norm(context: Context, x: Array, weight: Array, eps: float) -> NDArray[Any]:
    def fill(x: Tensor, weight: Tensor, out: Tensor) -> None:
        rows.normalise(context, x, weight, None, eps, out)

    return _apply(context, fill, x.shape, x, weight)


def swiglu(context: Context, x: Array) -> NDArray[Any]:
    shape = *x.shape[:-1], x.shape[-1] // 2
    return _apply(context, lambda x, out: rows.gate(context, x, out), shape, x)


def rope(context: Context, x: Array, table: Array, interleaved: bool) -> NDArray[Any]:
    heads, size = x.shape[-2:]

    def fill(x: Tensor, table: Tensor, out: Tensor) -> None:
        rows.rotate(context, x, heads * size, heads, table, interleaved, out)

    return _apply(context, fill, x.shape, x, table)


def attention(
    context: Context, q: Array, k: Array, v: Array, ring: Ring, position: int, scale: float
) -> NDArray[Any]:
    tokens, heads, size = q.shape[-3:]

    def fill(*whole: Tensor) -> None:
        for first in range(0, tokens, ring.tokens):
            *inputs, place = (tensor[..., first : first + ring.tokens, :, :] for tensor in whole)
            queries, keys, values = (contiguous(context, part) for part in inputs)
            out = place if place.is_contiguous else context.empty(place.shape, np.float32)
            now, count = context.tensor(np.array([position + first], np.int64)), out.shape[-3]
            ring.append(context, keys, values, ring.heads * size, count, now)
            attend(context, queries, heads * size, count, ring, now, scale, out)
            if out is not place:
                copy(context, out, place)

    return _apply(context, fill, q.shape, q, k, v)


def empty(context: Context, like: Array) -> NDArray[Any]:
    return _apply(context, lambda *_: None, like.shape, like)


def copy_ring(context: Context, source: Ring, out: Ring) -> None:
    with context:
        for old, new in zip(source.arrays, out.arrays, strict=True):
            copy(context, old, new)


def _apply(
    context: Context, fill: Callable[..., None], shape: tuple[int, ...], *inputs: Array
) -> NDArray[Any]:
    """`fill(*inputs, out)`. The result has the first input's dtype, and lies where that does."""
    with context:
        out = context.empty(shape, np.float32)
        if out.size:
            fill(*(on_device(context, array, np.float32) for array in inputs), out)
        narrowed = contiguous(context, out, native(inputs[0].dtype))
        result: NDArray[Any] = deliver(context, narrowed, inputs[0])
        return result
