"""The vector layer: tiles are Python functions on `Value`s that `@njit` kernels call."""

from ...codegen.control import Var, cases, loop, when
from ...codegen.values import (
    Value,
    concatenate,
    constant,
    intrinsic,
    lane_max,
    lane_sum,
    maximum,
    minimum,
    nearest_int,
    shuffle,
    signed_byte,
    transpose,
    where,
)
from .bridge import as_address, tile
from .memory import (
    Bytes,
    Doubles,
    Floats,
    Int64s,
    Pointer,
    address_of,
    pointer_at,
    register_dtype,
    stack,
)
from .portable import ByteDot
from .select import isa

__all__ = [
    "ByteDot",
    "Bytes",
    "Doubles",
    "Floats",
    "Int64s",
    "Pointer",
    "Value",
    "Var",
    "address_of",
    "as_address",
    "cases",
    "concatenate",
    "constant",
    "intrinsic",
    "isa",
    "lane_max",
    "lane_sum",
    "loop",
    "maximum",
    "minimum",
    "nearest_int",
    "pointer_at",
    "register_dtype",
    "shuffle",
    "signed_byte",
    "stack",
    "tile",
    "transpose",
    "when",
    "where",
]
