"""x86 with AVX-512 and its VNNI: Intel from Cascade Lake, and AMD from Zen 4."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...codegen.values import Value, call, concatenate, constant
from .avx2 import Avx2
from .avx_vnni import AvxVnni
from .portable import Portable, Shapes

if TYPE_CHECKING:
    from .memory import Pointer

_EXTENSIONS = "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"


class Avx512(AvxVnni):
    name = "avx512"
    features: tuple[str, ...] = (*Avx2.features, *_EXTENSIONS)
    shapes = Shapes(
        vector_bytes=64,
        registers=32,
        packed_rows=8,
        quantized_rows=6,
        quantized_panels=2,
        expanded_bytes=24 << 10,
        dense_vectors=4,
        second_cache=1 << 20,
    )
    _register = "v"

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        if len(table) > 16:
            return Portable.take(self, table, indices)
        entries = constant(np.resize(np.resize(table, 16), indices.lanes).tolist(), table.dtype)
        if table.itemsize == 1:
            return call("llvm.x86.avx512.pshuf.b.512", table.dtype, 64, entries, indices)
        return self.permute(entries.view(np.int32), indices).view(table.dtype)

    def gather(self, table: NDArray[np.uint32], indices: "Pointer", places: Sequence[int]) -> Value:
        halves = places[:8], places[8:]
        return concatenate([Avx2.gather(self, table, indices, half) for half in halves])

    def pair_dot(self, a: Value, b: Value) -> Value:
        operands = a.view(np.int16), b.view(np.int16)
        return call("llvm.x86.avx512.pmaddw.d.512", np.int32, 16, *operands)

    def permute(self, words: Value, order: Value) -> Value:
        return call("llvm.x86.avx512.permvar.si.512", np.int32, 16, words, order)
