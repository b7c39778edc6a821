"""How each dtype is multiplied, and how stored elements become operands."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ..simd import Pointer, Value, constant, isa, minimum, register_dtype, stack

DType: TypeAlias = np.dtype[Any]


def is_supported(dtype: DType) -> bool:
    """Whether kernels can read this dtype."""
    return dtype.kind in "biu" or dtype.type in (
        np.float16,
        ml_dtypes.bfloat16,
        np.float32,
        np.float64,
    )


@dataclass(frozen=True)
class Arithmetic:
    """The dtype of the factors and that of their sums.

    A word is as wide as a sum. It holds one factor, or two that are neighbours in depth.
    """

    factor: DType
    sum: DType

    @classmethod
    def choose(cls, a: DType, b: DType, result: DType) -> "Arithmetic":
        if result.kind not in "iu":
            return cls(register_dtype(result), register_dtype(result))
        # Integers wrap, so a result's bits depend only on as many low bits of each factor.
        if result.itemsize == 8:
            return cls(np.dtype(np.int64), np.dtype(np.int64))
        short = result.itemsize <= 2 or (np.can_cast(a, np.int16) and np.can_cast(b, np.int16))
        return cls(np.dtype(np.int16 if short else np.int32), np.dtype(np.int32))

    def __str__(self) -> str:
        return f"{self.factor} into {self.sum}"

    @cached_property
    def word_bytes(self) -> int:
        return self.sum.itemsize

    @cached_property
    def word_depth(self) -> int:
        return self.sum.itemsize // self.factor.itemsize

    @cached_property
    def lanes(self) -> int:
        return isa.vector_bytes // self.sum.itemsize

    def words(self, depth: Any) -> Any:
        return (depth + (self.word_depth - 1)) // self.word_depth

    def zeros(self) -> Value:
        return constant(0, self.sum, self.lanes)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """`total + a * b`, on vectors of words."""
        if self.sum.kind == "f":
            return isa.pin(isa.fma(a, b, total))
        return isa.pin(total + (isa.pair_dot(a, b) if self.word_depth == 2 else a * b))


@dataclass(frozen=True)
class Reader:
    """Loads words from an operand. Its pointers are to bytes."""

    arithmetic: Arithmetic
    stored: DType
    rounding: DType | None  # a 16-bit float that was asked for and can't hold every element

    @classmethod
    def choose(cls, arithmetic: Arithmetic, stored: DType, result: DType) -> "Reader":
        rounds = register_dtype(result) != result and not np.can_cast(stored, result)
        return cls(arithmetic, stored, result if rounds else None)

    def __str__(self) -> str:
        rounding = "" if self.rounding is None else f" rounded to {self.rounding}"
        return f"{describe(self.stored)}{rounding} as {self.arithmetic}"

    def factors(self, source: Pointer, count: int) -> Value:
        """Adjacent elements, or a scalar if `count` is 0."""
        if self.stored.kind == "b":
            values = minimum(source.load(count), 1)
        else:
            values = source.cast(self.stored).load(count)
        if self.rounding is not None:
            values = rounded(values, self.rounding)
        return values.to(self.arithmetic.factor)

    def along(self, source: Pointer) -> Value:
        """A vector of words from one line, whose elements are adjacent."""
        arithmetic = self.arithmetic
        return self.factors(source, arithmetic.lanes * arithmetic.word_depth).view(arithmetic.sum)

    def across(self, source: Pointer, deeper: Pointer, lines: int) -> Value:
        """One word from each of some adjacent lines. A pair's second half is at `deeper`."""
        words = self.factors(source, lines).to(self.arithmetic.sum)
        if self.arithmetic.word_depth == 2:
            words = words & 0xFFFF | self.factors(deeper, lines).to(self.arithmetic.sum) << 16
        return words


def rounded(values: Value, dtype: DType) -> Value:
    """What is left of values after a stay in `dtype`. LLVM keeps the slot in a register."""
    slot = stack(dtype, max(values.lanes, 1))
    slot.store(ready_for(dtype, values))
    return slot.load(values.lanes)


def ready_for(dtype: DType, values: Value) -> Value:
    """Values that a store rounds as NumPy does. It takes float64 to float16 by way of float32.

    So what float32 would lose is folded into its last bit, and can't be mistaken for a tie.
    """
    if (values.dtype.type, dtype.type) != (np.float64, np.float16):
        return values
    bits, lost = values.view(np.int64), (1 << 29) - 1
    return ((bits | (bits & lost) + lost) & ~lost).view(np.float64)


def describe(dtype: DType) -> str:
    return dtype.newbyteorder("=").name + ("" if dtype.isnative else " swapped")
