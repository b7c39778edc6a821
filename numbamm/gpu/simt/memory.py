"""Typed addresses in global and shared memory."""

import hashlib
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

from ..._integers import round_up
from ...codegen.control import Var, when
from ...codegen.values import Operand, Value, builder, constant, ir_type, where
from .arithmetic import HALF_NAMES, narrow, pack_halves, unpack_halves, vector, widen
from .assembly import as_value, ptx, ptx_effect
from .frame import frame

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_BYTE = ir.IntType(8)
_WIDEST = 16  # bytes in one access


def register_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype in which elements are held once loaded: 16-bit floats widen to float32."""
    return np.dtype(np.float32 if np.dtype(dtype) in HALF_NAMES else dtype)


class Pointer:
    """The address of an element. Offsets count elements, and are int32 or int64.

    Loads widen 16-bit floats and stores round to them; `cast(np.uint32)` moves their bits. A
    vector must be aligned to its size, or to 16 bytes if it is larger.
    """

    def __init__(self, address: ir.Value, dtype: DTypeLike, *, constant: bool = False) -> None:
        self.ir = address
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._is_constant = constant
        self._is_shared: bool = address.type.addrspace == _SHARED

    def __add__(self, elements: Value | int) -> "Pointer":
        width = np.int32 if self._is_shared else np.int64
        offset = as_value(elements, width).to(width) * self.dtype.itemsize
        address = builder().gep(self.ir, [offset.ir], inbounds=True)
        return Pointer(address, self.dtype, constant=self._is_constant)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(as_value(value, register_dtype(self.dtype)))

    def cast(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.ir, dtype, constant=self._is_constant)

    def read_only(self) -> "Pointer":
        """A promise that the kernel doesn't write here, so that loads may move and merge."""
        return Pointer(self.ir, self.dtype, constant=True)

    @property
    def address(self) -> Value:
        """int64 in global memory, and int32 in shared memory."""
        address = Value(builder().ptrtoint(self.ir, ir.IntType(64)), np.int64)
        return address.to(np.int32) if self._is_shared else address

    def is_null(self) -> Value:
        return self.address == 0

    def load(self, lanes: int = 0) -> Value:
        """Load a vector, or a scalar when `lanes` is 0 or 1."""
        lanes = max(lanes, 1)
        unit = self._unit(lanes)
        count, step = lanes * self.dtype.itemsize // unit.itemsize, _WIDEST // unit.itemsize
        units = [
            piece
            for first in range(0, count, step)
            for piece in (self.cast(unit) + first)._load_once(min(step, count - first))
        ]
        if self.dtype not in HALF_NAMES:
            return vector(units).view(self.dtype)
        if lanes == 1:
            return widen(units[0], self.dtype)
        return vector([half for word in units for half in unpack_halves(word, self.dtype)])

    def stream(self) -> Value:
        """Load a scalar of 4 or 8 bytes that is read once: it bypasses the first-level cache."""
        text = f"ld.global.nc.L1::no_allocate.b{8 * self.dtype.itemsize} $0, [$1];"
        return ptx(text, self.dtype, self.address, pure=False)

    def load_if(self, condition: Value, lanes: int = 0, otherwise: float = 0) -> Value:
        """`load`, which touches no memory where the condition fails."""
        result = Var(constant(otherwise, register_dtype(self.dtype), lanes if lanes > 1 else 0))
        with when(condition):
            result.value = self.load(lanes)
        return result.value

    def store(self, value: Value) -> None:
        """Store a scalar or a vector, converted to this pointer's dtype."""
        value = value.to(register_dtype(self.dtype))
        if self.dtype in HALF_NAMES and value.lanes > 1:
            pairs = zip(value[::2], value[1::2], strict=True)
            value = vector([pack_halves(low, high, self.dtype) for low, high in pairs])
        elif self.dtype in HALF_NAMES:
            value = narrow(next(iter(value)), self.dtype)
        elif value.lanes:
            value = value.view(self._unit(value.lanes))
        pieces, step = [*value], _WIDEST // value.dtype.itemsize
        for first in range(0, len(pieces), step):
            piece = vector(pieces[first : first + step])
            place = (self.cast(value.dtype) + first)._typed(piece.ir.type)
            builder().store(piece.ir, place, align=max(piece.lanes, 1) * piece.dtype.itemsize)

    def atomic(self, operation: str, operand: Operand) -> None:
        """Apply "add", "max" or "or" to an integer, in place."""
        kind = {"add": "u", "or": "b", "max": "s" if self.dtype.kind == "i" else "u"}[operation]
        space = "shared" if self._is_shared else "global"
        text = f"atom.{space}.{operation}.{kind}{8 * self.dtype.itemsize} $0, [$1], $2;"
        ptx(text, self.dtype, self.address, as_value(operand, self.dtype), pure=False)

    def _unit(self, lanes: int) -> np.dtype[Any]:
        """The dtype in which this many elements travel: small ones share words."""
        if self.dtype.itemsize >= 4:
            return self.dtype
        return np.dtype(f"u{min(4, lanes * self.dtype.itemsize)}")

    def _load_once(self, count: int) -> Value:
        place = self._typed(ir_type(self.dtype, count if count > 1 else 0))
        loaded = builder().load(place, align=count * self.dtype.itemsize)
        if self._is_constant:
            loaded.set_metadata("invariant.load", builder().module.add_metadata([]))
        return Value(loaded, self.dtype)

    def _typed(self, pointee: ir.Type) -> ir.Value:
        return builder().bitcast(self.ir, pointee.as_pointer(self.ir.type.addrspace))


Bytes = Annotated[Pointer, np.uint8]
Words = Annotated[Pointer, np.uint32]
Floats = Annotated[Pointer, np.float32]
Int32s = Annotated[Pointer, np.int32]
Int64s = Annotated[Pointer, np.int64]
Int32 = Annotated[Value, np.int32]
Int64 = Annotated[Value, np.int64]
Float32 = Annotated[Value, np.float32]
# Within a group of parameters, these follow its dtype.
Elements = Annotated[Pointer, lambda dtype: dtype]
WideElements = Annotated[Pointer, register_dtype]
WideNumber = Annotated[Value, register_dtype]


def pointer_at(address: Value, dtype: DTypeLike) -> Pointer:
    """The global memory at an int64 address."""
    return Pointer(builder().inttoptr(address.ir, _BYTE.as_pointer(_GLOBAL)), dtype)


def shared(dtype: DTypeLike, count: int) -> Pointer:
    """New, uninitialised room in the block's shared memory, aligned to 128 bytes."""
    start = round_up(frame().shared_bytes, 128)
    frame().shared_bytes = start + count * np.dtype(dtype).itemsize
    module = builder().module
    if "shared" not in module.globals:  # sized at launch, which lifts the limit of 48 KiB
        ir.GlobalVariable(module, ir.ArrayType(_BYTE, 0), "shared", _SHARED).align = 128
    return (_bytes_of(module.globals["shared"]) + start).cast(dtype)


def table(values: NDArray[Any]) -> Pointer:
    """A constant copy of an array in global memory, saved with the kernel."""
    module, content = builder().module, values.tobytes()
    name = f"table_{hashlib.sha256(content).hexdigest()[:16]}"
    if name not in module.globals:
        data = ir.ArrayType(_BYTE, len(content))(bytearray(content))
        variable = ir.GlobalVariable(module, data.type, name, _GLOBAL)
        variable.initializer, variable.linkage, variable.align = data, "internal", 128
    return _bytes_of(module.globals[name]).cast(values.dtype).read_only()


def copy_async(to: Pointer, source: Pointer, *, valid: Value) -> None:
    """Start to copy 16 aligned bytes from global to shared memory.

    `valid` is how many of them to read, or a condition for all or none; the rest become zeros.
    """
    count = where(valid, constant(_WIDEST, np.int32), 0) if valid.dtype == bool else valid
    text = f"cp.async.cg.shared.global [$0], [$1], {_WIDEST}, $2;"
    ptx_effect(text, to.address, source.address, count)


def commit_copies() -> None:
    """Close this thread's group of copies."""
    ptx_effect("cp.async.commit_group;")


def wait_copies(pending: int) -> None:
    """Wait for all but this thread's last `pending` groups. Other threads' need a barrier too."""
    ptx_effect(f"cp.async.wait_group {pending};")


def _bytes_of(variable: ir.GlobalVariable) -> Pointer:
    return Pointer(builder().bitcast(variable, _BYTE.as_pointer(variable.addrspace)), np.uint8)
