"""The dense matrix product: NumPy's rules for shapes and dtypes, then a cached plan."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..cpu import dense, pool
from ..cpu.plan import Plan
from . import gpu_linear, placement
from .arguments import BFLOAT16, FLOAT_DTYPES, as_array, check_out, native, real_number
from .array import QuantizedArray, Transposed
from .gpu_matmul import matmul_on_gpu
from .matmul_rules import (
    ArrayLayout,
    batch_shape,
    check_cast,
    may_overlap_itself,
    product_dtype,
    refuse_scale,
)
from .qmatmul import qmatmul

_DType: TypeAlias = np.dtype[Any]


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    dtype: _DType
    takes_scale: bool
    product: Plan | None  # None if it is empty or NumPy's, or if `out` needs a stand-in


def matmul(
    a: ArrayLike,
    b: ArrayLike | Transposed,
    /,
    out: NDArray[Any] | None = None,
    *,
    dtype: DTypeLike | None = None,
    scale: float | None = None,
) -> Any:
    """`scale * (a @ b)`, by the rules of `numpy.matmul`, and fast in every real dtype.

    float16 and bfloat16 are summed in float32 and rounded once. Integers are exact, and wrap as
    in NumPy. Operands are read where they lie, whatever their strides and byte order. CuPy
    arrays, and any call inside `with Gpu()`, run on the GPU.

    Parameters
    ----------
    a, b : array_like
        Vectors, matrices, or stacks of matrices that broadcast. Anything that offers `__array__`,
        the buffer protocol or DLPack is read without a copy. `b` may be `q.T` for a
        `QuantizedArray`, which makes this `qmatmul(a, q)`.
    out : ndarray, optional
        Where to put the result. It has the result's shape, and may overlap `a` or `b`.
    dtype : dtype, optional
        The dtype of the result, to which the operands are cast; by default, their common dtype.
        Ask for int32 to keep the whole of an int8 product.
    scale : float, optional
        Multiplies the sums before they are rounded to a float result.

    Returns
    -------
    ndarray
        `out` if it was given; a scalar for two vectors.

    Examples
    --------
    >>> import numpy as np
    >>> import numbamm as nmm
    >>> x = np.full((2, 4096), 8, np.float16)
    >>> nmm.matmul(x, x.T, scale=1 / 4096)  # the sums are too large for float16
    array([[64., 64.],
           [64., 64.]], dtype=float16)
    >>> codes = np.full(1041, 127, np.int8)
    >>> nmm.matmul(codes, codes, dtype=np.int32)
    np.int32(16790289)
    """
    if dtype is not None:
        dtype = _as_dtype(dtype)
    if scale is not None:
        scale = real_number("matmul", "scale", scale)
    are_plain = type(a) is type(b) is np.ndarray and (out is None or type(out) is np.ndarray)
    if placement.blocks or not are_plain:
        if isinstance(b, Transposed):
            return _times_quantized(a, b.T, out, dtype, scale)
        if isinstance(b, QuantizedArray):
            raise TypeError("matmul: a QuantizedArray q has shape (N, K); write matmul(x, q.T)")
        if context := placement.context_for("matmul", a, b, out):
            return matmul_on_gpu(context, a, b, out, dtype, scale)
        a, b = as_array("matmul", "a", a), as_array("matmul", "b", b)
    if TYPE_CHECKING:
        assert isinstance(a, np.ndarray)
        assert isinstance(b, np.ndarray)

    shape, result_dtype, takes_scale, product = _plan(
        (a.dtype, a.shape, a.strides),
        (b.dtype, b.shape, b.strides),
        (out.dtype, out.shape, out.strides) if isinstance(out, np.ndarray) else None,
        dtype,
        1.0 if scale is None else scale,
        pool.thread_count(),
    )
    if scale is not None and not takes_scale:
        refuse_scale(result_dtype)
    if out is None:
        result = np.empty(shape, result_dtype)
        if product is None:
            return _with_numpy(a, b, result_dtype, scale) if result.size else result
    else:
        check_out("matmul", out, shape)
        if product is None or np.may_share_memory(out, a) or np.may_share_memory(out, b):
            np.copyto(out, matmul(a, b, dtype=dtype, scale=scale), casting="unsafe")
            return out
        result = out

    product(a, b, None, result)
    return result if shape or out is not None else result[()]


def _times_quantized(
    x: Any, q: QuantizedArray, out: Any, dtype: _DType | None, scale: float | None
) -> Any:
    array = placement.operand("matmul", "a", x)
    if dtype is not None:
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"matmul: with q.T, dtype must be a float dtype, got {dtype}")
        check_cast("a", array.dtype, dtype)
        on_host = isinstance(array, np.ndarray)
        x = np.asarray(array, dtype) if on_host else gpu_linear.converted(x, dtype)
    return qmatmul(x, q, out, scale=scale)


def _with_numpy(a: NDArray[Any], b: NDArray[Any], dtype: _DType, scale: float | None) -> Any:
    """For the dtypes that have no kernel."""
    if dtype == BFLOAT16:  # NumPy has no such loop
        return _with_numpy(a, b, np.dtype(np.float32), scale).astype(dtype)
    result = np.matmul(a, b, dtype=dtype, casting="unsafe")
    if scale is not None:
        result *= scale
    return result


@functools.lru_cache(maxsize=1024)
def _plan(
    a: ArrayLayout,
    b: ArrayLayout,
    out: ArrayLayout | None,
    dtype: _DType | None,
    scale: float,
    threads: int,
) -> _Plan:
    """All that follows from the layouts. Small products would take longer to plan than to run."""
    (a_dtype, a_shape, _), (b_dtype, b_shape, _) = a, b
    result, has_kernel = _arithmetic(a_dtype, b_dtype, dtype)
    batch = batch_shape(a_shape, b_shape)
    rows, columns = a_shape[-2:-1], b_shape[-1:] if len(b_shape) > 1 else ()
    shape = *batch, *rows, *columns
    if out is None:
        out = result, shape, _contiguous_strides(shape, result.itemsize)
    else:
        if out[0] != result:
            check_cast("the result", result, out[0])
        has_kernel &= out[1] == shape and dense.is_supported(out[0]) and not may_overlap_itself(out)

    product = None
    if has_kernel and 0 not in shape:
        layouts = (
            _as_matrices(a, has_rows=bool(rows), has_columns=True),
            _as_matrices(b, has_rows=True, has_columns=bool(columns)),
            _as_matrices(out, has_rows=bool(rows), has_columns=bool(columns)),
        )
        product = dense.plan_matmul(*layouts, result, scale, False, threads)
    return _Plan(shape, result, result.kind not in "biu", product)


def _as_matrices(layout: ArrayLayout, *, has_rows: bool, has_columns: bool) -> ArrayLayout:
    dtype, shape, strides = layout
    if not has_columns:
        shape, strides = (*shape, 1), (*strides, 0)
    if not has_rows:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    return dtype, shape, strides


def _contiguous_strides(shape: tuple[int, ...], stride: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))


def _as_dtype(dtype: Any) -> _DType:
    try:
        chosen: _DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(f"matmul: dtype must be a NumPy dtype, got {dtype!r}") from None
    return native(chosen)


@functools.lru_cache(maxsize=1024)
def _arithmetic(a: _DType, b: _DType, asked: _DType | None) -> tuple[_DType, bool]:
    """The result's dtype, and whether kernels compute it."""
    result = product_dtype(a, b, asked)
    return result, result.kind != "b" and all(map(dense.is_supported, (a, b, result)))
