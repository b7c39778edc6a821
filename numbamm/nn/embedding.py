"""An embedding table that is read one row at a time, on the host."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.dequantize import decode_panels
from ..formats.panels import PANEL_ROWS, PanelRows
from ..ops.array import QuantizedArray


class Embedding:
    """A panel is decoded whole, so a quantized row is folded over as much of one as it can fill."""

    def __init__(self, table: NDArray[Any] | QuantizedArray) -> None:
        self._table: NDArray[Any] | PanelRows
        self.width: int = table.shape[1]
        if not isinstance(table, QuantizedArray):
            self._table = table
            return
        layout = table._storage.layout
        if table._storage.order is not None:
            raise ValueError("an embedding table can't have reordered columns")
        blocks, spare = divmod(self.width, layout.block_size)
        self._folds = folds = 1 if spare else math.gcd(blocks, PANEL_ROWS)
        shape = len(table) * folds, self.width // folds
        data = table._blocks().reshape(shape[0], -1)
        self._table = QuantizedArray._of_blocks("Embedding", layout, data, shape)._panel_rows()

    def __getitem__(self, token: int) -> NDArray[np.float32]:
        """A new array. The token is not checked."""
        if isinstance(self._table, np.ndarray):
            return np.array(self._table[token], np.float32)
        layout, panels, _, _, columns = self._table
        panel, skipped = divmod(token * self._folds, PANEL_ROWS)
        row = np.empty(self.width, np.float32)
        decode_panels(PanelRows(layout, panels[panel:][:1], skipped, self._folds, columns), row)
        return row
