"""The dense product on a GPU, for operands on either side of the bus."""

from typing import Any, NamedTuple

import numpy as np

from ..gpu import dense
from ..gpu.batching import map_rows
from ..gpu.context import Context
from ..gpu.copying import contiguous
from ..gpu.tensor import Tensor
from . import placement
from .arguments import native
from .matmul_rules import batch_shape, check_cast, may_overlap_itself, product_dtype, refuse_scale
from .placement import Array


def matmul_on_gpu(
    context: Context, a: Any, b: Any, out: Any, dtype: np.dtype[Any] | None, scale: float | None
) -> Any:
    a, b = placement.operand("matmul", "a", a), placement.operand("matmul", "b", b)
    dtype = product_dtype(a.dtype, b.dtype, dtype)
    for given in a.dtype, b.dtype, dtype:
        if native(given) not in placement.DEVICE_DTYPES:
            raise TypeError(f"matmul: the GPU multiplies real numbers and bools, got {given}")
    if scale is not None and dtype.kind in "biu":
        refuse_scale(dtype)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    shape = *batch_shape(a.shape, b.shape), *rows, *columns
    target = None if out is None else placement.output("matmul", out, shape)
    if target is not None:
        check_cast("the result", dtype, target.dtype)
        if isinstance(target, Tensor) and target.dtype not in placement.DEVICE_DTYPES:
            raise TypeError(f"matmul: on the GPU, out must be real, got {target.dtype}")

    with context:
        result = target
        if result is None or not _can_fill(result, dtype, a, b):
            result = empty_beside(context, a if target is None else target, shape, dtype)
        a, b = (_cast(context, operand, dtype) for operand in (a, b))
        matrices = result if columns else result[..., None]
        multiply(
            context,
            a if rows else a[None],
            b if columns else b[:, None],
            matrices if rows else matrices[..., None, :],
            1.0 if scale is None else scale,
        )
        if target is None:
            return placement.export(context, result) if isinstance(result, Tensor) else result[()]
        if result is target:
            return out
        if isinstance(result, Tensor):
            placement.fill(context, target, result)
        elif isinstance(target, np.ndarray):
            np.copyto(target, result, casting="unsafe")
        return out


def empty_beside(context: Context, like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return context.empty(shape, dtype) if isinstance(like, Tensor) else np.empty(shape, dtype)


def multiply(
    context: Context,
    a: Array,
    b: Array,
    out: Array,
    scale: float,
    bias: Array | None = None,
    exact: bool = False,
) -> None:
    """`out = scale * (a @ b) + bias`, for stacks of matrices that have been checked."""
    exact = exact or dense.is_too_small_to_narrow(context, a.shape, out.shape[-1])
    if out.size:
        biases = None if bias is None else context.tensor(bias)
        _Product(a, b, out, biases).run(context, scale, exact)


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
            dense.multiply(context, rows, b, result, scale=scale, bias=self.bias, exact=exact)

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


def _can_fill(out: Array, dtype: np.dtype[Any], *operands: Array) -> bool:
    if out.dtype != dtype or may_overlap_itself((out.dtype, out.shape, out.strides)):
        return False
    if isinstance(out, Tensor):
        return not any(isinstance(x, Tensor) and out.may_overlap(x) for x in operands)
    return not any(isinstance(x, np.ndarray) and np.may_share_memory(out, x) for x in operands)
