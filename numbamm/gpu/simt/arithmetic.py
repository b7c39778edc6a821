"""Instructions on one thread's registers. `a * b + c` rounds twice: write `fma` to fuse it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16
from ...codegen.values import Operand, Value, from_lanes, intrinsic
from .assembly import as_value, ptx, ptx_many

LOG2_E = math.log2(math.e)
HALF_NAMES: dict[np.dtype[Any], str] = {FLOAT16: "f16", BFLOAT16: "bf16"}


def vector(scalars: list[Value]) -> Value:
    """Scalars as the lanes of a vector; one alone stays a scalar."""
    return from_lanes(scalars) if len(scalars) > 1 else scalars[0]


def by_lane(operation: Callable[..., Value], first: Value, *others: Operand) -> Value:
    """Apply an operation on scalars to each lane. Scalars and numbers spread, as in operators."""
    for other in others:
        first = first.paired_with(other)[0]
    operands = [first, *(first.paired_with(other)[1] for other in others)]
    return vector([operation(*lanes) for lanes in zip(*operands, strict=True)])


def _on_floats(instruction: str) -> Callable[..., Value]:
    def one(*operands: Value) -> Value:
        places = ", ".join(f"${place}" for place in range(len(operands) + 1))
        dtype = operands[0].dtype
        return ptx(f"{instruction}.f{8 * dtype.itemsize} {places};", dtype, *operands)

    return lambda *operands: by_lane(one, *operands)


fma = _on_floats("fma.rn")
fmax, fmax_nan = _on_floats("max"), _on_floats("max.NaN")  # the first passes over a NaN
# The special function unit: float32 only, one instruction each, to about 2**-22.
fast_exp2 = _on_floats("ex2.approx.ftz")
fast_reciprocal, fast_rsqrt = _on_floats("rcp.approx.ftz"), _on_floats("rsqrt.approx.ftz")


def round_to_int(value: Value) -> Value:
    """float32 to the nearest int32, ties to even. It saturates, and NaN gives 0."""
    return by_lane(lambda lane: ptx("cvt.rni.s32.f32 $0, $1;", np.int32, lane), value)


def popcount(word: Value) -> Value:
    return intrinsic("ctpop", word)


def dp4a(a: Value, b: Value, total: Operand) -> Value:
    """`total` plus the products of four bytes, which are signed in int32 and unsigned in uint32."""
    kinds = ".".join("s32" if word.dtype.kind == "i" else "u32" for word in (a, b))
    return ptx(f"dp4a.{kinds} $0, $1, $2, $3;", np.int32, a, b, as_value(total, np.int32))


def prmt(low: Operand, high: Operand, selector: Operand) -> Value:
    """Four of two words' eight bytes, one for each low nibble; its bit 3 spreads the sign."""
    return ptx("prmt.b32 $0, $1, $2, $3;", np.uint32, *map(as_value, (low, high, selector)))


def lop3(function: Callable[[int, int, int], int], a: Operand, b: Operand, c: Operand) -> Value:
    """Any bitwise function of three words in one instruction, as `lambda a, b, c: a & b | c`."""
    truth = function(0xF0, 0xCC, 0xAA) & 0xFF
    return ptx(f"lop3.b32 $0, $1, $2, $3, {truth};", np.uint32, *map(as_value, (a, b, c)))


def widen(bits: Value, dtype: np.dtype[Any] = FLOAT16) -> Value:
    """The float16 or bfloat16 in the low 16 bits of each lane, as float32."""
    if dtype == BFLOAT16:
        return (bits.to(np.uint32) << 16).view(np.float32)
    return by_lane(lambda half: ptx("cvt.f32.f16 $0, $1;", np.float32, half), bits.to(np.uint16))


def narrow(value: Value, dtype: np.dtype[Any]) -> Value:
    """A float32 as the bits, in uint16, of the nearest float16 or bfloat16."""
    return ptx(f"cvt.rn.{HALF_NAMES[dtype]}.f32 $0, $1;", np.uint16, value)


def pack_halves(low: Value, high: Value, dtype: np.dtype[Any] = FLOAT16) -> Value:
    """Two float32, rounded into the halves of a word."""
    return ptx(f"cvt.rn.{HALF_NAMES[dtype]}x2.f32 $0, $1, $2;", np.uint32, high, low)


def unpack_halves(word: Value, dtype: np.dtype[Any]) -> list[Value]:
    """The halves of a word as two float32, the low one first."""
    if dtype == BFLOAT16:
        return [(word << 16).view(np.float32), (word & 0xFFFF0000).view(np.float32)]
    halves = ptx_many("mov.b32 {$0, $1}, $2;", [np.uint16] * 2, [word], pure=True)
    return [*map(widen, halves)]


def half2(operation: str, *words: Operand) -> Value:
    """An operation, "sub", "mul" or "fma", on both float16 halves of words."""
    places = ", ".join(f"${place}" for place in range(len(words) + 1))
    return ptx(f"{operation}.rn.f16x2 {places};", np.uint32, *map(as_value, words))
