"""x86 with AVX-VNNI: AVX2's vectors, and one instruction for a dot product of bytes."""

import numpy as np

from ...codegen.values import Value, call
from .avx2 import Avx2
from .portable import ByteDot


class VnniDot(ByteDot):
    """vpdpbusd, whose weights are unsigned."""

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"  # LLVM's name for the VEX form too
        return call(name, np.uint32, total.lanes, total, weights, activations)


class AvxVnni(Avx2):
    name = "avx-vnni"
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        return VnniDot(group_size, -lowest)
