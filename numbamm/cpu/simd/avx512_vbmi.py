"""AVX-512 with permutes of bytes: Intel from Ice Lake, and AMD from Zen 4."""

from .avx512 import Avx512


class Avx512Vbmi(Avx512):
    name = "avx512-vbmi"
    features: tuple[str, ...] = (*Avx512.features, "avx512vbmi")
