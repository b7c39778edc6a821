"""The bridge between `@njit` code and tiles."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import (
    lower_builtin,
    models,
    overload_method,
    register_model,
    type_callable,
)
from numpy.typing import DTypeLike

from ...codegen.values import Value, emitting_into, ir_type
from .lowering import JIT_OPTIONS, as_dtype, intrinsic_like
from .memory import ADDRESS, Pointer, address_of

_SCALARS = types.Number, types.Boolean


class PointerType(types.Type):
    def __init__(self, dtype: DTypeLike) -> None:
        self.element = np.dtype(dtype)
        super().__init__(f"Pointer({self.element.str}, {self.element.name})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        super().__init__(manager, pointer_type, ADDRESS)


def tile(body: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function on `Value`s and `Pointer`s callable from `@njit` code.

    The body is ordinary Python that runs at compile time and emits its operations in place. It may
    return nothing, a scalar, a pointer or a tuple of those; vectors stay within it.
    """

    def typer(_context: Any, *argument_types: Any) -> tuple[Any, Callable[..., Any]]:
        return _result_type(body, argument_types)(*argument_types), _lowering(body)

    return intrinsic_like(body, typer)


def numba_type_of(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.Tuple([numba_type_of(item) for item in result])
    return PointerType(result.dtype) if isinstance(result, Pointer) else from_dtype(result.dtype)


def _lowering(body: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        with emitting_into(builder):
            result = body(*map(_wrap, signature.args, arguments))
        if result is None:
            return context.get_dummy_value()
        if isinstance(result, tuple):
            return context.make_tuple(builder, signature.return_type, [item.ir for item in result])
        return result.ir

    return emit


def _wrap(numba_type: Any, value: ir.Value) -> Value | Pointer | np.dtype[Any]:
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.element)
    if isinstance(numba_type, types.DTypeSpec):
        return np.dtype(as_dtype(numba_type.dtype))
    return Value(value, as_dtype(numba_type))


def _result_type(body: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Numba needs the type before the code, so a tile that returns something gets a dry run."""
    if inspect.signature(body).return_annotation is None:
        return types.none
    inputs = [ir_type(as_dtype(t)) if isinstance(t, _SCALARS) else ADDRESS for t in argument_types]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), inputs), "dry_run")
    with emitting_into(ir.IRBuilder(function.append_basic_block())):
        return numba_type_of(body(*map(_wrap, argument_types, function.args)))


def _give_pointers(operation: Any, method: Callable[..., Any], *operands: Any) -> None:
    """Let `@njit` code apply an operator to a pointer. `overload` would compile it separately."""
    kinds = PointerType, *operands

    def typer(*argument_types: Any) -> Any:
        matches = all(map(isinstance, argument_types, kinds))
        return _result_type(method, argument_types) if matches else None

    typer.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    type_callable(operation)(lambda _context: typer)
    lower_builtin(operation, *kinds)(_lowering(method))


_give_pointers(operator.add, Pointer.__add__, types.Integer)
_give_pointers(operator.iadd, Pointer.__add__, types.Integer)
_give_pointers(operator.getitem, Pointer.__getitem__, types.Integer)
_give_pointers(operator.setitem, Pointer.__setitem__, types.Integer, types.Number)
_cast = tile(Pointer.cast)
as_address = tile(address_of)  # for `@njit` code


@overload_method(PointerType, "cast", strict=False, jit_options=JIT_OPTIONS)
def _cast_method(pointer: Any, dtype: Any) -> Callable[..., Any]:
    return lambda pointer, dtype: _cast(pointer, dtype)
