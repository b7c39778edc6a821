"""The terms in which a format is described.

A description reads a block through 32-bit words, using only integer operators. The same few lines
therefore run on NumPy arrays, in `Layout.decode`, and on vector registers, in the kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Block(Protocol):
    """Many blocks side by side."""

    def word(self, field: str, index: int) -> Any:
        """Bytes `4 * index` to `4 * index + 3` of a field, as uint32."""


Reader = Callable[[Block, int], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """A format of integer codes: `weight = d * scale * (code - zero) - dmin * minimum`.

    `d` and `dmin` are float16 fields of the block; `scale` and `minimum` belong to a group within
    it. Each reader takes a block and an index, and gives four values in the bytes of one word.
    """

    name: str
    summary: str
    ggml_type: int
    fields: np.dtype[np.void]
    block_size: int
    group_size: int
    bits: int
    zero: int
    codes: Reader  # unsigned
    scales: Reader | None = None  # signed
    minimums: Reader | None = None  # below 128

    def __repr__(self) -> str:
        return self.name

    @property
    def block_bytes(self) -> int:
        return self.fields.itemsize

    @property
    def groups(self) -> int:
        return self.block_size // self.group_size

    def blocks_in(self, columns: int) -> int:
        """The blocks in a row of this many weights; the last may be padded."""
        return -(-columns // self.block_size)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The reference decoder: bytes (rows, bytes per row) to weights (rows, padded K)."""
        blocks = _NumpyBlocks(np.ascontiguousarray(data).view(self.fields).reshape(-1))
        codes = blocks.read(self.codes, self.block_size).astype(np.float32) - self.zero
        scale = blocks.half("d")
        if self.scales:
            scale = scale * blocks.read(self.scales, self.groups).view(np.int8)[..., None]
        weights = scale * codes.reshape(-1, self.groups, self.group_size)
        if self.minimums:
            weights -= blocks.half("dmin") * blocks.read(self.minimums, self.groups)[..., None]
        return weights.reshape(len(data), data.shape[1] // self.block_bytes * self.block_size)


@dataclass
class _NumpyBlocks:
    records: NDArray[np.void]

    def word(self, field: str, index: int) -> NDArray[np.uint32]:
        return self.records[field][:, index]

    def half(self, field: str) -> NDArray[np.float32]:
        return self.records[field].astype(np.float32).reshape(-1, 1, 1)

    def read(self, reader: Reader, count: int) -> NDArray[np.uint8]:
        words = [reader(self, index) for index in range(count // 4)]
        return np.stack(words, axis=1).view(np.uint8)
