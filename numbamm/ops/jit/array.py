"""`QuantizedArray` as a Numba type: a header that says where its panels are, and a run of rows."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    overload,
    overload_attribute,
    register_model,
    typeof_impl,
    unbox,
)
from numpy.typing import NDArray

from ...formats.panels import PANEL_ROWS
from ..array import QuantizedArray, Transposed
from .overloads import annotated

# The header's words. Arrays of one kind share their plans.
KIND, PANELS, PANEL_BYTES, ORDER = range(4)
_HEADER = types.Array(types.int64, 1, "C")


class QuantizedType(types.Type):
    """The format is no part of the type, so a function is compiled once for all of them."""

    def __init__(self, ndim: int, is_transposed: bool = False) -> None:
        self.ndim, self.is_transposed = ndim, is_transposed
        self.fields = types.Tuple((_HEADER, types.int64, types.UniTuple(types.int64, ndim)))
        super().__init__(f"QuantizedArray({ndim}d){'.T' * is_transposed}")


_type = functools.cache(QuantizedType)


@register_model(QuantizedType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: QuantizedType) -> None:
        super().__init__(manager, kind, [*zip(_FIELDS, kind.fields, strict=True)])


_FIELDS = "header", "first_row", "shape"  # rows count from the header's first panel
for _field in _FIELDS:
    make_attribute_wrapper(QuantizedType, _field, f"_{_field}")


class _Owner(np.ndarray[Any, Any]):
    """The memory of a header, which keeps the array's storage alive for as long as it lives."""

    storage: Any
    origin: int  # the storage's row at which the first panel begins


def _fields_of(
    value: QuantizedArray | Transposed,
) -> tuple[NDArray[np.int64], int, tuple[int, ...]]:
    q = value.T if isinstance(value, Transposed) else value
    if q._device_id is not None:
        raise TypeError(f"{q!r} is on a GPU, where an @njit function can't read it")
    if q._header is None:
        (layout, panels, skipped, _, _), order = q._matrix.panel_rows(), q._storage.order
        kind = id(layout) + (order is not None)  # layouts live for ever
        owner = _Owner(4, np.int64)
        owner[:3] = kind, panels.ctypes.data, panels.shape[1] * panels.itemsize
        owner[ORDER] = 0 if order is None else order.ctypes.data
        owner.storage, owner.origin = q._storage, q._first_row - skipped
        q._header = owner.view(np.ndarray)
    return q._header, q._first_row % PANEL_ROWS, q.shape


def _array_of(fields: tuple[Any, int, tuple[int, ...]], is_transposed: bool) -> Any:
    header, first_row, shape = fields
    q = QuantizedArray._over(header.base.storage, shape, header.base.origin + first_row)
    return q.T if is_transposed else q


@typeof_impl.register(QuantizedArray)
def _type_of_array(q: QuantizedArray, _context: Any) -> Any:
    return _type(q.ndim, False)


@typeof_impl.register(Transposed)
def _type_of_transposed(transposed: Transposed, _context: Any) -> Any:
    return _type(transposed.T.ndim, True)


@unbox(QuantizedType)
def _unbox(kind: QuantizedType, value: Any, c: Any) -> Any:
    fields = _call_python(c, _fields_of, value)
    failed = c.builder.icmp_unsigned("==", fields, fields.type(None))
    before = c.builder.block
    with c.builder.if_then(c.builder.not_(failed)):
        unboxed = _rebuilt(c.context, c.builder, kind, c.unbox(kind.fields, fields).value)
        c.pyapi.decref(fields)
        after = c.builder.block
    result = c.builder.phi(unboxed.type)
    result.add_incoming(unboxed.type(None), before)
    result.add_incoming(unboxed, after)
    return NativeValue(result, is_error=failed)


@box(QuantizedType)
def _box(kind: QuantizedType, value: Any, c: Any) -> Any:
    fields = c.box(kind.fields, _rebuilt(c.context, c.builder, kind.fields, value))
    flag = c.pyapi.bool_from_bool(c.context.get_constant(types.boolean, kind.is_transposed))
    result = _call_python(c, _array_of, fields, flag)
    c.pyapi.decref(fields)
    c.pyapi.decref(flag)
    return result


def _call_python(c: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    callee = c.pyapi.unserialize(c.pyapi.serialize_object(function))
    result = c.pyapi.call_function_objargs(callee, arguments)
    c.pyapi.decref(callee)
    return result


def _rebuilt(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The three fields of one struct as another."""
    result = context.get_constant_undef(kind)
    for place in range(len(_FIELDS)):
        result = builder.insert_value(result, builder.extract_value(value, place), place)
    return result


def _constructor(is_transposed: bool) -> Any:
    @intrinsic
    def construct(_context: Any, header: Any, first_row: Any, shape: Any) -> Any:
        kind = _type(len(shape), is_transposed)

        def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            context.nrt.incref(builder, _HEADER, values[0])
            return _rebuilt(
                context, builder, kind, context.make_tuple(builder, kind.fields, values)
            )

        return kind(*kind.fields), emit

    return construct


_array, _transposed = _constructor(False), _constructor(True)


@overload_attribute(QuantizedType, "T")
@annotated
def _transpose(q: QuantizedType) -> Any:
    construct = _array if q.is_transposed else _transposed
    return lambda q: construct(q._header, q._first_row, q._shape)


@overload_attribute(QuantizedType, "shape")
@annotated
def _shape(q: QuantizedType) -> Any:
    return (lambda q: q._shape[::-1]) if q.is_transposed else (lambda q: q._shape)


@overload_attribute(QuantizedType, "ndim")
@annotated
def _ndim(q: QuantizedType) -> Any:
    return lambda q: len(q._shape)


@overload(len)
@annotated
def _length(q: Any) -> Any:
    return (lambda q: q._shape[0]) if is_array(q) else None


@overload(operator.getitem)
@annotated
def _index(q: Any, key: Any) -> Any:
    """An integer, or a run of neighbouring rows, along the first axis. Neither copies."""
    if not is_array(q) or q.ndim < 2:
        return None

    def item(q: Any, key: Any) -> Any:
        index, length = np.int64(key), q._shape[0]
        if not -length <= index < length:
            raise IndexError("index is out of bounds for axis 0 of a QuantizedArray")
        first = q._first_row + (index + length * (index < 0)) * _product(q._shape[1:-1] + (1,))  # noqa: RUF005
        return _array(q._header, first, q._shape[1:])

    def run(q: Any, key: Any) -> Any:
        start, stop, step = key.indices(q._shape[0])
        if step != 1:
            raise IndexError("in @njit code, a slice of a QuantizedArray must have a step of 1")
        first = q._first_row + start * _product(q._shape[1:-1] + (1,))  # noqa: RUF005
        return _array(q._header, first, (max(stop - start, 0),) + q._shape[1:])  # noqa: RUF005

    if isinstance(key, types.Integer):
        return item
    return run if isinstance(key, types.SliceType) else None


def is_array(kind: Any) -> bool:
    return isinstance(kind, QuantizedType) and not kind.is_transposed


@njit
def _product(lengths: Any) -> int:
    product = 1
    for length in lengths:
        product *= length
    return product


@njit
def locate(q: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """What a plan depends on besides the shape, and the addresses of the panels and their order."""
    header, (panel, skipped) = q._header, divmod(q._first_row, PANEL_ROWS)
    return (header[KIND], skipped), (header[PANELS] + panel * header[PANEL_BYTES], header[ORDER])
