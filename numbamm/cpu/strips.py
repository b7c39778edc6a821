"""Reading weights in tiles. A strip is as many rows of a panel as a vector has 32-bit lanes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, offset_in_block
from .simd import Pointer, Value, isa, where

LANES = isa.vector_bytes // 4
STRIPS = PANEL_ROWS // LANES


def panel_block_bytes(layout: Layout) -> int:
    return PANEL_ROWS * layout.block_bytes


class Strip:
    """One block of each of a strip's rows: the `Block` that a layout's readers take."""

    def __init__(self, layout: Layout, block: Pointer, index: Value | int) -> None:
        self.layout, self._block, self._first_row = layout, block, index * LANES

    def field(self, name: str, index: int = 0) -> Pointer:
        """Where the strip's values of one element of a field lie."""
        start = self._block + offset_in_block(self.layout, name, index)
        return start.cast(self.layout.fields[name].base) + self._first_row

    def word(self, field: str, index: int = 0) -> Value:
        return self.field(field, index).load(LANES).to(np.uint32)

    def number(self, field: str) -> Value:
        return self.field(field).load(LANES)

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        return isa.take(table, indices)

    def where(self, condition: Value, yes: Any, no: Any) -> Value:
        return where(condition, yes, no)
