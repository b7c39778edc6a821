"""What threads need below Numba's level: atomics, shared words, and reads and calls as in C."""

from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ...codegen.values import Value, builder, ir_type
from .bridge import tile
from .memory import ADDRESS, Pointer, pointer_at
from .select import isa

_ORDER = "seq_cst"


@tile
def atomic_load(cell: Pointer) -> Value:
    loaded = builder().load_atomic(cell.typed(cell.dtype), _ORDER, cell.dtype.itemsize)
    return Value(loaded, cell.dtype)


@tile
def atomic_swap(cell: Pointer, new: Value) -> Value:
    """Store a value and return the old one."""
    return _update("xchg", cell, new)


@tile
def atomic_add(cell: Pointer, change: Value) -> Value:
    """Add to a value and return the old one."""
    return _update("add", cell, change)


@tile
def relax() -> None:
    isa.relax()


def _update(operation: str, cell: Pointer, operand: Value) -> Value:
    old = builder().atomic_rmw(operation, cell.typed(cell.dtype), operand.to(cell.dtype).ir, _ORDER)
    return Value(old, cell.dtype)


@tile
def call_address(function: Value, first: Value, second: Value, third: Value) -> None:
    """Call a C function of up to three integers or addresses; it ignores those that it lacks."""
    signature = ir.FunctionType(ir.VoidType(), [ir_type(np.intp)] * 3)
    arguments = [value.to(np.intp).ir for value in (first, second, third)]
    builder().call(builder().inttoptr(function.ir, signature.as_pointer()), arguments)


def named_words(name: str, words: NDArray[np.int64]) -> Any:
    """A tile that points to an array. It goes by name, so that users can cache their functions."""
    llvm.add_symbol(name, words.ctypes.data)

    @tile
    def pointer() -> Pointer:
        module = builder().module
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(64), name)
        return Pointer(builder().bitcast(symbol, ADDRESS), np.int64)

    return pointer


def item_fields(objects: Value, place: Value | int) -> Pointer:
    """The words of a tuple's item after its header, whose last is its type. `objects` is an id."""
    item = pointer_at(objects + tuple.__basicsize__, np.intp)[place]
    return pointer_at(item + object.__basicsize__, np.intp)
