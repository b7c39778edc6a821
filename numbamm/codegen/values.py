"""Scalars and vectors whose operators emit LLVM IR while a tile is being compiled."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

Operand: TypeAlias = "Value | int | float"
_Operator: TypeAlias = Callable[["Value", Operand], "Value"]
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
_LANE = ir.IntType(32)


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def emitting_into(target: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(target)
    try:
        yield
    finally:
        _builder.reset(token)


def ir_type(dtype: DTypeLike, lanes: int = 0) -> ir.Type:
    """The LLVM type of a vector, or of a scalar when `lanes` is 0."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _operator(signed: str, unsigned: str, floating: str = "", *, flip: bool = False) -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        left, right = self.paired_with(other)[:: -1 if flip else 1]
        instruction = {"i": signed, "f": floating}.get(left.dtype.kind, unsigned)
        if not instruction:
            raise TypeError(f"{left.dtype} has no such operator")
        return Value(getattr(builder(), instruction)(left.ir, right.ir), left.dtype)

    return emit


def _comparison(symbol: str) -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        left, right = self.paired_with(other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"  # as NumPy treats NaN
        method = {"i": "icmp_signed", "f": floating}.get(left.dtype.kind, "icmp_unsigned")
        return Value(getattr(builder(), method)(symbol, left.ir, right.ir), bool)

    return emit


class Value:
    """A scalar or a vector of one dtype.

    Scalars and Python numbers spread across a vector. Nothing is promoted: integers wrap, and
    mixed dtypes are an error. `//` and `%` truncate, so keep them to values that aren't negative.
    """

    def __init__(self, value: ir.Value, dtype: DTypeLike) -> None:
        self.ir = value
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.lanes: int = getattr(value.type, "count", 0)

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__ = _operator("sub", "sub", "fsub")
    __rsub__ = _operator("sub", "sub", "fsub", flip=True)
    __truediv__ = _operator("", "", "fdiv")
    __rtruediv__ = _operator("", "", "fdiv", flip=True)
    __floordiv__ = _operator("sdiv", "udiv")
    __mod__ = _operator("srem", "urem")
    __and__ = __rand__ = _operator("and_", "and_")
    __or__ = __ror__ = _operator("or_", "or_")
    __xor__ = __rxor__ = _operator("xor", "xor")
    __lshift__ = _operator("shl", "shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return -0.0 - self  # NVVM's dialect has no `fneg`; LLVM makes one of this

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ir), self.dtype)

    def __abs__(self) -> "Value":
        if self.dtype.kind != "f":
            return where(self < 0, -self, self)
        if builder().module.triple.startswith("nvptx"):  # NVVM's dialect has no `fabs`
            return (self.view(f"u{self.dtype.itemsize}") << 1 >> 1).view(self.dtype)
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a tile's values are unknown until it runs: use `when` or `where`")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> "Value":
        """One lane as a scalar, or any choice of lanes as a vector."""
        if isinstance(lanes, int):
            return Value(builder().extract_element(self.ir, _LANE(lanes)), self.dtype)
        return shuffle(self, self, range(self.lanes)[lanes] if isinstance(lanes, slice) else lanes)

    def __iter__(self) -> Iterator["Value"]:
        """A vector's lanes, or a scalar alone."""
        return (self[lane] for lane in range(self.lanes)) if self.lanes else iter([self])

    def lane(self, number: "Value") -> "Value":
        """The lane that a run-time number names."""
        return Value(builder().extract_element(self.ir, number.ir), self.dtype)

    def splat(self, lanes: int) -> "Value":
        """This scalar in every lane."""
        if self.lanes == lanes:
            return self
        empty = ir.Constant(ir_type(self.dtype, 1), ir.Undefined)
        return Value(builder().insert_element(empty, self.ir, _LANE(0)), self.dtype)[[0] * lanes]

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits as another dtype. A mask becomes one integer, with a bit for each lane."""
        dtype = np.dtype(dtype)
        if self.dtype.kind == "b":
            return Value(builder().bitcast(self.ir, ir.IntType(self.lanes)), np.uint8).to(dtype)
        lanes = max(self.lanes, 1) * self.dtype.itemsize // dtype.itemsize
        if lanes == 1 and self.lanes != 1:  # a word and its bytes view each other
            lanes = 0
        return Value(builder().bitcast(self.ir, ir_type(dtype, lanes)), dtype)

    def to(self, dtype: DTypeLike) -> "Value":
        """Convert as C does. A float must be in the range of the integer that it becomes."""
        old, new = self.dtype.kind, np.dtype(dtype).kind
        target = ir_type(dtype, self.lanes)
        if target == self.ir.type:
            return Value(self.ir, dtype)
        if old == new == "f":
            instruction = "fpext" if np.dtype(dtype).itemsize > self.dtype.itemsize else "fptrunc"
        elif new == "f":
            instruction = "sitofp" if old == "i" else "uitofp"
        elif old == "f":
            instruction = "fptosi" if new == "i" else "fptoui"
        elif _element(target).width < _element(self.ir.type).width:
            instruction = "trunc"
        else:
            instruction = "sext" if old == "i" else "zext"
        return Value(getattr(builder(), instruction)(self.ir, target), dtype)

    astype = to  # NumPy's name, for code that runs on arrays too

    def paired_with(self, other: Operand) -> tuple["Value", "Value"]:
        if not isinstance(other, Value):
            return self, constant(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"can't combine {self.dtype} and {other.dtype}: convert one with `to`")
        if self.lanes and other.lanes and self.lanes != other.lanes:
            raise TypeError(f"can't combine {self.lanes} lanes and {other.lanes}")
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)


def _element(of: ir.Type) -> ir.Type:
    return getattr(of, "element", of)


def constant(numbers: float | Sequence[float], dtype: DTypeLike, lanes: int = 0) -> Value:
    """A number, spread over `lanes` if that is given, or a sequence with one for each lane."""
    number = float if np.dtype(dtype).kind == "f" else int
    if isinstance(numbers, Sequence):
        return Value(ir.Constant(ir_type(dtype, len(numbers)), [*map(number, numbers)]), dtype)
    if lanes:
        return constant([numbers] * lanes, dtype)
    return Value(ir.Constant(ir_type(dtype), number(numbers)), dtype)


def table_address(table: NDArray[Any]) -> ir.Value:
    """The address of a constant copy of an array, saved with the kernel."""
    module, content = builder().module, table.tobytes()
    name = f"table.{hashlib.sha256(content).hexdigest()[:16]}"
    if name not in module.globals:
        data = ir.Constant(ir.ArrayType(ir.IntType(8), len(content)), bytearray(content))
        copy = ir.GlobalVariable(module, data.type, name)
        copy.linkage, copy.global_constant, copy.initializer, copy.align = (
            "internal",
            True,
            data,
            64,
        )
    return builder().bitcast(module.globals[name], ir_type(table.dtype).as_pointer())


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Choose lanes from two vectors laid end to end."""
    chosen = constant(lanes, np.int32).ir
    return Value(builder().shuffle_vector(first.ir, second.ir, chosen), first.dtype)


def from_lanes(scalars: Sequence[Value]) -> Value:
    vector = constant(0, scalars[0].dtype, len(scalars)).ir
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.ir, _LANE(lane))
    return Value(vector, scalars[0].dtype)


def concatenate(parts: Sequence[Value]) -> Value:
    """Join 1, 2, 4, ... vectors of one length."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def where(mask: Value, yes: Operand, no: Operand) -> Value:
    """Choose lane by lane. One of the choices must be a `Value`, to give the dtype."""
    if isinstance(yes, Value):
        yes, no = yes.splat(yes.lanes or mask.lanes).paired_with(no)
    else:
        assert isinstance(no, Value)
        no, yes = no.splat(no.lanes or mask.lanes).paired_with(yes)
    return Value(builder().select(mask.ir, yes.ir, no.ir), yes.dtype)


def maximum(a: Value, b: Operand) -> Value:
    """The larger, or `b` where either is NaN."""
    return where(a > b, a, b)


def minimum(a: Value, b: Operand) -> Value:
    """The smaller, or `b` where either is NaN."""
    return where(a < b, a, b)


def declared(name: str, signature: ir.FunctionType) -> ir.Function:
    module = builder().module
    return module.globals.get(name) or ir.Function(module, signature, name)


def call(name: str, dtype: DTypeLike, lanes: int, *arguments: Value) -> Value:
    """Call an LLVM intrinsic by its full name."""
    signature = ir.FunctionType(ir_type(dtype, lanes), [value.ir.type for value in arguments])
    function = declared(name, signature)
    return Value(builder().call(function, [value.ir for value in arguments]), dtype)


def intrinsic(name: str, first: Value, *others: Value, lanes: int | None = None) -> Value:
    """Call an intrinsic that LLVM overloads on its first argument, such as `sqrt` or `ctpop`."""
    vector = f"v{first.lanes}" if first.lanes else ""
    suffix = vector + _element(first.ir.type).intrinsic_name
    lanes = first.lanes if lanes is None else lanes
    return call(f"llvm.{name}.{suffix}", first.dtype, lanes, first, *others)


def lane_sum(vector: Value) -> Value:
    """The sum of a vector's lanes. Floats add by halves, in the same order on every processor."""
    if vector.dtype.kind != "f":
        return intrinsic("vector.reduce.add", vector, lanes=0)
    while vector.lanes > 1:
        vector = vector[: vector.lanes // 2] + vector[vector.lanes // 2 :]
    return vector[0]


def lane_max(vector: Value) -> Value:
    """The largest lane of an integer vector."""
    return intrinsic(
        f"vector.reduce.{'s' if vector.dtype.kind == 'i' else 'u'}max", vector, lanes=0
    )


def nearest_int(value: Value) -> Value:
    """float32 below 2**22 to the nearest int32, ties to even, with no rounding instruction."""
    shifter = constant(1.5 * 2**23, np.float32)
    return (value + shifter).view(np.int32) - shifter.view(np.int32)


def signed_byte(word: Value, place: int) -> Value:
    """One byte of each word, as int32."""
    return word.view(np.int32) << 24 - 8 * place >> 24


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors whose side is a power of two."""
    rows, side = list(rows), len(rows)
    for step in (1 << level for level in range(side.bit_length() - 1)):
        low = [lane - step + side if lane & step else lane for lane in range(side)]
        high = [lane + step for lane in low]
        for top in (row for row in range(side) if not row & step):
            pair = rows[top], rows[top + step]
            rows[top], rows[top + step] = shuffle(*pair, low), shuffle(*pair, high)
    return rows
