"""How each dtype is multiplied, and how stored elements become operands."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ..._integers import ceildiv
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

    A word is as wide as a sum. It holds one factor, or several that are neighbours in depth.
    """

    factor: DType
    sum: DType
    flips_b: bool = False  # see `narrow.ByteDots`
    on_matrix_unit: bool = False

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
        flipped = " flipped" if self.flips_b else ""
        return f"{self.factor}{flipped} into {self.sum}"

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
        return ceildiv(depth, self.word_depth)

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
    flips: bool = False  # the top bit of each byte

    @classmethod
    def choose(cls, arithmetic: Arithmetic, stored: DType, result: DType, is_b: bool) -> "Reader":
        if arithmetic.word_depth > 1 and stored == ml_dtypes.bfloat16:
            return cls(arithmetic, arithmetic.factor, None)  # as bits
        rounds = register_dtype(result) != result and not np.can_cast(stored, result)
        return cls(arithmetic, stored, result if rounds else None, is_b and arithmetic.flips_b)

    def __str__(self) -> str:
        rounding = "" if self.rounding is None else f" rounded to {self.rounding}"
        flipped = " flipped" if self.flips else ""
        return f"{describe(self.stored)}{rounding}{flipped} as {self.arithmetic}"

    def factors(self, source: Pointer, count: int) -> Value:
        """Adjacent elements, or a scalar if `count` is 0."""
        if self.stored.kind == "b":
            values = minimum(source.load(count), 1)
        else:
            values = source.cast(self.stored).load(count)
        if self.rounding is not None:
            values = rounded(values, self.rounding)
        return values.to(self.arithmetic.factor)

    def is_plain(self) -> bool:
        """Whether adjacent elements are words as they lie."""
        return self.stored == self.arithmetic.factor and self.rounding is None

    def along(self, source: Pointer) -> Value:
        """A vector of words from one line, whose elements are adjacent."""
        arithmetic = self.arithmetic
        return self._words(self.factors(source, arithmetic.lanes * arithmetic.word_depth))

    def across(self, runs: list[Pointer], lines: int) -> Value:
        """One word from each of some adjacent lines. `runs` has an address for each factor."""
        if len(runs) == 1:
            return self.factors(runs[0], lines)
        size = self.arithmetic.factor.itemsize
        # Widened with their signs, which takes int8 to a word in one instruction.
        *lower, words = (self.factors(run, lines).view(f"i{size}").to(np.int32) for run in runs)
        words <<= 8 * size * len(lower)
        for place, factors in enumerate(lower):
            words |= (factors & (1 << 8 * size) - 1) << 8 * size * place
        return self._words(words)

    def _words(self, bits: Value) -> Value:
        return (bits.view(np.uint32) ^ 0x80808080 if self.flips else bits).view(self.arithmetic.sum)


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
