"""`Backend` on the CPU. Buffers are NumPy arrays, and a recorded step is one native call."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..cpu.program import Program
from ..cpu.transformer import rows
from ..cpu.transformer.attention import attend
from ..cpu.transformer.ring import Ring, aligned_zeros
from ..cpu.transformer.rows import Rows
from ..formats.panels import aligned_bytes
from ..formats.storage import Storage
from .array import QuantizedArray
from .matmul import matmul
from .placement import on_cpu
from .qmatmul import qmatmul

_Matrix: TypeAlias = tuple[NDArray[Any] | QuantizedArray, bool]
_ARENA_BYTES = 256 << 20  # what is left unused takes no memory
_LINE = 64


class CpuBackend:
    def __init__(self) -> None:
        self._arena = aligned_bytes(0)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        return aligned_zeros(shape, dtype)

    def write(self, buffer: NDArray[Any], values: NDArray[Any]) -> None:
        buffer[...] = values

    def read(self, buffer: NDArray[Any]) -> NDArray[Any]:
        return buffer.copy()

    def matrix(self, weight: NDArray[Any] | QuantizedArray, exact: bool) -> _Matrix:
        """Panels lie side by side in large arrays, which get huge pages and so read faster."""
        if not isinstance(weight, QuantizedArray):
            return weight, exact
        if weight._storage.order is not None:  # NumPy reorders x, which a replay would skip
            raise ValueError("a recorded step can't use weights with reordered columns")
        layout, panels, skipped, _, _ = weight._panel_rows()
        room = panels.nbytes + -panels.nbytes % _LINE
        if room > len(self._arena):
            self._arena = aligned_bytes(max(room, _ARENA_BYTES))
        own, self._arena = self._arena[: panels.nbytes], self._arena[room:]
        own[:] = panels.view(np.uint8).reshape(-1)
        storage = Storage(layout, own.view(panels.dtype).reshape(panels.shape))
        return QuantizedArray._over(storage, weight.shape, skipped), exact

    def ring(
        self, batch: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> Ring:
        return Ring(batch, heads, head_size, length, np.dtype(dtype), tokens)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return Program(step)

    def linear(self, x: Rows, matrix: _Matrix, out: Rows, *, add: bool = False) -> None:
        weight, exact = matrix
        product = np.empty_like(out) if add else out
        with on_cpu():  # a replay would skip a product that a `Gpu` made
            if isinstance(weight, QuantizedArray):
                qmatmul(x, weight, product, exact=exact)
            else:
                matmul(x, weight.T, product, dtype=np.float32)
        if add:
            rows.add(product, out)

    def norm(self, x: Rows, weight: Rows, bias: Rows | None, eps: float, out: Rows) -> None:
        rows.normalise(x, weight, bias, eps, out)

    def gate(self, x: Rows, out: Rows) -> None:
        rows.gate(x, out)

    def attend(
        self,
        qkv: Rows,
        ring: Ring,
        position: NDArray[np.int64],
        rotation: Rows | None,
        interleaved: bool,
        out: Rows,
    ) -> None:
        width, tokens, size = qkv.shape[1], len(qkv) // ring.batch, ring.head_size
        keys = out.shape[1]
        values = keys + ring.heads * size
        if rotation is not None:
            rows.rotate(qkv, width, values // size, rotation[:tokens], interleaved, qkv)
        heads = out.reshape(ring.batch, tokens, -1, size)
        attend(
            ring, position, qkv, qkv[:, keys:], qkv[:, values:], (width, width), size**-0.5, heads
        )
