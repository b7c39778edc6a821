"""The table of formats, which drives dispatch, tests, benchmarks, the CLI and the docs."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from .layout import Block, Layout


def _bits(word: Any, first: int, count: int) -> Any:
    """Bits `first` to `first + count - 1` of each byte of a word."""
    return (word >> first) & (((1 << count) - 1) * 0x01010101)


def _nibbles(block: Block, field: str, index: int, run: int) -> Any:
    """Each run of words holds its first codes in the low nibbles and the next in the high ones."""
    runs, place = divmod(index, run)
    return _bits(block.word(field, runs // 2 * run + place), 4 * (runs % 2), 4)


def _six_bits(block: Block, index: int, which: int) -> Any:
    """Scales (`which` = 0) or minimums (1): the last four borrow the first four's top bits."""
    word = block.word("scales", which)
    if index == 0:
        return _bits(word, 0, 6)
    return _bits(block.word("scales", 2), 4 * which, 4) | _bits(word, 6, 2) << 4


def _q6_k_codes(block: Block, index: int) -> Any:
    low = _nibbles(block, "ql", index, run=16)
    return low | _bits(block.word("qh", index // 32 * 8 + index % 8), index // 8 % 4 * 2, 2) << 4


def _fields(**sizes: int) -> np.dtype[np.void]:
    """A block's fields in order, by their sizes in bytes: 2 is a float16, the rest are words."""
    return np.dtype(
        [(name, "<f2") if size == 2 else (name, "<u4", size // 4) for name, size in sizes.items()]
    )


_TABLE = (
    Layout(
        name="q4_0",
        summary="4-bit codes; a float16 scale for each 32",
        ggml_type=2,
        fields=_fields(d=2, qs=16),
        block_size=32,
        group_size=32,
        bits=4,
        zero=8,
        codes=lambda block, index: _nibbles(block, "qs", index, run=4),
    ),
    Layout(
        name="q4_k",
        summary="4-bit codes; a 6-bit scale and minimum for each 32",
        ggml_type=12,
        fields=_fields(d=2, dmin=2, scales=12, qs=128),
        block_size=256,
        group_size=32,
        bits=4,
        zero=0,
        codes=lambda block, index: _nibbles(block, "qs", index, run=8),
        scales=lambda block, index: _six_bits(block, index, 0),
        minimums=lambda block, index: _six_bits(block, index, 1),
        scale_range=(0, 63),
    ),
    Layout(
        name="q6_k",
        summary="6-bit codes; an 8-bit scale for each 16",
        ggml_type=14,
        fields=_fields(ql=128, qh=64, scales=16, d=2),
        block_size=256,
        group_size=16,
        bits=6,
        zero=32,
        codes=_q6_k_codes,
        scales=lambda block, index: block.word("scales", index),
        scale_range=(-128, 127),
    ),
    Layout(
        name="q8_0",
        summary="8-bit codes; a float16 scale for each 32",
        ggml_type=8,
        fields=_fields(d=2, qs=32),
        block_size=32,
        group_size=32,
        bits=8,
        zero=128,
        codes=lambda block, index: block.word("qs", index) ^ 0x80808080,
    ),
)

LAYOUTS: Mapping[str, Layout] = {layout.name: layout for layout in _TABLE}


@dataclass(frozen=True)
class Format:
    """The public description of a format: a block of `block_size` weights takes `block_bytes`."""

    name: str
    summary: str
    block_size: int
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size


class _AnyCase(dict[str, Format]):
    def __missing__(self, name: str) -> Format:
        if name not in self:
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


FORMATS: Mapping[str, Format] = MappingProxyType(
    _AnyCase({f.name: Format(f.name, f.summary, f.block_size, f.block_bytes) for f in _TABLE})
)


def find_layout(call: str, name: object) -> Layout:
    """The layout of the format that a user named, in any case."""
    if not isinstance(name, str):
        raise TypeError(f"{call}: format must be a name such as 'q4_k', got {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"{call}: unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return LAYOUTS[name.lower()]
