"""GGUF's formats of integer codes and of 16-entry tables. The field names are ggml's."""

from typing import Any

import numpy as np

from .blocks import Block, bits, fields, planes
from .layout import Layout
from .small_floats import DOUBLED_E2M1, e4m3_magnitude, half_e8m0

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _nibbles(block: Block, index: int) -> Any:
    return planes(block, "qs", index, 4, run=4)


def _five_bits(block: Block, index: int) -> Any:
    return _nibbles(block, index) | planes(block, "qh", index, 1, run=1) << 4


def _signed_bytes(block: Block, index: int) -> Any:
    return block.word("qs", index) ^ 0x80808080


def _minus_m(block: Block) -> Any:
    return -block.number("m")


def _dmin(block: Block) -> Any:
    return block.number("dmin")


def _six_bits(block: Block, index: int, which: int) -> Any:
    """Scales (`which` = 0) or minimums (1): the last four borrow the first four's top bits."""
    word = block.word("scales", which)
    if index == 0:
        return bits(word, 0, 6)
    return bits(block.word("scales", 2), 4 * which, 4) | bits(word, 6, 2) << 4


def _q3_k_scales(block: Block, index: int) -> Any:
    return (
        planes(block, "scales", index, 4, run=2) | bits(block.word("scales", 2), 2 * index, 2) << 4
    )


def _iq4_xs_scales(block: Block, index: int) -> Any:
    return (
        planes(block, "scales_l", index, 4, run=1)
        | _spread(block.word("scales_h") >> 8 * index) << 4
    )


def _spread(byte: Any) -> Any:
    """A byte's four pairs of bits, one in each byte of a word."""
    nibbles = (byte & 0x0F) | (byte & 0xF0) << 12
    return (nibbles | nibbles << 6) & 0x03030303


def trit_place(index: int) -> tuple[str, int, int]:
    """The field, the word and the digit that hold four of tq1_0's codes."""
    if index < 40:
        return "qs", index % 8, index // 8
    if index < 60:
        return "qs", 8 + index % 4, (index - 40) // 4
    return "qh", 0, index - 60


def _trits(block: Block, index: int) -> Any:
    """A byte is a fraction in base 3. Multiplying drops earlier digits and lifts out the next."""
    field, word, digit = trit_place(index)
    pairs = block.word(field, word).view(np.uint16)
    low, high = pairs * (3**digit << 8), (pairs & 0xFF00) * 3**digit
    low, high = ((half.astype(np.uint32) * 3 >> 16).astype(np.uint16) for half in (low, high))
    return low.view(np.uint32) | high.view(np.uint32) << 8


def _nvfp4_scale(block: Block, group: int) -> Any:
    byte = block.word("scales") >> 8 * group & 255
    return block.where(byte == 127, 0.0, e4m3_magnitude(block, byte) * 0.5)


_SIX_BIT_SCALES: dict[str, Any] = {
    "scales": lambda block, index: _six_bits(block, index, 0),
    "minimums": lambda block, index: _six_bits(block, index, 1),
    "scale_range": (0, 63),
    "dmin": _dmin,
}

LAYOUTS = (
    Layout(
        name="q4_0",
        summary="4-bit codes; a scale for each 32",
        ggml_type=2,
        fields=fields(d="f2", qs=16),
        block_size=32,
        bits=4,
        codes=_nibbles,
        zero=8,
    ),
    Layout(
        name="q4_1",
        summary="4-bit codes; a scale and an offset for each 32",
        ggml_type=3,
        fields=fields(d="f2", m="f2", qs=16),
        block_size=32,
        bits=4,
        codes=_nibbles,
        dmin=_minus_m,
    ),
    Layout(
        name="q5_0",
        summary="5-bit codes; a scale for each 32",
        ggml_type=6,
        fields=fields(d="f2", qh=4, qs=16),
        streams={"qh": 1},
        block_size=32,
        bits=5,
        codes=_five_bits,
        zero=16,
    ),
    Layout(
        name="q5_1",
        summary="5-bit codes; a scale and an offset for each 32",
        ggml_type=7,
        fields=fields(d="f2", m="f2", qh=4, qs=16),
        streams={"qh": 1},
        block_size=32,
        bits=5,
        codes=_five_bits,
        dmin=_minus_m,
    ),
    Layout(
        name="q8_0",
        summary="8-bit codes; a scale for each 32",
        ggml_type=8,
        fields=fields(d="f2", qs=32),
        block_size=32,
        bits=8,
        codes=_signed_bytes,
        zero=128,
    ),
    Layout(
        name="q8_1",
        summary="q8_0 with each block's sum",
        ggml_type=9,
        fields=fields(d="f2", s="f2", qs=32),
        block_size=32,
        bits=8,
        codes=_signed_bytes,
        zero=128,
    ),
    Layout(
        name="q2_k",
        summary="2-bit codes; a 4-bit scale and minimum for each 16",
        ggml_type=10,
        fields=fields(scales=16, qs=64, d="f2", dmin="f2"),
        block_size=256,
        group_size=16,
        bits=2,
        codes=lambda block, index: planes(block, "qs", index, 2, run=8),
        scales=lambda block, index: bits(block.word("scales", index), 0, 4),
        minimums=lambda block, index: bits(block.word("scales", index), 4, 4),
        scale_range=(0, 15),
        dmin=_dmin,
    ),
    Layout(
        name="q3_k",
        summary="3-bit codes; a 6-bit scale for each 16",
        ggml_type=11,
        fields=fields(hmask=32, qs=64, scales=12, d="f2"),
        block_size=256,
        group_size=16,
        bits=3,
        codes=lambda block, index: (
            planes(block, "qs", index, 2, run=8) | planes(block, "hmask", index, 1, run=8) << 2
        ),
        zero=4,
        scales=_q3_k_scales,
        scale_range=(-32, 31),
    ),
    Layout(
        name="q4_k",
        summary="4-bit codes; a 6-bit scale and minimum for each 32",
        ggml_type=12,
        fields=fields(d="f2", dmin="f2", scales=12, qs=128),
        block_size=256,
        bits=4,
        codes=lambda block, index: planes(block, "qs", index, 4, run=8),
        **_SIX_BIT_SCALES,
    ),
    Layout(
        name="q5_k",
        summary="5-bit codes; a 6-bit scale and minimum for each 32",
        ggml_type=13,
        fields=fields(d="f2", dmin="f2", scales=12, qh=32, qs=128),
        block_size=256,
        bits=5,
        codes=lambda block, index: (
            planes(block, "qs", index, 4, run=8) | planes(block, "qh", index, 1, run=8) << 4
        ),
        **_SIX_BIT_SCALES,
    ),
    Layout(
        name="q6_k",
        summary="6-bit codes; an 8-bit scale for each 16",
        ggml_type=14,
        fields=fields(ql=128, qh=64, scales=16, d="f2"),
        block_size=256,
        group_size=16,
        bits=6,
        codes=lambda block, index: (
            planes(block, "ql", index, 4, run=16) | planes(block, "qh", index, 2, run=8) << 4
        ),
        zero=32,
        scales=lambda block, index: block.word("scales", index) ^ 0x80808080,
        scale_range=(-128, 127),
    ),
    Layout(
        name="q8_k",
        summary="8-bit codes; a float32 scale for each 256, and sums",
        ggml_type=15,
        fields=fields(d="f4", qs=256, bsums=32),
        block_size=256,
        bits=8,
        codes=_signed_bytes,
        zero=128,
    ),
    Layout(
        name="iq4_nl",
        summary="4-bit codes into uneven levels; a scale for each 32",
        ggml_type=20,
        fields=fields(d="f2", qs=16),
        block_size=32,
        bits=4,
        codes=_nibbles,
        levels=_IQ4_LEVELS,
    ),
    Layout(
        name="iq4_xs",
        summary="iq4_nl's levels; a 6-bit scale for each 32",
        ggml_type=23,
        fields=fields(d="f2", scales_h="u2", scales_l=4, qs=128),
        streams={"scales_l": 4},
        block_size=256,
        bits=4,
        codes=_nibbles,
        levels=_IQ4_LEVELS,
        scales=_iq4_xs_scales,
        scale_range=(-32, 31),
    ),
    Layout(
        name="mxfp4",
        summary="4-bit floats; a power of two for each 32",
        ggml_type=39,
        fields=fields(e="u1", qs=16),
        block_size=32,
        bits=4,
        codes=_nibbles,
        levels=DOUBLED_E2M1,
        d=lambda block: half_e8m0(block, block.word("e")),
    ),
    Layout(
        name="nvfp4",
        summary="4-bit floats; an 8-bit float scale for each 16",
        ggml_type=40,
        fields=fields(scales=4, qs=32),
        block_size=64,
        group_size=16,
        bits=4,
        codes=lambda block, index: planes(block, "qs", index, 4, run=2),
        levels=DOUBLED_E2M1,
        d=None,
        float_scale=_nvfp4_scale,
    ),
    Layout(
        name="tq1_0",
        summary="-1, 0 or 1, five to a byte; a scale for each 256",
        ggml_type=34,
        fields=fields(qs=48, qh=4, d="f2"),
        block_size=256,
        bits=2,
        codes=_trits,
        zero=1,
        top_code=2,
    ),
    Layout(
        name="tq2_0",
        summary="-1, 0 or 1, four to a byte; a scale for each 256",
        ggml_type=35,
        fields=fields(qs=64, d="f2"),
        block_size=256,
        bits=2,
        codes=lambda block, index: planes(block, "qs", index, 2, run=8),
        zero=1,
    ),
    Layout(
        name="q1_0",
        summary="signs; a scale for each 128",
        ggml_type=41,
        fields=fields(d="f2", qs=16),
        streams={"qs": 1},
        block_size=128,
        bits=1,
        codes=lambda block, index: planes(block, "qs", index, 1, run=1),
        levels=(-1, 1),
    ),
    Layout(
        name="q2_0",
        summary="2-bit codes; a scale for each 64",
        ggml_type=42,
        fields=fields(d="f2", qs=16),
        streams={"qs": 2},
        block_size=64,
        bits=2,
        codes=lambda block, index: planes(block, "qs", index, 2, run=1),
        zero=1,
    ),
)
