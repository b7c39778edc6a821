"""The bytes of a quantized tensor on a device: the same panels as on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv, round_up
from ...formats.layout import Layout
from ...formats.matrix import Quantized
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
        self.context, self.panels, self.device_id = context, panels, context.cuda.id
        self.layout: Layout = like.layout
        self.group_size: int = like.group_size
        self.order: NDArray[np.intp] | None = like.order
        self.device_order = None if self.order is None else context.tensor(self.order.astype("i4"))
        count, self.row_blocks, _ = panels.shape
        self.multipliers = context.empty((count * PANEL_ROWS,), np.float32)
        with context.unrecorded():  # weights never change
            self._too_wide = context.zeros((1,), np.int32)
            arguments = panels, self.multipliers, self._too_wide, self.row_blocks
            context.launch(find_multipliers(self.layout), count, *arguments)
        self.repeats: dict[Any, Any] = {}  # the launches of eager products, by shape
        self._fits_float16: bool | None = None

    def fits_float16(self, context: Context) -> bool:
        """Whether no row's weights differ too much in size. The first answer waits for the GPU."""
        if self._fits_float16 is None:
            with context.unrecorded():
                self._fits_float16 = not context.read(self._too_wide)[0]
        return self._fits_float16

    def take(self, rows: NDArray[np.intp]) -> "DeviceStorage":
        """A copy of some rows."""
        with self.context as context, context.unrecorded():
            copy = DeviceStorage(context, self, self._gather(rows))
        context.publish()
        return copy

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
        out = context.empty((ceildiv(len(rows), PANEL_ROWS), blocks, size), np.uint8)
        counts = (self._record[field].shape[0] for field in self._record.names or ())
        arguments = self.panels, context.tensor(rows.astype(np.int32)), out, len(rows), blocks
        context.launch(copies.take_rows(), out.size // size, *arguments, *counts)
        return out


def uploaded(context: Context, matrix: Quantized) -> Quantized:
    """The matrix, or a copy of the panels that hold its rows if those are on the host."""
    host, first_row, rows, columns = matrix
    if isinstance(host, DeviceStorage):
        return matrix
    padded = round_up(columns, host.layout.block_size)
    if rows > _MOST_ROWS or padded > _MOST_COLUMNS:
        raise ValueError(
            f"on a GPU, a QuantizedArray has at most {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,}"
            f" columns, got {rows:,} of {padded:,}"
        )
    panels = context.tensor(host.panels(first_row, rows)[..., None].view(np.uint8))
    return Quantized(DeviceStorage(context, host, panels), first_row % PANEL_ROWS, rows, columns)


def some_experts(stack: Quantized, width: int, chosen: NDArray[np.intp]) -> Quantized:
    """A copy of some of a stack's runs of `width` rows."""
    rows = (stack.first_row + width * chosen[:, None] + np.arange(width)).reshape(-1)
    return Quantized(stack.storage.take(rows), 0, len(rows), stack.columns)


def joined(matrices: Sequence[Quantized]) -> Quantized:
    """One matrix, on the host, of the rows of all."""
    like = matrices[0].storage
    for storage, *_ in matrices:
        if storage.layout is not like.layout or not np.array_equal(storage.order, like.order):
            raise ValueError("on a GPU, a layer's experts must share one format and column order")
    rows = np.concatenate([m.storage.blocks(m.first_row + np.arange(m.rows)) for m in matrices])
    whole = Storage.from_blocks(like.layout, rows, like.group_size, like.order)
    return Quantized(whole, 0, len(rows), matrices[0].columns)


def decode(
    context: Context,
    matrix: Quantized,
    out: Tensor,
    indices: Tensor | None = None,
    scale: float = 1.0,
    add: bool = False,
) -> None:
    """`out = scale * matrix[indices]`, or `out +=`, in any float dtype. No indices means all."""
    storage, first_row, rows, columns = matrix
    rows = rows if indices is None else indices.size
    context.launch(
        copies.decode_rows(storage.layout, out.dtype),
        ceildiv(ceildiv(rows, WARP) * storage.row_blocks, copies.WARPS),
        *(storage.panels, storage.device_order, indices, out, scale, add),
        *(first_row, rows, columns, storage.row_blocks),
    )
