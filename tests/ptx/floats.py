"""Floating-point arithmetic. The approximate instructions round correctly here."""

import numpy as np

from .errors import Unsupported
from .instruction import TYPES, U32, decodes
from .rounding import (
    DIRECTIONS,
    F32,
    F64,
    canonical,
    flushed,
    fused_float64,
    narrowed,
    odd_sum,
    widened,
)

FLOATS = {"f16", "bf16", "f16x2", "bf16x2", "f32", "f64"}
BASIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
UNARY = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
CLASSES = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
}


def clamping(op):
    """What .sat and .relu do to a result."""
    kind = op.take("sat", "relu")
    if kind == "sat":
        return lambda a: np.where(a > 0, np.minimum(a, a.dtype.type(1)), a.dtype.type(0))
    return (lambda a: np.where(a <= 0, a.dtype.type(0), a)) if kind else lambda a: a


def _step(op, function, finish=canonical):
    """Adds to a function of one type's elements what all share: pairs, flushing and clamping."""
    name = op.need(*FLOATS)
    dtype, flushes, clamp = TYPES[name.removesuffix("x2")], op.take("ftz"), clamping(op)

    def scalar(*values):
        if flushes and dtype != F64:
            return finish(clamp(flushed(function(*map(flushed, values)))))
        return finish(clamp(function(*values)))

    def paired(*values):
        halves = [np.ascontiguousarray(v).view(dtype) for v in np.broadcast_arrays(*values)]
        return scalar(*halves).view(U32)

    return op.compute(paired if name.endswith("x2") else scalar, TYPES[name])


@decodes(*BASIC, *UNARY, "fma", "mad", types=FLOATS)
def arithmetic(op):
    direction, approximate = op.take(*DIRECTIONS) or "rn", op.take("approx", "full")
    native = (BASIC | UNARY).get(op.opcode, fused_float64)
    if "f64" in op.modifiers:
        if direction != "rn":
            raise Unsupported("directed rounding of float64")
        return _step(op, native)
    if op.opcode == "div" and approximate == "approx":
        return _step(op, lambda a, b: np.where(abs(b) > F32.type(2.0**126), a * (0 / b), a / b))
    if op.opcode in BASIC and direction == "rn" and "f32" in op.modifiers:
        return _step(op, native)
    exact = {
        "add": lambda a, b: odd_sum(a, b, direction),
        "sub": lambda a, b: odd_sum(a, -b, direction),
        **dict.fromkeys(("fma", "mad"), lambda a, b, c: odd_sum(a * b, c, direction)),
    }.get(op.opcode, native)

    def rounded(*values):
        return narrowed(exact(*map(widened, values)), values[0].dtype, direction)

    def quickly_fused(a, b, c):
        total = a.astype(F64) * b + c
        # Rounding twice can only go wrong from a float64 that ends in zeros, yet is no float32.
        suspect = (total.view(np.uint64) << 36 == 0) & ((result := total.astype(F32)) != total)
        return rounded(a, b, c) if suspect.any() else result

    quick = native is fused_float64 and direction == "rn" and "f32" in op.modifiers
    return _step(op, quickly_fused if quick else rounded)


@decodes("neg", "abs", "copysign", types=FLOATS)
def sign(op):
    functions = {"neg": np.negative, "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a)}
    return _step(op, functions[op.opcode], finish=lambda a: a)


@decodes("min", "max", types=FLOATS)
def extreme(op):
    lowest, keeps_nan = op.opcode == "min", op.take("NaN")
    pick = [[np.fmax, np.fmin], [np.maximum, np.minimum]][bool(keeps_nan)][lowest]
    # -0 is below +0.
    return _step(
        op, lambda a, b: np.where(a == b, np.where(np.signbit(a) == lowest, a, b), pick(a, b))
    )


@decodes("testp")
def classify(op):
    return op.compute(CLASSES[op.need(*CLASSES)], op.dtype())
