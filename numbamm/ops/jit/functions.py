"""Each function allocates its result, and then runs the plan that an eager call would.

The first call of each shape is that eager call, so the checks and their errors are the same.
"""

import operator
import zlib
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload
from numpy.typing import NDArray

from ..._arrays import FLOAT_DTYPES, native
from ...device.choice import CPU
from ...device.host import as_dtype, native_call, thread_count
from ...device.protocol import Plan
from .. import arguments
from ..array import dequantize
from ..matmul import matmul, prepare
from ..matmul_rules import product_dtype
from ..qmatmul import qmatmul
from ..top_k import MODES, check_selection, top_k
from .array import QuantizedType, is_array, locate
from .overloads import annotated

# ruff: noqa: RUF005  (Numba joins tuples only with `+`)

_OPTIONAL_ARRAY = types.Array | types.NoneType
_DTYPE, _DTYPE_WORDS = types.DTypeSpec | types.StringLiteral, "a NumPy dtype or a constant string"
_OPTIONAL_REAL = types.Float | types.Integer | types.NoneType


def _site(*facts: Any) -> int:
    """A key's first word, for all that is known when a call is compiled."""
    text = repr(facts).encode()
    return zlib.crc32(text) << 31 ^ zlib.adler32(text)


def _is_given(kind: Any) -> bool:
    return not (kind is None or isinstance(kind, types.NoneType | types.Omitted))


def _require(call: str, name: str, kind: Any, wanted: Any, what: str) -> None:
    """An argument that is left out comes as its default value, or as `Omitted`."""
    if not isinstance(kind, wanted) and kind is not None and not isinstance(kind, types.Omitted):
        raise TypeError(f"{call}: in @njit code, {name} must be {what}, got {kind}")


def _as_array(call: str, name: str, kind: Any) -> Any:
    """An operand's array type. A number counts as an array with no axis, as it does in Python."""
    if isinstance(kind, types.Number | types.Boolean):
        return types.Array(types.unliteral(kind), 0, "C")
    _require(call, name, kind, types.Array, "an array")
    return kind


def _as_floats(call: str, name: str, kind: Any) -> Any:
    """The array type of what a `QuantizedArray` is multiplied by."""
    array = _as_array(call, name, kind)
    _require(call, name, array.dtype, types.Float, "float32 or float64")
    return array


def _require_quantized(call: str, q: Any) -> None:
    if not is_array(q):
        raise TypeError(f"{call}: q must be a QuantizedArray, got {q}")


@njit
def _address(array: Any) -> int:
    return 0 if array is None else np.int64(array.ctypes.data)  # type: ignore[return-value]


@njit
def _bits(scale: Any) -> int:
    return np.float64(1.0 if scale is None else scale).view(np.int64)  # type: ignore[return-value]


@njit
def _overlap(a: Any, b: Any) -> int:
    (low, high), (other_low, other_high) = _bounds(a), _bounds(b)
    return np.int64(low < other_high and other_low < high)  # type: ignore[return-value]


@njit
def _bounds(array: Any) -> tuple[int, int]:
    low = high = _address(array)
    lengths, strides = array.shape + (1,), array.strides + (0,)
    for axis in range(array.ndim):
        span = (lengths[axis] - 1) * strides[axis]
        low, high = low + min(span, 0), high + max(span, 0)
    return low, high + array.itemsize


def _result(out: Any, shape: Any, dtype: Any) -> Any:
    """`out` or, if that is None, a new array. Whether `out` fits is left to the eager call."""


@overload(_result)
@annotated
def _out_or_new(out: Any, shape: Any, dtype: Any) -> Any:
    if _is_given(out):
        return lambda out, shape, dtype: out
    return lambda out, shape, dtype: np.empty(shape, dtype)


def _is_plain(x: NDArray[Any], out: NDArray[Any]) -> bool:
    """Whether one plan does all of a product."""
    return bool(x.size and out.size and out.flags.c_contiguous) and not np.may_share_memory(x, out)


@native_call
def _eager_qmatmul(
    x: NDArray[Any], q: Any, out: NDArray[Any], bias: Any, scale: Any, exact: bool
) -> Plan | None:
    qmatmul(x, q, out, bias=bias, scale=scale, exact=exact)
    if not _is_plain(x, out):
        return None
    rows, factor = out.size // len(q), 1.0 if scale is None else float(scale)
    return CPU.linear(
        q._matrix, rows, x.dtype, scale=factor, exact=exact, has_bias=bias is not None
    )


@overload(qmatmul)
@annotated
def _qmatmul(
    x: Any, q: Any, out: Any = None, bias: Any = None, scale: Any = None, exact: Any = False
) -> Any:
    _require_quantized("qmatmul", q)
    x = _as_floats("qmatmul", "x", x)
    bias = _as_array("qmatmul", "bias", bias) if _is_given(bias) else bias
    _require("qmatmul", "out", out, _OPTIONAL_ARRAY, "an array")
    _require("qmatmul", "scale", scale, _OPTIONAL_REAL, "a real number")
    _require("qmatmul", "exact", exact, types.Boolean | bool, "True or False")
    if not x.ndim:
        raise ValueError("qmatmul: x must have shape (..., K), got ()")
    if _is_given(bias) and not isinstance(bias.dtype, types.Float | types.Integer):
        raise TypeError(f"qmatmul: bias must hold real numbers, got {bias.dtype}")
    if _is_given(bias) and bias.ndim != 1:
        raise ValueError(f"qmatmul: bias must have shape (N,), got {bias.ndim} axes")
    site = _site("qmatmul", x, q, out, bias)

    def implementation(
        x: Any, q: Any, out: Any = None, bias: Any = None, scale: Any = None, exact: Any = False
    ) -> Any:
        rows, (kind, weights) = np.ascontiguousarray(x), locate(q)
        result = _result(out, x.shape[:-1] + q.shape[:1], x.dtype)
        offsets = None if bias is None else bias.astype(np.float64)
        biases = (0,) if bias is None else bias.shape
        options = _bits(scale), np.int64(exact), _overlap(rows, result)
        key = (site,) + kind + q.shape + x.shape + result.shape + result.strides + biases + options
        addresses = weights + (_address(rows), _address(offsets), _address(result))
        _eager_qmatmul(key, addresses, (rows, q, result, offsets, scale, exact))
        return result

    return implementation


@native_call
def _eager_dequantize(q: Any, out: NDArray[Any]) -> Plan | None:
    out[...] = dequantize(q, out.dtype)
    return CPU.dequantize(q._matrix, out.dtype) if out.size else None


@overload(dequantize, prefer_literal=True)
@annotated
def _dequantize(q: Any, dtype: Any = np.float32) -> Any:
    _require_quantized("dequantize", q)
    _require("dequantize", "dtype", dtype, _DTYPE | type, _DTYPE_WORDS)
    if isinstance(dtype, types.StringLiteral):
        arguments.float_dtype("dequantize", dtype.literal_value)
    site = _site("dequantize", q, dtype)

    def implementation(q: Any, dtype: Any = np.float32) -> Any:
        out, (kind, weights) = np.empty(q.shape, dtype), locate(q)
        _eager_dequantize((site,) + kind + q.shape, weights + (_address(out),), (q, out))
        return out

    return implementation


@native_call
def _eager_matmul(
    a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], dtype: str, scale: Any
) -> Plan | None:
    chosen = np.dtype(dtype) if dtype else None
    matmul(a, b, out, dtype=chosen, scale=scale)
    if np.may_share_memory(out, a) or np.may_share_memory(out, b):
        return None
    layouts = a.dtype, a.shape, a.strides, b.dtype, b.shape, b.strides
    room, factor = (out.dtype, out.shape, out.strides), None if scale is None else float(scale)
    return prepare(CPU, *layouts, room, chosen, factor, thread_count()).plan


@overload(matmul, prefer_literal=True)
@annotated
def _matmul(a: Any, b: Any, out: Any = None, dtype: Any = None, scale: Any = None) -> Any:
    _require("matmul", "dtype", dtype, _DTYPE | types.NoneType, _DTYPE_WORDS)
    _require("matmul", "scale", scale, _OPTIONAL_REAL, "a real number")
    _require("matmul", "out", out, _OPTIONAL_ARRAY, "an array")
    is_quantized = isinstance(b, QuantizedType) and not _is_given(dtype)
    if is_quantized:
        a = _as_floats("matmul", "a", a)
    elif is_array(a) and not _is_given(dtype):
        b = _as_floats("matmul", "b", b)
    else:
        a, b = _as_array("matmul", "a", a), _as_array("matmul", "b", b)
    if not (a.ndim and b.ndim):
        raise ValueError("matmul: a and b need at least one axis")
    if is_array(a):
        return _times_columns(b, out)
    if is_quantized and b.is_transposed:
        return lambda a, b, out=None, dtype=None, scale=None: qmatmul(a, b.T, out, scale=scale)
    if is_quantized:
        return _backward(_site("backward", a, b, out))
    asked = _named_dtype(dtype) if _is_given(dtype) else None
    result_dtype = product_dtype(as_dtype(a.dtype), as_dtype(b.dtype), asked)
    site, name = _site("matmul", a, b, out, dtype, scale), "" if asked is None else asked.name

    def into(a: Any, b: Any, out: Any, scale: Any) -> Any:
        layouts = a.shape + a.strides + b.shape + b.strides + out.shape + out.strides
        key = (site, _bits(scale), _overlap(out, a) | _overlap(out, b)) + layouts
        _eager_matmul(key, (_address(a), _address(b), _address(out)), (a, b, out, name, scale))
        return out

    fill = njit(into)
    if _is_given(out):
        return lambda a, b, out=None, dtype=None, scale=None: fill(a, b, out, scale)
    if a.ndim == b.ndim == 1:
        return lambda a, b, out=None, dtype=None, scale=None: fill(
            a, b, np.empty((), result_dtype), scale
        )[()]

    def implementation(
        a: Any, b: Any, out: Any = None, dtype: Any = None, scale: Any = None
    ) -> Any:
        shape = _broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
        return fill(a, b, np.empty(shape, result_dtype), scale)

    return implementation


def _named_dtype(kind: Any) -> np.dtype[Any]:
    if isinstance(kind, types.StringLiteral):
        return native(arguments.as_dtype("matmul", "dtype", kind.literal_value))
    return np.dtype(as_dtype(kind.dtype))


def _times_columns(v: Any, out: Any) -> Any:
    """`q @ v`."""
    if v.ndim == 1:
        return lambda a, b, out=None, dtype=None, scale=None: qmatmul(b, a, out, scale=scale)
    if not _is_given(out):
        return lambda a, b, out=None, dtype=None, scale=None: np.swapaxes(
            qmatmul(np.swapaxes(b, -1, -2), a, scale=scale), -1, -2
        )

    def into(a: Any, b: Any, out: Any = None, dtype: Any = None, scale: Any = None) -> Any:
        qmatmul(np.swapaxes(b, -1, -2), a, np.swapaxes(out, -1, -2), scale=scale)
        return out

    return into


@native_call
def _eager_backward(g: NDArray[Any], q: Any, out: NDArray[Any], scale: Any) -> Plan | None:
    matmul(g, q, out, scale=scale)
    factor = 1.0 if scale is None else float(scale)
    return CPU.backward(q._matrix, g.size // len(q), g.dtype, factor) if _is_plain(g, out) else None


def _backward(site: int) -> Any:
    def implementation(
        a: Any, b: Any, out: Any = None, dtype: Any = None, scale: Any = None
    ) -> Any:
        rows, (kind, weights) = np.ascontiguousarray(a), locate(b)
        result = _result(out, a.shape[:-1] + b.shape[-1:], a.dtype)
        options = _bits(scale), _overlap(rows, result)
        key = (site,) + kind + b.shape + a.shape + result.shape + result.strides + options
        _eager_backward(key, weights + (_address(rows), _address(result)), (rows, b, result, scale))
        return result

    return implementation


def _broadcast(first: Any, second: Any) -> Any:
    """Two shapes as one. Whether they do broadcast is left to the eager call."""


@overload(_broadcast)
@annotated
def _broadcast_shapes(first: Any, second: Any) -> Any:
    if not (len(first) and len(second)):
        return lambda first, second: first + second
    return lambda first, second: (
        _broadcast(first[:-1], second[:-1]) + (second[-1] if first[-1] == 1 else first[-1],)
    )


@overload(operator.matmul)
@annotated
def _quantized_product(a: Any, b: Any) -> Any:
    return (lambda a, b: matmul(a, b)) if is_array(a) or isinstance(b, QuantizedType) else None


@native_call
def _eager_top_k(
    a: NDArray[Any], k: int, axis: int, mode: Any, sort: bool, values: Any, indices: Any
) -> Plan | None:
    check_selection(a.shape, k, axis, mode)
    values[...], indices[...] = top_k(a, k, mode=mode, sorted=sort)
    has_plan = values.size and (a.dtype.kind in "iub" or a.dtype in FLOAT_DTYPES)
    return CPU.top_k((a.dtype, a.shape, a.strides), k, mode, sort) if has_plan else None


@overload(top_k, prefer_literal=True)
@annotated
def _top_k(a: Any, k: Any, axis: Any = -1, mode: Any = "largest", sorted: Any = True) -> Any:
    a = _as_array("top_k", "a", a)
    _require("top_k", "k", k, types.Integer, "an integer")
    _require("top_k", "axis", axis, types.Integer | types.NoneType | int, "an integer")
    _require("top_k", "mode", mode, types.StringLiteral | types.UnicodeType | str, "a string")
    _require("top_k", "sorted", sorted, types.Boolean | bool, "True or False")
    site = _site("top_k", a, isinstance(axis, types.NoneType))
    known = getattr(mode, "literal_value", getattr(mode, "value", mode))
    # Comparing strings takes seconds to compile, so a constant is looked up now.
    constant = MODES.index(known) if known in MODES else -1
    code = njit((lambda _: constant) if isinstance(known, str) else _mode_code)

    def along_last(rows: Any, k: Any, axis: Any, mode: Any, sort: Any) -> Any:
        """`axis` is -1, unless it is out of range."""
        shape = rows.shape[:-1] + (min(max(np.int64(k), 0), rows.shape[-1]),)
        values, indices = np.empty(shape, rows.dtype), np.empty(shape, np.int64)
        key = (site, np.int64(k), axis, code(mode), np.int64(sort)) + rows.shape + rows.strides
        addresses = _address(rows), _address(values), _address(indices)
        _eager_top_k(key, addresses, (rows, k, axis, mode, sort, values, indices))
        return values, indices

    select = njit(along_last)
    if isinstance(axis, types.NoneType):
        return lambda a, k, axis=-1, mode="largest", sorted=True: select(
            np.asarray(a).ravel(), k, -1, mode, sorted
        )
    if not a.ndim:
        raise np.exceptions.AxisError("top_k: a has no axis")
    if not isinstance(axis, types.Integer) or getattr(axis, "literal_value", None) == -1:
        return lambda a, k, axis=-1, mode="largest", sorted=True: select(a, k, -1, mode, sorted)

    def implementation(
        a: Any, k: Any, axis: Any = -1, mode: Any = "largest", sorted: Any = True
    ) -> Any:
        is_valid = -a.ndim <= axis < a.ndim
        rows = np.swapaxes(a, axis if is_valid else -1, -1)
        values, indices = select(rows, k, -1 if is_valid else np.int64(axis), mode, sorted)
        return np.swapaxes(values, axis, -1).copy(), np.swapaxes(indices, axis, -1).copy()

    return implementation


def _mode_code(mode: str) -> int:
    for code, name in enumerate(MODES):
        if mode == name:
            return code
    return -1
