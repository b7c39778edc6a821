"""Values as they travel: plain numbers of some width, or int8 codes with scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv

INT8_BLOCK = 128  # values to a scale
_NO_BLOCKS = np.zeros(1, np.int64)


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub"


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a gradient's residual and of its decoded values."""
    if is_integer(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def offsets(lengths: Any) -> NDArray[np.int64]:
    """Where pieces of these lengths start when laid end to end, and then where the last stops."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:], dtype=np.int64)
    return starts


def has_scales(decoded: np.dtype[Any], code: np.dtype[Any]) -> bool:
    return code == np.int8 and not is_integer(decoded)


def block_edges(
    decoded: np.dtype[Any], code: np.dtype[Any], counts: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The offsets of the blocks that share a scale, for tensors that send `counts` values."""
    if not has_scales(decoded, code):
        return _NO_BLOCKS
    counts = counts[counts > 0]
    last_blocks = np.cumsum(ceildiv(counts, INT8_BLOCK)) - 1
    lengths = np.full(last_blocks[-1] + 1 if counts.size else 0, INT8_BLOCK)
    lengths[last_blocks] = (counts - 1) % INT8_BLOCK + 1
    return offsets(lengths)


class Encoded(NamedTuple):
    codes: NDArray[Any]
    scales: NDArray[Any]  # in the decoded dtype; empty unless `has_scales`
    edges: NDArray[np.int64] = _NO_BLOCKS  # scale i covers the codes from edge i to edge i + 1

    @classmethod
    def plain(cls, values: NDArray[Any]) -> "Encoded":
        return cls(values, np.empty(0, working_dtype(values.dtype)))

    @classmethod
    def rounded(
        cls, values: NDArray[Any], code: np.dtype[Any], counts: NDArray[np.int64]
    ) -> "Encoded":
        """Round finite floats to nearest. Those too large for the codes decode to infinity."""
        decoded = working_dtype(values.dtype)
        with np.errstate(all="ignore"):
            if not has_scales(decoded, code):
                return cls(values.astype(code, copy=False), np.empty(0, decoded))
            values, edges = values.astype(decoded, copy=False), block_edges(decoded, code, counts)
            scales = np.maximum.reduceat(np.abs(values), edges[:-1]) / 127
            steps = values / np.repeat(np.where(scales > 0, scales, 1), np.diff(edges))
            return cls(np.rint(steps).clip(-127, 127).astype(np.int8), scales, edges)

    @classmethod
    def join(cls, parts: Sequence["Encoded"]) -> "Encoded":
        """Parts of one decoded dtype, end to end. If their codes differ, they are decoded."""
        if len({part.codes.dtype for part in parts}) > 1:
            return cls.plain(np.concatenate([part.decode() for part in parts]))
        codes = np.concatenate([part.codes for part in parts])
        if not parts[0].is_scaled:
            return cls(codes, parts[0].scales)
        edges = offsets(np.concatenate([np.diff(part.edges) for part in parts]))
        return cls(codes, np.concatenate([part.scales for part in parts]), edges)

    @property
    def is_scaled(self) -> bool:
        return has_scales(self.scales.dtype, self.codes.dtype)

    def part(self, start: int, stop: int) -> "Encoded":
        if not self.is_scaled:
            return Encoded(self.codes[start:stop], self.scales)
        first, last = self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(stop)
        edges = self.edges[first : last + 1].clip(start, stop) - start
        return Encoded(self.codes[start:stop], self.scales[first:last], edges)

    def decode(self) -> NDArray[Any]:
        if self.codes.dtype == self.scales.dtype:
            return self.codes
        with np.errstate(all="ignore"):
            if not self.is_scaled:
                return self.codes.astype(self.scales.dtype)
            values: NDArray[Any] = self.codes * np.repeat(self.scales, np.diff(self.edges))
            return values
