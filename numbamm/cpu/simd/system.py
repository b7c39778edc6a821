"""What threads need below Numba's level: atomic operations and calls through an address."""

import numpy as np
from llvmlite import ir

from ...codegen.values import Value, builder, ir_type
from .bridge import tile
from .memory import Pointer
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
