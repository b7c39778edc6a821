"""What a layer does with dense weights on a GPU. It has checked the arrays, of either kind."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gpu.context import Context
from ..gpu.copying import contiguous, copy, take_rows
from ..gpu.tensor import Tensor
from . import placement
from .gpu_matmul import empty_beside, multiply
from .placement import Array

_CALL = "Linear"


def project(
    x: Any,
    weight: Any,
    bias: Any,
    dtype: np.dtype[Any],
    scale: float | None = None,
    exact: bool = False,
) -> NDArray[Any]:
    """`scale * (x @ weight.T) + bias`, rounded once."""
    context, (x, weight, bias) = _locate(x, weight, bias)
    with context:
        rows = _as_matrix(context, x)
        out = empty_beside(context, x, (len(rows), len(weight)), dtype)
        multiply(context, rows, weight.T, out, 1.0 if scale is None else scale, bias, exact)
        return _result(context, out.reshape((*x.shape[:-1], len(weight))))


def project_experts(
    x: Any, indices: NDArray[np.intp], weight: Any, bias: Any, exact: bool
) -> NDArray[Any]:
    """For `x` on the device. Slots are sorted by expert, multiplied, and put back in order."""
    context, (x, weight, bias) = _locate(x, weight, bias)
    order, width = np.argsort(indices, axis=None, kind="stable"), weight.shape[1]
    experts, starts = np.unique(indices.ravel()[order], return_index=True)
    with context:
        matrix = _as_matrix(context, x)
        rows = take_rows(context, matrix, order * len(matrix) // max(indices.size, 1), x.dtype)
        out, bounds = context.empty((indices.size, width), x.dtype), [*starts.tolist(), None]
        for expert, slots in zip(experts.tolist(), map(slice, bounds, bounds[1:]), strict=True):
            offsets = None if bias is None else bias[expert]
            multiply(context, rows[slots], weight[expert].T, out[slots], 1.0, offsets, exact)
        in_order = take_rows(context, out, np.argsort(order), x.dtype)
        return _result(context, in_order.reshape((*indices.shape, width)))


def rows_of(weight: Any, rows: NDArray[np.intp], dtype: np.dtype[Any]) -> NDArray[Any]:
    context, (weight,) = _locate(weight)
    with context:
        chosen = take_rows(context, weight, rows.ravel(), dtype)
        return _result(context, chosen.reshape((*rows.shape, weight.shape[1])))


def converted(array: Any, dtype: np.dtype[Any], addend: Any = None) -> NDArray[Any]:
    """A new device array. Any addend is first added to the old one, in place."""
    context, (array, addend) = _locate(array, addend)
    with context:
        if addend is not None:
            copy(context, context.tensor(addend), array, adds=True)
        copy(context, array, out := context.empty(array.shape, dtype))
        return _result(context, out)


def _locate(*arrays: Any) -> tuple[Context, list[Any]]:
    context = placement.context_for(_CALL, *arrays)
    assert context
    return context, [a if a is None else placement.operand(_CALL, "an array", a) for a in arrays]


def _as_matrix(context: Context, x: Any) -> Any:
    if x.ndim == 2:
        return x
    whole = contiguous(context, x) if isinstance(x, Tensor) else x
    return whole.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _result(context: Context, array: Array) -> NDArray[Any]:
    return placement.export(context, array) if isinstance(array, Tensor) else array
