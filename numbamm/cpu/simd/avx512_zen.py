"""AVX-512 on AMD from Zen 4, whose four vector units all add, though only two multiply."""

from .avx512_vbmi import Avx512Vbmi
from .avx_vnni import VnniDot
from .portable import ByteDot


class Avx512Zen(Avx512Vbmi):
    name = "avx512-zen"
    features = (*Avx512Vbmi.features, "sse4a")  # only AMD has it
    fetch_ahead, fetch_level = 1536, 4  # so that weights don't push all else out of the caches

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        """Pairs between plain steps keep all four busy. Wide codes leave x too little room."""
        pairs = range(0, group_size // 4, 4) if highest - lowest < 32 else ()
        return VnniDot(group_size, -lowest, pairs)
