"""The instruction set that this process uses."""

from ..target import has_features
from .avx2 import Avx2
from .portable import Portable

isa: Portable = Avx2() if has_features("avx2", "fma", "f16c") else Portable()
