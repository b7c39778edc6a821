"""Reading weights in tiles. A strip is as many rows of a panel as a vector has 32-bit lanes."""

import numpy as np

from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, offset_in_block
from .simd import Pointer, Value, isa, signed_byte

LANES = isa.vector_bytes // 4
STRIPS = PANEL_ROWS // LANES


def panel_block_bytes(layout: Layout) -> int:
    return PANEL_ROWS * layout.block_bytes


class Strip:
    """One block of each of a strip's rows: the `Block` that a layout's readers take."""

    def __init__(self, layout: Layout, block: Pointer, index: Value | int) -> None:
        self.layout, self._block, self._first_row = layout, block, index * LANES

    def field(self, name: str, index: int = 0) -> Pointer:
        """Where the strip's values of a float16 field, or of one word of another field, lie."""
        start = self._block + offset_in_block(self.layout, name, index)
        return start.cast(self.layout.fields[name].base) + self._first_row

    def word(self, field: str, index: int) -> Value:
        return self.field(field, index).load(LANES)

    def half(self, field: str) -> Value:
        return self.field(field).load(LANES)

    def weights(self, word: int) -> list[Value]:
        """Four columns as float32, from the same operations as ggml's, and so with its bits."""
        layout = self.layout
        four, place = divmod(4 * word // layout.group_size, 4)
        scale = self.half("d")
        if layout.scales:
            scale *= signed_byte(layout.scales(self, four), place).to(np.float32)
        codes = layout.codes(self, word).view(np.int32)
        columns = [scale * ((codes >> 8 * i & 255) - layout.zero).to(np.float32) for i in range(4)]
        if not layout.minimums:
            return columns
        minimum = signed_byte(layout.minimums(self, four), place).to(np.float32)
        return [column - self.half("dmin") * minimum for column in columns]
