"""`Device` on the CPU. Buffers are NumPy arrays, and a program is one plan of all its jobs."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._arrays import FLOAT16, FLOAT32, Strided
from .._memory import aligned_zeros
from ..formats.matrix import Quantized
from ..formats.storage import Storage
from . import dense
from .copies import plan_conversion
from .dequantize import plan_dequantize
from .experts import Stack, plan_experts, plan_mixing, plan_routing
from .plan import Plan, arguments
from .pool import thread_count
from .qmatmul import Product, plan_product
from .repack import pack_rows
from .selection.feedback import plan_accumulation, plan_settling
from .selection.rows import plan_top_k
from .take import plan_quantized_take, plan_take
from .transformer.activations import plan_activation, plan_gate
from .transformer.attention import plan_attention
from .transformer.draw import plan_sampling
from .transformer.ring import Rings
from .transformer.rows import plan_norm, plan_rotation

Storage.packer = pack_rows  # `formats` lies below the kernels, so it is handed this one
_SLOW_CASTS = (FLOAT16, FLOAT32), (FLOAT32, FLOAT16)  # NumPy makes these an element at a time


class _Experts:
    """Matrices by number, and their table for the last way of multiplying that was asked for."""

    def __init__(self, matrices: dict[int, Any]) -> None:
        self.matrices = matrices
        self.last: tuple[object, Stack] | None = None


class CpuDevice:
    id: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = FLOAT32) -> NDArray[Any]:
        return aligned_zeros(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, beside: Any = None) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def put(self, array: Any, dtype: DTypeLike) -> Any:
        if array.dtype is dtype or array.dtype == dtype:
            return array if array.flags.c_contiguous else array.copy()
        if (array.dtype, dtype) in _SLOW_CASTS and array.flags.c_contiguous:
            out = np.empty(array.shape, dtype)
            plan_conversion(out.size, array.dtype, out.dtype)(array, out)
            return out
        with np.errstate(all="ignore"):
            return array.astype(dtype, order="C")

    contiguous = put

    def write(self, buffer: NDArray[Any], values: NDArray[Any]) -> None:
        buffer[...] = values.reshape(buffer.shape)

    def read(self, buffer: NDArray[Any]) -> NDArray[Any]:
        return buffer.copy()

    def fill(self, out: Any, array: Any, *, add: bool = False) -> None:
        with np.errstate(all="ignore"):
            if add:
                out += array
            else:
                np.copyto(out, array, casting="unsafe")

    def deliver(self, array: Any, like: Any) -> Any:
        return array

    def matrix(self, weight: NDArray[Any] | Quantized) -> Any:
        return weight if isinstance(weight, Quantized) else dense.pack(weight)

    def stack(self, weights: Any, count: int) -> _Experts:
        return _Experts({n: self.matrix(_expert(weights, count, n)) for n in range(count)})

    def bias(self, array: Any, dtype: np.dtype[Any] = FLOAT32) -> NDArray[np.float64]:
        return np.array(array, np.float64, order="C")

    rings = Rings

    def program(self, steps: Sequence[Any]) -> Plan:
        jobs = [job for plan, buffers in steps for job in plan.on(*buffers)]
        return Plan(jobs, max(plan.work_bytes for plan, _ in steps)).with_own_workspace()

    def matmul(
        self, a: Strided, b: Strided, out: Strided, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        return dense.plan_matmul(a, b, out, dtype, scale, False, thread_count())

    def linear(
        self,
        matrix: Any,
        rows: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        exact: bool = False,
        has_bias: bool = False,
        add: bool = False,
        hop: int | None = None,
    ) -> Plan:
        threads = thread_count()
        if isinstance(matrix, Quantized):
            layout, panels, skipped, width, columns = matrix.panel_rows()
            product = Product(layout, dtype, rows, skipped, width, columns, scale, add, threads)
            order = matrix.storage.order
            return plan_product(product, exact, order is not None).given(panels, order)
        if isinstance(matrix, np.ndarray):
            weight = matrix.dtype, matrix.shape, matrix.strides
            return _plan_unpacked(weight, rows, dtype, scale, has_bias, threads).given(matrix)
        return dense.plan_packed(matrix, rows, hop or matrix.shape[1], add, threads)

    def backward(
        self, matrix: Quantized, rows: int, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        (layout, panels, skipped, _, _), order = matrix.panel_rows(), matrix.storage.order
        weights = layout, skipped, matrix.shape, order is not None
        plan = dense.plan_backward(*weights, rows, dtype, scale, thread_count())
        return plan.given(panels, order)

    def experts(
        self,
        stack: Any,
        count: int,
        rows: int,
        share: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        exact: bool = False,
        has_bias: bool = False,
        used: NDArray[np.intp] | None = None,
    ) -> Plan:
        if not isinstance(stack, _Experts):
            chosen = range(count) if used is None else used.tolist()
            stack = _Experts({n: _expert(stack, count, n) for n in chosen})
        last, key = stack.last, (dtype, scale, exact, has_bias)
        if last is None or last[0] != key:
            product = functools.partial(
                self.linear, dtype=dtype, scale=scale, exact=exact, has_bias=has_bias
            )
            stack.last = last = key, Stack(stack.matrices, count, product)
        most = rows // share if used is None else rows + 1 - len(used)
        return plan_experts(last[1], rows, share, most, dtype.itemsize)

    def dequantize(self, matrix: Quantized, dtype: np.dtype[Any]) -> Plan:
        (layout, panels, *sizes), order = matrix.panel_rows(), matrix.storage.order
        return plan_dequantize(layout, *sizes, dtype).given(panels, order)

    def take(
        self,
        table: Any,
        rows: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> Plan:
        result = rows, table.shape[1], dtype, scale, add
        if not isinstance(table, Quantized):
            return plan_take(table.dtype, *result).given(table)
        (layout, panels, skipped, _, _), order = table.panel_rows(), table.storage.order
        return plan_quantized_take(layout, skipped, order is not None, *result).given(panels, order)

    def top_k(self, a: Strided, k: int, mode: str, sort: bool, *, nan_first: bool = False) -> Plan:
        return plan_top_k(*a, k, mode, sort, nan_first, thread_count())

    def norm(self, rows: int, width: int, eps: float, *, add: bool = False) -> Plan:
        return plan_norm(rows, width, eps, add)

    accumulate = staticmethod(plan_accumulation)
    settle = staticmethod(plan_settling)
    sample = staticmethod(plan_sampling)
    route = staticmethod(plan_routing)
    activate = staticmethod(plan_activation)
    gate = staticmethod(plan_gate)
    mix = staticmethod(plan_mixing)
    rotate = staticmethod(plan_rotation)

    def attention(
        self,
        sequences: int,
        tokens: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: np.dtype[Any],
        *,
        pitches: tuple[int, int, int],
        scale: float,
        longest: int,
        eps: float = 0.0,
        interleaved: bool = False,
    ) -> Plan:
        sizes = sequences, tokens, heads, kv_heads, head_size
        return plan_attention(
            *sizes, dtype, pitches, scale, longest, eps, interleaved, thread_count()
        )


def _expert(weights: Any, count: int, expert: int) -> Any:
    if not isinstance(weights, Quantized):
        return weights[expert]
    rows = weights.rows // count
    return weights.part(expert * rows, rows)


@functools.lru_cache(1024)
def _plan_unpacked(
    weight: Strided, rows: int, dtype: np.dtype[Any], scale: float, has_bias: bool, threads: int
) -> Plan:
    """A plan of (weight, x, bias, out), for float weights as they lie."""
    stored, (width, columns), strides = weight
    sums = np.dtype(np.float64 if 8 in (stored.itemsize, dtype.itemsize) else np.float32)
    a, out = ((dtype, (rows, n), (n * dtype.itemsize, dtype.itemsize)) for n in (columns, width))
    b, result = (stored, (columns, width), strides[::-1]), dtype if stored == dtype else sums
    plan = dense.plan_matmul(a, b, out, result, scale, has_bias, threads)
    matrix, x, bias, target = arguments(4)
    return Plan(plan.on(x, matrix, target, bias), plan.work_bytes)
