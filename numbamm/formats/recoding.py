"""Rearranging the bits of a block, without loss, into an order that vectors read more cheaply."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Bits as symbols: `1 << n` stands for bit n of the block, so `^` combines them as it would bits.
Bits: TypeAlias = NDArray[np.object_]


class Recoding:
    """A change of a block's bits, described by moving them about and combining them with `^`.

    The way back is worked out from the description, so the two can't disagree.
    """

    def __init__(self, block_bytes: int, describe: Callable[[Bits], Bits]) -> None:
        self._block_bytes, self._describe = block_bytes, describe

    def apply(self, data: NDArray[np.uint8], *, undo: bool = False) -> NDArray[np.uint8]:
        """Recode rows of whole blocks."""
        change = self._backward if undo else self._forward
        return change(data.reshape(-1, self._block_bytes)).reshape(data.shape)

    def followed_by(self, count: int) -> "Recoding":
        """The same change, of a block that has `count` more bytes, which stay as they are."""
        end = 8 * self._block_bytes
        return Recoding(
            self._block_bytes + count,
            lambda bits: np.concatenate([self._describe(bits[:end]), bits[end:]]),
        )

    @cached_property
    def _sources(self) -> list[int]:
        symbols = np.array([1 << bit for bit in range(8 * self._block_bytes)], object)
        return [*self._describe(symbols)]

    @cached_property
    def _forward(self) -> "_ByteTables":
        return _ByteTables(self._sources)

    @cached_property
    def _backward(self) -> "_ByteTables":
        return _ByteTables(_inverse(self._sources))


class _ByteTables:
    """Each new byte as the `^` of table entries, one for each old byte that it depends on."""

    def __init__(self, sources: Sequence[int]) -> None:
        size = len(sources) // 8
        rows = np.array([[*source.to_bytes(size, "little")] for source in sources], np.uint8)
        masks = rows.reshape(size, 8, size).transpose(0, 2, 1)  # by new byte, old byte and new bit
        values = np.arange(256, dtype=np.uint8)
        self._steps: list[tuple[Any, Any, bytes | None]] = []
        for new, old in np.argwhere(masks.any(axis=2)):
            parities = np.bitwise_count(values[:, None] & masks[new, old]) & 1
            table = np.packbits(parities, bitorder="little").tobytes()
            self._steps.append((new, old, None if table == values.tobytes() else table))

    def __call__(self, blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
        columns = [column.tobytes() for column in blocks.T]
        result = np.zeros(blocks.shape[::-1], np.uint8)
        for new, old, table in self._steps:
            result[new] ^= np.frombuffer(columns[old].translate(table), np.uint8)
        return np.ascontiguousarray(result.T)


def _inverse(sources: Sequence[int]) -> list[int]:
    """Each old bit in terms of the new ones, by Gauss-Jordan elimination."""
    count = len(sources)
    rows = [source | 1 << count + new for new, source in enumerate(sources)]
    for old in range(count):
        bit = 1 << old
        pivot = rows.pop(next(row for row in range(old, count) if rows[row] & bit))
        rows = [row ^ pivot if row & bit else row for row in rows]
        rows.insert(old, pivot)
    return [row >> count for row in rows]
