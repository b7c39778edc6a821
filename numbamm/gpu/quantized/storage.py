"""The bytes of a quantized tensor on a device: the same panels as on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, empty_panels, unpack
from ...formats.storage import Storage
from ..context import Context
from ..simt import WARP
from ..tensor import Tensor
from . import copies
from .gemm import find_multipliers

_MOST_ROWS, _MOST_COLUMNS = 1 << 30, 1 << 25  # kernels count rows, and a tile of x, in int32


class DeviceStorage:
    """What `Storage` is on the host. `panels` is uint8 of shape (panels, blocks, bytes)."""

    def __init__(self, context: Context, like: "Storage | DeviceStorage", panels: Tensor) -> None:
        self.context, self.panels = context, panels
        self.layout: Layout = like.layout
        self.group_size: int = like.group_size
        self.order: NDArray[np.intp] | None = like.order
        self.device_order = None if self.order is None else context.tensor(self.order.astype("i4"))
        count, blocks, _ = panels.shape
        self.multipliers = context.empty((count * PANEL_ROWS,), np.float32)
        context.launch(find_multipliers(self.layout), count, panels, self.multipliers, blocks)

    @classmethod
    def upload(cls, context: Context, host: Storage, first_row: int, rows: int) -> "DeviceStorage":
        """The panels that hold these rows. The first may begin with earlier rows."""
        panels = host.panels(first_row, rows)
        if rows > _MOST_ROWS or panels.shape[1] * host.layout.block_size > _MOST_COLUMNS:
            raise ValueError(
                f"on a GPU, a QuantizedArray has at most {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,}"
                f" columns, got {rows:,} of {panels.shape[1] * host.layout.block_size:,}"
            )
        return cls(context, host, context.tensor(panels[..., None].view(np.uint8)))

    def take(self, rows: NDArray[np.intp]) -> "DeviceStorage":
        """A copy of some rows."""
        with self.context as context:
            return DeviceStorage(context, self, self._gather(rows))

    def blocks(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """A copy of some rows as blocks, on the host."""
        with self.context as context:
            panels = context.read(self._gather(rows)).view(self._record)[..., 0]
        return unpack(self.layout, panels, np.arange(len(rows)))

    @property
    def _record(self) -> np.dtype[Any]:
        return empty_panels(self.layout, 0, 0).dtype

    def _gather(self, rows: NDArray[np.intp]) -> Tensor:
        context, (_, blocks, size) = self.context, self.panels.shape
        out = context.empty((-(-len(rows) // PANEL_ROWS), blocks, size), np.uint8)
        counts = (self._record[home].shape[0] for home in self._record.names or ())
        arguments = self.panels, context.tensor(rows.astype(np.int32)), out, len(rows), blocks
        context.launch(copies.take_rows(), out.size // size, *arguments, *counts)
        return out


class Matrix(NamedTuple):
    """`rows` by `columns` weights from `first_row` on. Any further experts follow."""

    storage: DeviceStorage
    first_row: int
    rows: int
    columns: int

    @property
    def blocks(self) -> int:
        return self.storage.panels.shape[1]

    def decode(self, context: Context, out: Tensor) -> None:
        """Fill a contiguous tensor of any float dtype."""
        storage, tasks = self.storage, -(-self.rows // WARP) * self.blocks
        context.launch(
            copies.decode_rows(storage.layout, out.dtype),
            -(-tasks // copies.WARPS),
            *(storage.panels, storage.device_order, out),
            *(self.first_row, self.rows, self.columns, self.blocks),
        )
