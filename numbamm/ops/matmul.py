"""The dense matrix product: NumPy's rules for shapes and dtypes, then a cached plan."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._arrays import BFLOAT16, FLOAT_DTYPES, REAL_DTYPES, Strided, contiguous_strides, native
from .._checks import real_number
from ..device.choice import CPU, blocks, can_fill, device_for
from ..device.host import has_dense_kernel, thread_count
from ..device.protocol import Device, Plan
from .arguments import Array, as_dtype, float_operand, operand, output
from .array import QuantizedArray, Transposed
from .matmul_rules import batch_shape, check_cast, may_overlap_itself, product_dtype
from .qmatmul import qmatmul, run_product

_DType: TypeAlias = np.dtype[Any]


class Product(NamedTuple):
    shape: tuple[int, ...]
    dtype: _DType
    plan: Plan | None  # None if it is empty or NumPy's, or if `out` needs a stand-in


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
        the buffer protocol or DLPack is read without a copy. One of them may be a `QuantizedArray`
        of shape (N, K), which stays packed. `x @ q.T` and `q @ v` are `qmatmul`. `g @ q` is the
        backward product, in which g stays in floats. The result has the other operand's dtype.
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
        dtype = native(as_dtype("matmul", "dtype", dtype))
    if scale is not None:
        scale = real_number("matmul", "scale", scale)
    device: Device = CPU
    first, second, target = a, b, None if out is None else output("matmul", out)
    if blocks or not type(a) is type(b) is np.ndarray or target is not out:
        if isinstance(b, Transposed):
            return qmatmul(_as_floats("a", a, dtype), b.T, out, scale=scale)
        if isinstance(b, QuantizedArray):
            return _times_quantized(_as_floats("a", a, dtype), b, out, scale)
        if isinstance(a, QuantizedArray):
            return _quantized_times(a, _as_floats("b", b, dtype), out, scale)
        device = device_for("matmul", a, b, out)
        first, second = operand("matmul", "a", a), operand("matmul", "b", b)
    return _multiply(device, first, second, target, out, dtype, scale)


def _multiply(
    device: Device, a: Any, b: Any, target: Any, out: Any, dtype: _DType | None, scale: float | None
) -> Any:
    """`target` is `out` as an operand."""
    room = None if target is None else (target.dtype, target.shape, target.strides)
    # Small products would take longer to plan than to run. A GPU must not be kept alive by that.
    find: Callable[..., Product] = _remembered if device is CPU else prepare
    shape, result_dtype, plan = find(
        *(device, a.dtype, a.shape, a.strides, b.dtype, b.shape, b.strides),
        *(room, dtype, scale, thread_count()),
    )
    if device is CPU and target is None:
        result = np.empty(shape, result_dtype)
        if plan is None:
            return _with_numpy(a, b, result_dtype, scale) if result.size else result
        plan(a, b, result)
        return result if shape else result[()]
    with device:
        if target is None:
            result = device.empty(shape, result_dtype, beside=a)
            if plan:
                plan(a, b, result)
            return result[()] if isinstance(result, np.ndarray) else device.deliver(result, a)
        if plan and can_fill(target, a, b):
            plan(a, b, target)
        else:
            product = _multiply(device, a, b, None, None, dtype, scale)
            device.fill(target, operand("matmul", "the result", product))
    return out


def _as_floats(name: str, value: Any, dtype: _DType | None) -> Array:
    """What a `QuantizedArray` is multiplied by."""
    if dtype is None:
        return float_operand("matmul", name, value)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"matmul: with a QuantizedArray, dtype must be a float dtype, got {dtype}")
    array = operand("matmul", name, value)
    check_cast(name, array.dtype, dtype)
    with device_for("matmul", array) as device:
        return device.contiguous(array, dtype)


def _times_quantized(g: Array, q: QuantizedArray, out: Any, scale: float | None) -> Any:
    """`g @ q`, the backward product."""
    if q.ndim != 2 or g.shape[-1:] != q.shape[:1]:
        raise ValueError(
            f"matmul: g @ q takes shapes (..., N) and (N, K), got {g.shape} and {q.shape};"
            " a layer's own product is x @ q.T"
        )
    device = device_for("matmul", g, out, resident=q)
    factor = 1.0 if scale is None else scale

    def multiply(g: Array, result: Array) -> None:
        if g.size:
            device.backward(q._matrix, g.size // len(q), result.dtype, factor)(g, result)
        else:
            device.fill(result, np.array(0.0 * factor))

    return run_product("matmul", device, multiply, g, None, (*g.shape[:-1], q.shape[1]), out)


def _quantized_times(q: QuantizedArray, v: Array, out: Any, scale: float | None) -> Any:
    """`q @ v`, which is `qmatmul` of v's columns."""
    if q.ndim != 2 or v.shape[-2:][:1] != q.shape[1:]:
        raise ValueError(
            f"matmul: q @ v takes (N, K) and (K,) or (..., K, M), got {q.shape} and {v.shape}"
        )
    if v.ndim == 1:
        return qmatmul(v, q, out, scale=scale)
    if out is None:
        return qmatmul(v.swapaxes(-1, -2), q, scale=scale).swapaxes(-1, -2)
    target = output("matmul", out, (*v.shape[:-2], len(q), v.shape[-1]))
    qmatmul(v.swapaxes(-1, -2), q, target.swapaxes(-1, -2), scale=scale)
    return out


def _with_numpy(a: NDArray[Any], b: NDArray[Any], dtype: _DType, scale: float | None) -> Any:
    """For the dtypes that have no kernel."""
    if dtype == BFLOAT16:  # NumPy has no such loop
        return _with_numpy(a, b, np.dtype(np.float32), scale).astype(dtype)
    result = np.matmul(a, b, dtype=dtype, casting="unsafe")
    if scale is not None:
        result *= scale
    return result


def prepare(
    device: Device,
    a_dtype: _DType,
    a_shape: tuple[int, ...],
    a_strides: tuple[int, ...],
    b_dtype: _DType,
    b_shape: tuple[int, ...],
    b_strides: tuple[int, ...],
    out: Strided | None,
    dtype: _DType | None,
    scale: float | None,
    _threads: int,
) -> Product:
    """The checks, and all that follows from the layouts."""
    result = product_dtype(a_dtype, b_dtype, dtype)
    rows, columns = a_shape[-2:-1], b_shape[-1:] if len(b_shape) > 1 else ()
    shape = *batch_shape(a_shape, b_shape), *rows, *columns
    if scale is not None and result.kind in "biu":
        raise TypeError(f"matmul: scale needs a float result, got {result}; pass dtype=np.float32")
    if out is None:
        out = result, shape, contiguous_strides(shape, result.itemsize)
    elif out[1] != shape:
        raise ValueError(f"matmul: out must have shape {shape}, got {out[1]}")
    check_cast("the result", result, out[0])
    if device is CPU:
        dtypes = a_dtype, b_dtype, result, out[0]
        has_kernel = result.kind != "b" and all(map(has_dense_kernel, dtypes))
    else:
        has_kernel = out[0] == result
        for given in a_dtype, b_dtype, result:
            if native(given) not in REAL_DTYPES:
                raise TypeError(f"matmul: the GPU multiplies real numbers and bools, got {given}")
    if not has_kernel or 0 in shape or may_overlap_itself(out):
        return Product(shape, result, None)
    matrices = (
        _as_matrices((a_dtype, a_shape, a_strides), has_rows=bool(rows), has_columns=True),
        _as_matrices((b_dtype, b_shape, b_strides), has_rows=True, has_columns=bool(columns)),
        _as_matrices(out, has_rows=bool(rows), has_columns=bool(columns)),
    )
    with device:
        plan = device.matmul(*matrices, result, 1.0 if scale is None else scale)
    return Product(shape, result, plan)


# By type too, since dtypes "l" and "q" are equal but give different scalars.
_remembered = functools.lru_cache(1024, typed=True)(prepare)


def _as_matrices(layout: Strided, *, has_rows: bool, has_columns: bool) -> Strided:
    dtype, shape, strides = layout
    if not has_columns:
        shape, strides = (*shape, 1), (*strides, 0)
    if not has_rows:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    return dtype, shape, strides
