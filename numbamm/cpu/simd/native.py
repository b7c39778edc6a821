"""What x86 and Arm have in common: fused multiply-add, float16 conversions, vector registers."""

import numpy as np
from llvmlite import ir

from ...codegen.values import Value, builder, intrinsic
from .portable import Portable


class Native(Portable):
    _register: str  # inline assembly's letter for any vector register

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        a, b = a.paired_with(b)
        return intrinsic("fma", a, b, c.splat(a.lanes))

    def half_to_float(self, bits: Value) -> Value:
        return bits.view(np.float16).to(np.float32)

    def float_to_half(self, value: Value) -> Value:
        return value.to(np.float16).view(np.uint16)

    def pin(self, vector: Value) -> Value:
        signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
        held = builder().asm(signature, "", f"={self._register},0", [vector.ir], True)
        return Value(held, vector.dtype)
