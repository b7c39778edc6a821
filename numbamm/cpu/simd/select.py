"""The instruction set that this process uses."""

import os

from ..target import has_features
from .amx import Amx
from .avx2 import Avx2
from .avx512 import Avx512
from .avx512_vbmi import Avx512Vbmi
from .avx512_zen import Avx512Zen
from .avx_vnni import AvxVnni
from .matrix_unit import MatrixUnit
from .neon import Neon, NeonI8mm
from .portable import ByteDot, Portable

_BEST_FIRST = (
    Amx(),
    Avx512Zen(),
    Avx512Vbmi(),
    Avx512(),
    AvxVnni(),
    Avx2(),
    NeonI8mm(),
    Neon(),
    Portable(),
)


class Emulated(Portable):
    """Another instruction set's tile shapes and offsets, through the portable primitives."""

    def __init__(self, real: Portable) -> None:
        self.name, self.shapes, self._real = f"{real.name}-emulated", real.shapes, real
        self.matrix_unit = real.matrix_unit and MatrixUnit
        self.permutes_bytes = real.permutes_bytes

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        real = self._real.byte_dot(lowest, highest, group_size)
        dot = ByteDot(real.span, real.offset, real.pairs)
        dot.by_squares = real.by_squares
        return dot


def _choose(wanted: str) -> Portable:
    usable = [each for each in _BEST_FIRST if has_features(*each.features)]
    usable += [Emulated(each) for each in _BEST_FIRST if each.features]
    for each in usable:
        if wanted == each.name or (not wanted and each.by_default):
            each.enable()
            return each
    names = ", ".join(each.name for each in usable)
    raise ValueError(f"NUMBAMM_ISA is {wanted!r}, but this processor can run only {names}")


isa = _choose(os.environ.get("NUMBAMM_ISA", "").strip().lower())
