"""AVX-512 with permutes of bytes: Intel from Ice Lake, and AMD from Zen 4."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...codegen.control import Var, loop
from ...codegen.values import Value, builder, call, constant, ir_type, table_address, where
from .avx512 import Avx512


class Avx512Vbmi(Avx512):
    name = "avx512-vbmi"
    features: tuple[str, ...] = (*Avx512.features, "avx512vbmi")
    permutes_bytes = True

    def look_up(
        self, table: NDArray[np.uint32], low: list[Value], high: list[Value]
    ) -> list[Value]:
        """Half of an entry's bits are always clear, so it is held in two bytes."""
        front, back = np.split(table, 2)
        if len(table) > 256 and len(set(differences := (front ^ back).tolist())) == 1:
            top = len(front) >> 8  # this bit of an index only flips the same bits of any entry
            entries = self.look_up(front, low, [word & (top - 1) * 0x01010101 for word in high])
            flipped = (word & top << 8 * byte != 0 for word in high for byte in range(4))
            return [where(f, e ^ differences[0], e) for f, e in zip(flipped, entries, strict=True)]
        used = int(np.bitwise_or.reduce(table.view(np.uint8)))
        shift = next(shift for shift in range(1, 8) if not used & used << shift)
        assert used << shift < 256
        by_byte = table.view(np.uint8).reshape(-1, 4).T
        found = _permute(np.asarray(by_byte[0::2] | by_byte[1::2] << shift, np.uint8), low, high)
        return [entry & used * 0x01010101 for a, b in found for entry in _entries(a, b, shift)]

    def small_floats(self, magnitudes: NDArray[np.float32], word: Value) -> list[Value]:
        """Look up the two bytes of each bfloat16, and move them to the top of their lane."""
        codes, by_byte = word.view(np.uint8), magnitudes.view(np.uint8).reshape(-1, 4).T
        low, high = (_permute_pair(_page(by_byte[byte]), codes) for byte in (2, 3))
        high |= codes & 128
        is_top = constant([0, 0, 1, 1] * 16, np.uint8) != 0
        orders = ([(lane & ~3) + byte + 64 * (lane % 2) for lane in range(64)] for byte in range(4))
        moved = (_permute_pair([low, high], constant(order, np.uint8)) for order in orders)
        return [where(is_top, each, 0).view(np.float32) for each in moved]


def _page(table: NDArray[np.uint8], number: Value | int = 0) -> list[Value]:
    """The 128 entries that one permute reaches, as two vectors."""
    emit = builder()
    vectors = emit.bitcast(table_address(table), ir_type(np.uint8, 64).as_pointer())
    places = (constant(half, np.intp) + 2 * number for half in (0, 1))
    return [Value(emit.load(emit.gep(vectors, [place.ir])), np.uint8) for place in places]


def _permute_pair(table: list[Value], indices: Value) -> Value:
    front, back = table
    return call("llvm.x86.avx512.vpermi2var.qi.512", np.uint8, 64, front, indices, back)


def _permute(tables: NDArray[np.uint8], low: list[Value], high: list[Value]) -> list[list[Value]]:
    """For each word of indices, its bytes from each of two tables.

    Each page replaces only the indices that lie in it. Loading a page takes longer than using it,
    so all the words share it.
    """
    indices = [word.view(np.uint8) for word in low]
    pages = [i >> 7 | (word << 1).view(np.uint8) for i, word in zip(indices, high, strict=True)]
    found = [[Var(index), Var(index)] for index in indices]
    count = tables.shape[1] // 128
    for page in loop(count) if count > 4 else (constant(n, np.intp) for n in range(count)):
        entries = [_page(table, page) for table in tables]
        for numbers, pair in zip(pages, found, strict=True):
            is_here = numbers == page.to(np.uint8)
            for halves, each in zip(entries, pair, strict=True):
                each.value = where(is_here, _permute_pair(halves, each.value), each.value)
    return [[each.value for each in pair] for pair in found]


def _entries(first: Value, second: Value, shift: int) -> Iterator[Value]:
    """For each byte of a lane, that of `first` and of `second`, each as it is and shifted down."""
    a, b = first.view(np.uint16), second.view(np.uint16)
    paired = a & 0x00FF | b << 8, a >> 8 | b & 0xFF00  # the lanes' even bytes, then their odd ones
    for byte in range(4):
        starts = [32 * lane + 16 * (byte // 2) + 8 * half for lane in (0, 1) for half in (0, 1)]
        bits = constant([start + more for start in starts for more in (0, shift)] * 8, np.uint8)
        source = paired[byte % 2].view(np.uint8)
        yield call("llvm.x86.avx512.pmultishift.qb.512", np.uint8, 64, bits, source).view(np.uint32)
