"""Typed addresses, as tiles see them."""

from typing import Annotated, Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ...codegen.values import Value, builder, constant, declared, intrinsic, ir_type, where
from .select import isa

ADDRESS = ir.IntType(8).as_pointer()
_FLOAT16, _BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)


def register_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype in which elements are held once loaded: 16-bit floats widen to float32."""
    native = np.dtype(dtype).newbyteorder("=")
    return np.dtype(np.float32) if native in (_FLOAT16, _BFLOAT16) else native


class Pointer:
    """The address of an element. Offsets count elements, and nothing need be aligned.

    Loads swap foreign byte order and widen 16-bit floats; stores do the reverse, rounding to
    nearest. `+`, indexing and `cast` also work in `@njit` code, outside tiles.
    """

    def __init__(self, address: ir.Value, dtype: DTypeLike) -> None:
        self.ir = address
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def __add__(self, elements: Value | int) -> "Pointer":
        if isinstance(elements, Value):
            offset = elements.to(np.intp) * self.dtype.itemsize
        else:
            offset = constant(elements * self.dtype.itemsize, np.intp)
        return Pointer(builder().gep(self.ir, [offset.ir]), self.dtype)

    def __getitem__(self, index: Value | int) -> Any:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Any) -> None:
        (self + index).store(value)

    def cast(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.ir, dtype)

    def is_null(self) -> Value:
        return Value(builder().icmp_unsigned("==", self.ir, self.ir.type(None)), bool)

    def load(self, lanes: int = 0) -> Value:
        """Load a vector, or a scalar when `lanes` is 0."""
        raw = Value(builder().load(self.typed(self._raw, lanes), align=1), self._raw)
        if not self.dtype.isnative:
            raw = intrinsic("bswap", raw)
        native = self.dtype.newbyteorder("=")
        if native == _FLOAT16:
            return isa.half_to_float(raw)
        if native == _BFLOAT16:
            raw = raw.to(np.uint32) << 16
        return raw.view(register_dtype(native))

    def store(self, value: Value) -> None:
        """Store a scalar or a vector, converted to this pointer's dtype."""
        native, value = self.dtype.newbyteorder("="), value.to(register_dtype(self.dtype))
        if native == _FLOAT16:
            value = isa.float_to_half(value)
        elif native == _BFLOAT16:
            value = _float_to_bfloat(value)
        raw = value.view(self._raw)
        if not self.dtype.isnative:
            raw = intrinsic("bswap", raw)
        builder().store(raw.ir, self.typed(self._raw, raw.lanes), align=1)

    def prefetch(self, level: int = 1) -> None:
        """Ask for this address's line in cache level 1, 2 or 3, or with 4 for a single use.

        Any address is safe.
        """
        flags = [constant(flag, np.int32).ir for flag in (0, 4 - level, 1)]
        signature = ir.FunctionType(ir.VoidType(), [ADDRESS, *(flag.type for flag in flags)])
        function = declared("llvm.prefetch.p0", signature)
        builder().call(function, [self.ir, *flags])

    def typed(self, dtype: DTypeLike, lanes: int = 0) -> ir.Value:
        """The address as llvmlite wants it for a load or a store."""
        return builder().bitcast(self.ir, ir_type(dtype, lanes).as_pointer())

    @property
    def _raw(self) -> np.dtype[Any]:
        plain = self.dtype == register_dtype(self.dtype)
        return self.dtype if plain else np.dtype(f"u{self.dtype.itemsize}")


Bytes = Annotated[Pointer, np.uint8]
Floats = Annotated[Pointer, np.float32]
Doubles = Annotated[Pointer, np.float64]
Int64s = Annotated[Pointer, np.int64]


def pointer_at(address: Value, dtype: DTypeLike) -> Pointer:
    return Pointer(builder().inttoptr(address.ir, ADDRESS), dtype)


def address_of(pointer: Pointer) -> Value:
    return Value(builder().ptrtoint(pointer.ir, ir_type(np.intp)), np.intp)


def stack(dtype: DTypeLike, count: int) -> Pointer:
    """Uninitialised room on the stack, starting on a cache line. Keep it under 4 KiB."""
    room = ir.ArrayType(ir.IntType(8), count * np.dtype(dtype).itemsize)
    with builder().goto_entry_block():
        slot = builder().alloca(room)
    slot.align = 64
    return Pointer(builder().bitcast(slot, ADDRESS), dtype)


def _float_to_bfloat(value: Value) -> Value:
    bits = value.view(np.uint32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    return (where(is_nan, bits | 0x00400000, rounded) >> 16).to(np.uint16)
