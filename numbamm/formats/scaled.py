"""GGUF's formats with a scale for each matrix on top, as nvfp4 needs for its narrow range.

In memory, each block is followed by a copy of its row's scale. That makes one more layout, so
every kernel applies the scale without knowing of it, and any choice of rows keeps it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .blocks import Block
from .layout import Layout

_FIELD, _DTYPE = "matrix_scale", np.dtype("<f4")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scaled(Layout):
    plain: Layout

    def __repr__(self) -> str:
        return f"{self.plain!r} scaled"

    def attach(self, blocks: NDArray[np.uint8], scale: NDArray[np.float32]) -> NDArray[np.uint8]:
        """From rows of plain blocks, and a scale for each row."""
        size = self.plain.block_bytes
        rows, count = len(blocks), blocks.shape[1] // size
        joined = np.empty((rows, count, self.block_bytes), np.uint8)
        joined[..., :size] = blocks.reshape(rows, count, size)
        joined[..., size:].view(_DTYPE)[...] = scale[:, None, None]
        return joined.reshape(rows, count * self.block_bytes)

    def detach(self, data: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """The reverse, for rows with any leading axes. The scales are (..., 1)."""
        size, count = self.plain.block_bytes, data.shape[-1] // self.block_bytes
        joined = data.reshape(*data.shape[:-1], count, self.block_bytes)
        scale = joined[..., 0, size:].copy().view(_DTYPE)
        return joined[..., :size].copy().reshape(*data.shape[:-1], count * size), scale


_LAYOUTS: dict[Layout, Scaled] = {}


def scaled(plain: Layout) -> Scaled:
    """The same object each time."""
    if plain not in _LAYOUTS:
        terms = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        terms |= {
            "ggml_type": None,
            "fields": np.dtype([*plain.fields.descr, (_FIELD, _DTYPE)]),
            "recoding": plain.recoding and plain.recoding.followed_by(_DTYPE.itemsize),
            "d": _times_scale(plain.d),
            "dmin": plain.dmin and _times_scale(plain.dmin),
        }
        _LAYOUTS.setdefault(plain, Scaled(plain=plain, **terms))  # of racing threads, one wins
    return _LAYOUTS[plain]


def unscaled(layout: Layout) -> Layout:
    return layout.plain if isinstance(layout, Scaled) else layout


def _times_scale(number: Callable[[Block], Any] | None) -> Callable[[Block], Any]:
    return lambda block: number(block) * block.number(_FIELD) if number else block.number(_FIELD)
