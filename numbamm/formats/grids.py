"""GGUF's grid formats, in which an index picks four or eight weights from a fixed table.

Looking up is most of the work, so the tables are re-encoded with one word to an entry. An entry's
bytes or nibbles leave a bit free for each weight's sign, and a byte shuffle then gives the values.
"""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, Reader, Word, fields, planes
from .layout import Codebook, Layout
from .recoding import Bits, Recoding

_EACH_BYTE, _EACH_NIBBLE = 0x01010101, 0x11111111
_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which of eight weights each nibble of a word stands for


@dataclass(frozen=True)
class _Grid:
    name: str  # in the `gguf` package
    levels: tuple[int, ...]  # the values that occur in it
    checksum: int  # compiled kernels hold a copy and are saved, so the grid must never change

    def points(self) -> NDArray[np.uint8]:
        """Places in `levels`: a row of four or eight for each index."""
        import gguf.quants  # here, to keep it out of `import numbamm`

        maker = getattr(gguf.quants, self.name)
        maker.init_grid()
        values = maker.grid.reshape(maker.grid_shape).astype(np.int8)
        if zlib.crc32(values.tobytes()) != self.checksum:
            raise RuntimeError(f"the installed gguf package has an unknown {self.name} grid")
        return np.asarray(np.searchsorted(self.levels, values), np.uint8)

    @functools.cached_property
    def entries(self) -> NDArray[np.uint32]:
        """Each point as one word: four places in its bytes, or eight in its nibbles."""
        places = self.points().view("<u4")
        return np.asarray(places[:, 0] | places[:, 1] << 4 if places.shape[1] > 1 else places[:, 0])


def _odd(scales: Any) -> Any:
    """2s + 1 in each byte."""
    return scales + scales | _EACH_BYTE


def _once(reader: Reader) -> Reader:
    return lambda block, index: block.once(reader, index)


# The iq2 and iq3 families: magnitudes from the grid, and a sign for each weight.


class _Parts(NamedTuple):
    """The bits of a block that follow `d`. Each part has a row for each of its values."""

    indices: Bits
    signs: Bits  # of eight weights; with only seven, the eighth makes the minus signs even
    scales: Bits


def _iq2_xxs_parts(bits: Bits) -> _Parts:
    indices, signs, scales = np.split(bits.reshape(8, 64), [32, 60], axis=1)
    return _Parts(indices.reshape(32, 8), signs.reshape(32, 7), scales)


def _iq2_xs_parts(bits: Bits) -> _Parts:
    codes = bits[:512].reshape(32, 16)
    return _Parts(codes[:, :9], codes[:, 9:], bits[512:].reshape(16, 4))


def _iq2_s_parts(bits: Bits) -> _Parts:
    low, signs, high, scales = np.split(bits, [256, 512, 576])
    indices = np.hstack([low.reshape(32, 8), high.reshape(32, 2)])
    return _Parts(indices, signs.reshape(32, 8), scales.reshape(16, 4))


def _iq3_xxs_parts(bits: Bits) -> _Parts:
    words = bits[512:].reshape(8, 32)
    return _Parts(bits[:512].reshape(64, 8), words[:, :28].reshape(32, 7), words[:, 28:])


def _iq3_s_parts(bits: Bits) -> _Parts:
    low, high, signs, scales = np.split(bits, [512, 576, 832])
    indices = np.hstack([low.reshape(64, 8), high.reshape(64, 1)])
    return _Parts(indices, signs.reshape(32, 8), scales.reshape(8, 4))


def _interleaved(values: Bits) -> Bits:
    """The bits of some values in the order in which `planes` reads them."""
    width = values.shape[1]
    return values.reshape(-1, 8 // width, 4, width).swapaxes(1, 2).ravel() if width else values


def _sign_words(signs: Bits) -> Bits:
    """A word for each 32 weights, in which bit n of each nibble belongs to the nth eight.

    Seven signs become running parities, whose differences are all eight. That leaves the top
    nibbles of the first seven words free to hold the eighth word.
    """
    if signs.shape[1] == 8:
        return signs[:, _NIBBLE_ORDER].reshape(8, 4, 8).swapaxes(1, 2)
    running = np.bitwise_xor.accumulate(signs[:, _NIBBLE_ORDER[:7]], axis=1)
    nibbles = running.reshape(8, 4, 7).swapaxes(1, 2)
    return np.concatenate([nibbles[:7], nibbles[7, :, None]], axis=1)


def _plain_signs(block: Block, index: int) -> Any:
    return block.word("signs", index)


def _even_signs(block: Block, index: int) -> Any:
    if index < 7:
        running = block.word("signs", index) & 0x0FFFFFFF
    else:
        running = sum(block.word("signs", word) >> 28 << 4 * word for word in range(7))
    return running ^ running << 4


def _write_signs(flags: Sequence[Any], half: Any, *, even: bool) -> Iterator[tuple[Word, Any]]:
    yield ("d", 0), half
    for index in range(8):
        word: Any = sum(
            flags[32 * index + 8 * eight + weight] << 4 * nibble + eight
            for eight in range(4)
            for nibble, weight in enumerate(_NIBBLE_ORDER)
        )
        for shift in (4, 8, 16) if even else ():  # running parities, of which the last is 0
            word ^= word << shift
        if even and index == 7:
            yield from ((("signs", n), word >> 4 * n << 28) for n in range(7))
        else:
            yield ("signs", index), word


def _signed_grid(
    grid: _Grid,
    parts_of: Callable[[Bits], _Parts],
    *,
    block_bytes: int,
    unit: float,
    **description: Any,
) -> Layout:
    """A format whose weights are `d * unit * (2 * scale + 1) * sign * magnitude`."""
    sizes = parts_of(np.empty(8 * (block_bytes - 2), object))
    lookups, high_bits = len(sizes.indices), sizes.indices.shape[1] - 8
    even = sizes.signs.shape[1] == 7
    signs = _even_signs if even else _plain_signs
    entry_words = 64 // lookups  # words of codes from one entry: its bytes, or each half of them
    zero, sign_place = grid.levels[-1], (len(grid.levels) - 1).bit_length()
    magnitudes = np.resize(grid.levels, 1 << sign_place)
    values = np.resize(zero + np.append(magnitudes, -magnitudes), 16).astype(np.uint8)

    def recode(bits: Bits) -> Bits:
        indices, signs, scales = parts_of(bits[16:])
        low, high = indices[:, :8], indices[:, 8:]
        parts = bits[:16], low, _interleaved(high), _sign_words(signs), _interleaved(scales)
        return np.concatenate(parts, axis=None)

    def high_bytes(block: Block, index: int) -> Any:
        return planes(block, "qh", index, high_bits, run=1)

    def signed_entry(block: Block, index: int) -> Any:
        entry = block.entry(grid.entries, "qs", index, high)
        group, place = divmod(index, lookups // 8)
        eight, half = divmod(place * entry_words, 2)
        word, shift = block.once(signs, group), sign_place - (eight + 4 * half)
        word = word << shift if shift > 0 else word >> -shift
        return entry | word & (_EACH_NIBBLE if entry_words == 2 else _EACH_BYTE) << sign_place

    def codes(block: Block, index: int) -> Any:
        entry, half = divmod(index, entry_words)
        # Where nibbles are used, their top bits are clear, so the shift leaves bytes below 128.
        return block.pick(values, block.once(signed_entry, entry) >> 4 * half)

    write, high = functools.partial(_write_signs, even=even), high_bytes if high_bits else None
    return Layout(
        name=grid.name.lower(),
        fields=fields(
            d="f2",
            qs=lookups,
            **({"qh": lookups * high_bits // 8} if high_bits else {}),
            signs=sizes.signs.size // 8,
            scales=sizes.scales.size // 8,
        ),
        recoding=Recoding(block_bytes, recode),
        block_size=256,
        group_size=256 // len(sizes.scales),
        bits=(2 * zero).bit_length(),
        codes=codes,
        codebook=Codebook(grid.levels, grid.points, unit, high, write, even_signs=even),
        zero=zero,
        top_code=2 * zero,
        d=lambda block: block.number("d") * unit,
        scales=_once(lambda block, index: _odd(planes(block, "scales", index, 4, run=1))),
        scale_range=(0, 31),
        **description,
    )


# The iq1 family: -1, 0 or 1 from the grid, moved up or down by an eighth.

_TERNARY = _Grid("IQ1_S", (-1, 0, 1), 0xB85E6CCF)
_MOVED_DOWN = 4 * _EACH_NIBBLE  # in the place of the signs
_EIGHTHS = np.resize(9 + np.array([-7, 1, 9, 0, -9, -1, 7, 0]), 16).astype(np.uint8)


def _threes(half: Any) -> Any:
    """The lowest twelve bits, three to each byte of a word."""
    sixes = half & 0x3F | (half & 0xFC0) << 10
    return (sixes | sixes << 5) & 0x07070707


def _iq1_s_high_bytes(block: Block, index: int) -> Any:
    return _threes(block.word("qh", index))


def _iq1_s_move(block: Block, group: int) -> Any:
    return (block.word("qh", group).view(np.int32) << 16 >> 31).view(np.uint32) & _MOVED_DOWN


def _iq1_s_entry(block: Block, index: int) -> Any:
    entry = block.entry(_TERNARY.entries, "qs", index, _iq1_s_high_bytes)
    return entry | block.once(_iq1_s_move, index // 4)


def _iq1_s_scales(block: Block, index: int) -> Any:
    return _odd(sum((block.word("qh", 4 * index + n) >> 12 & 7) << 8 * n for n in range(4)))


def _write_iq1_s(flags: Sequence[Any], half: Any) -> Iterator[tuple[Word, Any]]:
    yield ("d", 0), half
    yield from ((("qh", group), flag << 15) for group, flag in enumerate(flags[::32]))


@functools.cache
def _iq1_m_entries() -> NDArray[np.uint32]:
    """Each index has its own move, which serves as its top bit."""
    return np.append(_TERNARY.entries, _TERNARY.entries | _MOVED_DOWN)


def _iq1_m_high_bytes(block: Block, index: int) -> Any:
    return planes(block, "qh", index, 4, run=1)


def _iq1_m_entry(block: Block, index: int) -> Any:
    return block.entry(_iq1_m_entries(), "qs", index, _iq1_m_high_bytes)


def _iq1_m_d(block: Block, _index: int) -> Any:
    return block.half(sum(block.word("scales", n) >> 12 << 4 * n for n in range(4))) * 0.125


def _write_iq1_m(flags: Sequence[Any], half: Any) -> Iterator[tuple[Word, Any]]:
    yield from ((("scales", n), (half >> 4 * n & 15) << 12) for n in range(4))
    for index, flag in enumerate(flags[::8]):
        yield ("qh", index // 8), flag << 8 * (index % 4) + 4 * (index // 4 % 2) + 3


_ternary_codebook = functools.partial(Codebook, (-8, 0, 8), _TERNARY.points, 1 / 8)


def _ternary_grid(entry: Reader, scales: Reader, **description: Any) -> Layout:
    def codes(block: Block, index: int) -> Any:
        return block.pick(_EIGHTHS, block.once(entry, index // 2) >> 4 * (index % 2))

    return Layout(
        block_size=256,
        bits=5,
        codes=codes,
        zero=9,
        top_code=18,
        scales=_once(scales),
        scale_range=(0, 15),
        **description,
    )


_IQ2_LEVELS = 8, 25, 43

LAYOUTS = (
    _ternary_grid(
        _iq1_s_entry,
        _iq1_s_scales,
        name="iq1_s",
        summary="eight weights from a grid of 2048; a 3-bit scale and a shift for each 32",
        ggml_type=19,
        codebook=_ternary_codebook(_iq1_s_high_bytes, _write_iq1_s, shift_span=32),
        fields=fields(d="f2", qs=32, qh="(8,)<u2"),
        d=lambda block: block.number("d") * 0.125,
    ),
    _ternary_grid(
        _iq1_m_entry,
        lambda block, index: _odd(_threes(block.word("scales", index))),
        name="iq1_m",
        summary="iq1_s's grid; a shift for each 8 and a 3-bit scale for each 16",
        ggml_type=29,
        codebook=_ternary_codebook(_iq1_m_high_bytes, _write_iq1_m, shift_span=8),
        fields=fields(qs=32, qh=16, scales="(4,)<u2"),
        streams={"qh": 4},
        group_size=16,
        d=lambda block: block.once(_iq1_m_d, 0),
    ),
    _signed_grid(
        _Grid("IQ2_XXS", _IQ2_LEVELS, 0x9924FF02),
        _iq2_xxs_parts,
        summary="eight magnitudes from a grid of 256, and signs; a 4-bit scale for each 32",
        ggml_type=16,
        block_bytes=66,
        unit=1 / 8,
    ),
    _signed_grid(
        _Grid("IQ2_XS", _IQ2_LEVELS, 0xFA1E1BFD),
        _iq2_xs_parts,
        summary="eight magnitudes from a grid of 512, and signs; a 4-bit scale for each 16",
        ggml_type=17,
        block_bytes=74,
        unit=1 / 8,
    ),
    _signed_grid(
        _Grid("IQ2_S", _IQ2_LEVELS, 0x25AE5BF1),
        _iq2_s_parts,
        summary="eight magnitudes from a grid of 1024, and signs; a 4-bit scale for each 16",
        ggml_type=22,
        block_bytes=82,
        unit=1 / 8,
    ),
    _signed_grid(
        _Grid("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), 0x07BA9ED0),
        _iq3_xxs_parts,
        summary="four magnitudes from a grid of 256, and signs; a 4-bit scale for each 32",
        ggml_type=18,
        block_bytes=98,
        unit=1 / 4,
    ),
    _signed_grid(
        _Grid("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), 0xF576E4F3),
        _iq3_s_parts,
        summary="four magnitudes from a grid of 512, and signs; a 4-bit scale for each 32",
        ggml_type=21,
        block_bytes=110,
        unit=1,
    ),
)
