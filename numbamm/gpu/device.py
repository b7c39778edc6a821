"""`Device` on a GPU. Buffers are tensors, plans launch kernels, and a program is a CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._arrays import FLOAT32, Strided
from .._integers import ceildiv
from ..formats.matrix import Quantized
from . import copying
from .context import Context
from .dense import streaming as dense
from .dense.experts import multiply_experts
from .quantized import repeats, storage
from .quantized.product import Epilogue, multiply
from .quantized.storage import DeviceStorage
from .quantized.streaming import decode_anywhere, multiply_anywhere, multiply_backward
from .routing import Routing
from .selection import driver as selection
from .selection import feedback, sampling
from .simt import register_dtype
from .tensor import Array, Tensor
from .transformer import attention, rows
from .transformer.ring import Rings

Plan: TypeAlias = Callable[..., None]


def _planned(driver: Callable[..., None]) -> Callable[..., Plan]:
    """A method whose plan calls `driver(context, *the method's arguments, *the buffers)`."""

    def prepare(self: "GpuDevice", *sizes: Any, **options: Any) -> Plan:
        return functools.partial(driver, self, *sizes, **options)

    return prepare


class GpuDevice(Context):
    """Kernels' drivers see only its `Context`, so that they lie below it."""

    def empty(self, shape: Any, dtype: DTypeLike, beside: Any = None) -> Any:
        if isinstance(beside, np.ndarray):
            return np.empty(shape, dtype)
        return Context.empty(self, shape, dtype)

    def put(self, array: Any, dtype: DTypeLike) -> Tensor:
        return self.tensor(self.contiguous(array, dtype))

    def contiguous(self, array: Any, dtype: DTypeLike) -> Array:
        if isinstance(array, Tensor):
            return copying.contiguous(self, array, dtype)
        with np.errstate(all="ignore"):  # as in the kernels, overflow is a quiet infinity
            return np.asarray(array, dtype, order="C")

    def read(self, tensor: Tensor, out: NDArray[Any] | None = None) -> NDArray[Any]:
        return Context.read(self, copying.packed(self, tensor), out)

    def deliver(self, array: Any, like: Any) -> Any:
        if isinstance(like, np.ndarray):
            return self.read(array) if isinstance(array, Tensor) else array
        return self.cuda.export(self.tensor(array))

    def matrix(self, weight: Any) -> Any:
        if isinstance(weight, Quantized):
            return storage.uploaded(self, weight)
        return self.tensor(weight)

    def stack(self, weights: Any, count: int) -> Any:
        if isinstance(weights, Quantized | Tensor | np.ndarray):
            return self.matrix(weights)
        if isinstance(weights[0], Quantized):
            return self.matrix(storage.joined(weights))
        stack: Tensor = self.empty((count, *weights[0].shape), weights[0].dtype)
        for number, matrix in enumerate(weights):
            self.fill(stack[number], matrix)
        return stack

    def bias(self, array: Any, dtype: np.dtype[Any] = FLOAT32) -> Tensor:
        return self.put(array, register_dtype(dtype))

    def rings(
        self, count: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> Rings:
        return Rings(self, count, heads, head_size, length, dtype, tokens)

    def program(self, steps: Sequence[Any]) -> Callable[[], None]:
        def run() -> None:
            for plan, buffers in steps:
                self.recycle_scratch()
                plan(*buffers)

        return self.record(run)

    def matmul(
        self, a: Strided, b: Strided, out: Strided, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        return dense.plan_matmul(self, (a, b, out), dtype, scale)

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
        def quantized(x: Any, bias: Tensor | None, out: Any) -> None:
            epilogue, (kept, _, width, depth) = Epilogue(bias, scale, add), matrix
            if self.fuses and type(x) is type(out) is Tensor and type(kept) is DeviceStorage:
                return multiply(self, x, matrix, out, epilogue, exact)
            x, out = x.reshape((rows, depth)), out.reshape((rows, width))
            multiply_anywhere(self, x, matrix, out, epilogue, exact)

        def floats(x: Any, bias: Tensor | None, out: Any) -> None:
            (width, depth), size = matrix.shape, dtype.itemsize
            x = x.strided((rows, depth), (hop * size, size)) if hop else x.reshape((rows, depth))
            out = out.reshape((rows, width))
            result = self.scratch(out.shape, dtype) if add else out
            dense.multiply_anywhere(self, x, matrix.T, result, scale, bias, exact)
            if add:
                self.fill(out, result, add=True)

        return quantized if isinstance(matrix, Quantized) else floats

    def backward(
        self, matrix: Quantized, rows: int, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        def plan(g: Array, out: Array) -> None:
            g, out = g.reshape((rows, matrix.rows)), out.reshape((rows, matrix.columns))
            multiply_backward(self, g, matrix, out, scale)

        return plan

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
        is_quantized = isinstance(stack, Quantized)
        width, depth = (stack.rows // count, stack.columns) if is_quantized else stack.shape[1:]
        is_resident = isinstance(stack.storage if is_quantized else stack, DeviceStorage | Tensor)
        per_expert = ceildiv(rows, count if used is None else len(used))

        def plan(x: Any, indices: Any, bias: Tensor | None, out: Any) -> None:
            weights, experts = stack, count
            if not (is_resident or used is None or len(used) == count):
                # Only those in use are uploaded, so they are numbered afresh.
                weights = storage.some_experts(stack, width, used) if is_quantized else stack[used]
                indices, experts = np.searchsorted(used, indices), len(used)
                if bias is not None:
                    whole, bias = bias, self.empty((experts, width), bias.dtype)
                    copying.take_rows(self, whole, bias, self.tensor(used), 1, False)
            routing = Routing(self.tensor(indices), experts, share, per_expert)
            given, weights = self.tensor(x).reshape((rows // share, depth)), self.matrix(weights)
            result = out if isinstance(out, Tensor) else self.empty(out.shape, dtype)
            if is_quantized:
                epilogue = Epilogue(bias, scale)
                multiply(self, given, weights.part(0, width), result, epilogue, exact, routing)
            else:
                results = result.reshape((rows, width))
                multiply_experts(self, given, weights, results, routing, scale, bias, exact)
            if result is not out:
                self.fill(out, result)

        return plan

    def dequantize(self, matrix: Quantized, dtype: np.dtype[Any]) -> Plan:
        return lambda out: decode_anywhere(self, matrix, out.reshape(matrix.shape))

    def take(
        self,
        table: Any,
        rows: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> Plan:
        take = storage.decode if isinstance(table, Quantized) else copying.take_rows
        return lambda indices, out: take(self, table, out, indices, scale, add)

    def top_k(self, a: Strided, k: int, mode: str, sort: bool, *, nan_first: bool = False) -> Plan:
        return functools.partial(selection.select, self, mode, sort, nan_first)

    fill = copying.fill
    repeated_product = repeats.product
    accumulate = _planned(feedback.accumulate)
    settle = _planned(feedback.settle)
    sample = _planned(sampling.sample)
    route = _planned(sampling.route)
    norm = _planned(rows.normalise)
    activate = _planned(rows.activate)
    gate = _planned(rows.gate)
    mix = _planned(rows.mix)
    rotate = _planned(rows.rotate)
    attention = _planned(attention.attend)
