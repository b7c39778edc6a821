"""The bridge between `@njit` code and tiles."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, overload_method, register_model
from numba.np.numpy_support import as_dtype, from_dtype
from numpy.typing import DTypeLike

from .memory import ADDRESS, Pointer
from .values import Value, emitting_into, ir_type

# Kernels are saved as bare machine code, so they must neither allocate nor raise.
JIT_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SCALARS = types.Number, types.Boolean


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """`@njit`, for a function that kernels call."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: Callable[..., Any] = njit(function, nogil=True, **options, **JIT_OPTIONS)
    return compiled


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
        def emit(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Any:
            with emitting_into(builder):
                result = body(*map(_wrap, argument_types, arguments))
            return context.get_dummy_value() if result is None else _unwrap(builder, result)

        return _result_type(body, argument_types)(*argument_types), emit

    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = ["_context", *inspect.signature(body).parameters]
    signature = inspect.Signature([inspect.Parameter(name, positional) for name in names])
    typer.__signature__ = signature  # type: ignore[attr-defined]
    typer.__name__ = body.__name__
    compiled: Callable[..., Any] = intrinsic(typer)
    return compiled


def _wrap(numba_type: Any, value: ir.Value) -> Value | Pointer | np.dtype[Any]:
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.element)
    if isinstance(numba_type, types.DTypeSpec):
        return np.dtype(as_dtype(numba_type.dtype))
    return Value(value, as_dtype(numba_type))


def _unwrap(builder: ir.IRBuilder, result: Any) -> ir.Value:
    if not isinstance(result, tuple):
        return result.ir
    items = [item.ir for item in result]
    alike = isinstance(_numba_type(result), types.UniTuple)
    return cgutils.pack_array(builder, items) if alike else cgutils.pack_struct(builder, items)


def _numba_type(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.Tuple([_numba_type(item) for item in result])
    return PointerType(result.dtype) if isinstance(result, Pointer) else from_dtype(result.dtype)


def _result_type(body: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Numba needs the type before the code, so a tile that returns something gets a dry run."""
    if inspect.signature(body).return_annotation is None:
        return types.none
    inputs = [ir_type(as_dtype(t)) if isinstance(t, _SCALARS) else ADDRESS for t in argument_types]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), inputs), "dry_run")
    with emitting_into(ir.IRBuilder(function.append_basic_block())):
        return _numba_type(body(*map(_wrap, argument_types, function.args)))


_offset, _cast = tile(Pointer.__add__), tile(Pointer.cast)
_load, _store = tile(Pointer.__getitem__), tile(Pointer.__setitem__)


@overload_method(PointerType, "cast", strict=False, jit_options=JIT_OPTIONS)
def _cast_method(pointer: Any, dtype: Any) -> Callable[..., Any]:
    return lambda pointer, dtype: _cast(pointer, dtype)


def _overload_for_pointers(operation: Any, implementation: Callable[..., Any]) -> None:
    @functools.wraps(implementation)  # Numba binds a call to this signature
    def choose(*arguments: Any) -> Callable[..., Any] | None:
        return implementation if isinstance(arguments[0], PointerType) else None

    overload(operation, strict=False, jit_options=JIT_OPTIONS)(choose)


for _operation in operator.add, operator.iadd:
    _overload_for_pointers(_operation, lambda pointer, count: _offset(pointer, count))
_overload_for_pointers(operator.getitem, lambda pointer, index: _load(pointer, index))
_overload_for_pointers(operator.setitem, lambda pointer, index, new: _store(pointer, index, new))
