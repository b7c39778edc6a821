"""The dense product, for operands on either side of the bus."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import native
from ..batching import map_rows
from ..context import Context
from ..copying import contiguous
from ..tensor import Array, Tensor
from .driver import is_too_small_to_narrow, multiply


def plan_matmul(
    context: Context, layouts: tuple[Any, ...], dtype: np.dtype[Any], scale: float
) -> Callable[[Array, Array, Array], None]:
    """`layouts` has the dtype, shape and strides of `a`, of `b` and of the result, in `dtype`."""

    def plan(*arrays: Array) -> None:
        a, b, out = (
            array.strided(shape, strides) if isinstance(array, Tensor) else array.reshape(shape)
            for array, (_, shape, strides) in zip(arrays, layouts, strict=True)
        )
        multiply_anywhere(context, _cast(context, a, dtype), _cast(context, b, dtype), out, scale)

    return plan


def multiply_anywhere(
    context: Context,
    a: Array,
    b: Array,
    out: Array,
    scale: float,
    bias: Tensor | None = None,
    exact: bool = False,
) -> None:
    """`out = scale * (a @ b) + bias`, for stacks of matrices that have been checked."""
    exact = exact or is_too_small_to_narrow(context, a.shape, out.shape[-1])
    if out.size:
        _Product(a, b, out, bias).run(context, scale, exact)


class _Product(NamedTuple):
    a: Array
    b: Array
    out: Array
    bias: Tensor | None

    def run(self, context: Context, scale: float, exact: bool) -> None:
        """Whole if it fits, and otherwise in halves, each of which sends less from the host."""
        can_stream = context.config.enable_memory_optimization and not context.is_recording
        halves = self._halves() if can_stream else []
        # Weights that nearly fill the pool would leave room only for tiny batches.
        crowds = (
            halves and isinstance(self.b, np.ndarray) and 2 * self.b.nbytes > context.free_bytes()
        )
        if not crowds:
            try:
                return self._run_whole(context, scale, exact)
            except MemoryError:
                if not halves:
                    raise
        for half in halves:
            half.run(context, scale, exact)

    def _run_whole(self, context: Context, scale: float, exact: bool) -> None:
        a, b, out = self.a, _send(context, self.b), self.out

        def step(rows: Tensor, result: Tensor) -> None:
            multiply(context, rows, b, result, scale=scale, bias=self.bias, exact=exact)

        if isinstance(out, Tensor):
            step(_send(context, a), out)
        elif isinstance(a, np.ndarray) and b.ndim == 2:
            map_rows(context, step, a, out)
        else:
            result = context.empty(out.shape, out.dtype)
            step(_send(context, a), result)
            context.read(result, out)

    def _halves(self) -> list["_Product"]:
        """Along the first axis of a stack, or else the side that shrinks the host arrays."""
        a, b, out, bias = self
        on_host = [x.nbytes if isinstance(x, np.ndarray) else 0 for x in (a, b, out)]
        if not any(on_host):
            return []
        if out.ndim > 2 and len(out) == 1:
            a, b = (x[0] if x.ndim == out.ndim else x for x in (a, b))
            return [_Product(a, b, out[0], bias)]
        if out.ndim > 2:
            return [
                _Product(_part(a, half, out.ndim), _part(b, half, out.ndim), out[half], bias)
                for half in _halves_of(len(out))
            ]
        rows, columns = out.shape
        if columns > 1 and (on_host[1] >= on_host[0] or rows == 1 or on_host[2]):
            return [
                _Product(a, b[:, half], out[:, half], None if bias is None else bias[half])
                for half in _halves_of(columns)
            ]
        return [_Product(a[half], b, out[half], bias) for half in _halves_of(rows) if rows > 1]


def _halves_of(length: int) -> tuple[slice, slice]:
    return slice(length // 2), slice(length // 2, None)


def _part(stack: Array, half: slice, axes: int) -> Array:
    return stack[half] if stack.ndim == axes and len(stack) > 1 else stack


def _send(context: Context, matrices: Array) -> Tensor:
    """A transposed matrix is sent as it lies."""
    if isinstance(matrices, np.ndarray) and abs(matrices.strides[-1]) > abs(matrices.strides[-2]):
        return context.tensor(matrices.mT).mT
    return context.tensor(matrices)


def _cast(context: Context, operand: Array, dtype: np.dtype[Any]) -> Array:
    """Only a cast that rounds needs a copy: kernels widen by themselves, and integers wrap."""
    old = native(operand.dtype)
    if dtype.kind in "biu" or old == dtype or old.itemsize < dtype.itemsize:
        return operand
    if isinstance(operand, Tensor):
        return contiguous(context, operand, dtype)
    with np.errstate(all="ignore"):  # as in the kernels, overflow is a quiet infinity
        return operand.astype(dtype)
