"""The formats of Hugging Face checkpoints: a few families, each with variants.

Their blocks are ours, and are stored in files and pickles. docs/checkpoints.md specifies them, and
they must never change. A span is the run of weights that share a scale here: a maker's larger
group repeats its scale in each span, so that no kernel depends on a matrix's shape.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .blocks import Block, fields, planes
from .layout import Layout
from .small_floats import DOUBLED_E2M1, e4m3_magnitude

NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FP4_LEVELS = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3))
WHOLE_SPANS = 32, 64, 128  # each fills a block; shorter spans share a block of 32
_SPANS = 8, 16, *WHOLE_SPANS
_BITS = tuple(range(1, 9))
_SCALE_DTYPES: dict[str, np.dtype[Any]] = {
    str(dtype): dtype for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))
}


def code_planes(bits: int) -> Iterator[tuple[str, int, int]]:
    """Codes are cut into planes of 8, 4, 2 or 1 bits: each one's field, first bit and width."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return zip(("qs", "qh", "qt"), itertools.accumulate([0, *widths]), widths, strict=False)


def e4m3(block: Block, byte: Any) -> Any:
    size = block.where(byte & 127 == 127, np.nan, e4m3_magnitude(block, byte))
    return (size.view(np.uint32) | (byte >> 7) << 31).view(np.float32)


def _nth(field: str, index: int) -> str:
    return f"{field}{index or ''}"


def _blocks_of(bits: int, span: int, **numbers: Any) -> dict[str, Any]:
    """The terms for blocks that hold these numbers for each span, and then the codes."""
    size = max(span, 32)

    def codes(block: Block, index: int) -> Any:
        return sum(
            planes(block, field, index, width, run=1) << first
            for field, first, width in code_planes(bits)
        )

    head = {_nth(name, i): kind for name, kind in numbers.items() for i in range(size // span)}
    body = {field: size * width // 8 for field, _, width in code_planes(bits)}
    record = fields(**head, **body)
    return {"fields": record, "block_size": size, "bits": bits, "codes": codes}


def _centre(bits: int) -> int:
    """Kernels take codes as int8, and sum longer runs of wide ones if they centre on 0."""
    return 1 << bits - 1 if bits > 4 else 0


def _with_zero_point(
    bits: int, span: int, zero_of: Callable[[Block, int], Any], **numbers: Any
) -> dict[str, Any]:
    """`d * (code - zero)`."""

    def by_column(block: Block, column: int, code: Any) -> Any:
        return block.number(_nth("d", column // span)) * (code - zero_of(block, column // span))

    def dmin(block: Block) -> Any:
        return block.number("d") * (zero_of(block, 0) - _centre(bits))

    terms = _blocks_of(bits, span, **numbers)
    if span in WHOLE_SPANS:
        return terms | {"zero": _centre(bits), "dmin": dmin}
    return terms | {"group_size": span, "d": None, "by_column": by_column}


def _integers(bits: int, span: int, scale: str, symmetric: bool) -> dict[str, Any]:
    def stored(block: Block, index: int) -> Any:
        return block.word(_nth("z", index)).view(np.int32).astype(np.float32)

    d, middle = _SCALE_DTYPES[scale], 1 << bits - 1
    if not symmetric:
        return _with_zero_point(bits, span, stored, d=d, z="u1")
    if span in WHOLE_SPANS:
        return _blocks_of(bits, span, d=d) | {"zero": middle}
    return _with_zero_point(bits, span, lambda block, index: middle, d=d)


def _hqq(bits: int, span: int, scale: str) -> dict[str, Any]:
    d = _SCALE_DTYPES[scale]
    return _with_zero_point(bits, span, lambda block, i: block.number(_nth("z", i)), d=d, z=d)


def _affine(bits: int, span: int, scale: str) -> dict[str, Any]:
    def dmin(block: Block) -> Any:
        bias = block.number("m")
        return -(bias + block.number("d") * _centre(bits) if _centre(bits) else bias)

    d = _SCALE_DTYPES[scale]
    return _blocks_of(bits, span, d=d, m=d) | {"zero": _centre(bits), "dmin": dmin}


def _table(levels: tuple[float, ...], span: int, straddles: bool) -> dict[str, Any]:
    """A block that straddles two of the maker's groups changes scale at column `split`."""

    def by_column(block: Block, column: int, level: Any) -> Any:
        in_first = block.word("split").view(np.int32) > column
        return block.where(in_first, block.number("d"), block.number("d1")) * level

    if not straddles:
        return _blocks_of(4, span, d="f4") | {"levels": levels}
    terms = _blocks_of(4, span, d="f4", d1="f4", split="u1")
    return terms | {"levels": levels, "group_size": span, "d": None, "by_column": by_column}


def _fp8(span: int, scale: str) -> dict[str, Any]:
    return _blocks_of(8, span, d=_SCALE_DTYPES[scale]) | {"small_float": e4m3}


def _nvfp4_scaled() -> dict[str, Any]:
    def float_scale(block: Block, group: int) -> Any:
        return e4m3_magnitude(block, block.word("scales", group // 4) >> group % 4 * 8) * 0.5

    terms = _blocks_of(4, 128, d="f4", scales=8)
    return terms | {"group_size": 16, "levels": DOUBLED_E2M1, "float_scale": float_scale}


class Family(NamedTuple):
    summary: str
    terms: Callable[..., dict[str, Any]]
    choices: Mapping[str, tuple[Any, ...]]  # for each parameter
    usual: tuple[Any, ...]  # the variant that the name alone stands for
    encodable: bool = False


def _integer_family(summary: str, *usual: Any) -> Family:
    choices = {"bits": _BITS, "span": _SPANS, "scale": (*_SCALE_DTYPES,)}
    return Family(summary, _integers, choices | {"symmetric": (False, True)}, usual)


def _table_family(summary: str, levels: tuple[float, ...]) -> Family:
    choices = {"span": WHOLE_SPANS, "straddles": (False, True)}
    return Family(summary, functools.partial(_table, levels), choices, (64, False), True)


FAMILIES: Mapping[str, Family] = {
    "gptq": _integer_family(
        "GPTQ's codes; a scale and a zero point for each group", 4, 128, "float16", False
    ),
    "awq": _integer_family(
        "AWQ's codes; a scale and a zero point for each group", 4, 128, "float16", False
    ),
    "int": _integer_family(
        "integers of 1 to 8 bits; a scale and perhaps a zero point", 8, 128, "float32", True
    ),
    "affine": Family(
        "MLX's codes; a scale and a bias for each group",
        _affine,
        {"bits": (2, 3, 4, 5, 6, 8), "span": WHOLE_SPANS, "scale": (*_SCALE_DTYPES,)},
        (4, 64, "float16"),
        encodable=True,
    ),
    "hqq": Family(
        "HQQ's codes; a scale and a fractional zero point for each group",
        _hqq,
        {"bits": (1, 2, 3, 4, 5, 6, 8), "span": _SPANS, "scale": (*_SCALE_DTYPES,)},
        (4, 64, "float16"),
        encodable=True,
    ),
    "nf4": _table_family("4-bit codes into normal quantiles; a scale for each group", NF4_LEVELS),
    "fp4": _table_family("bitsandbytes' 4-bit floats; a scale for each group", FP4_LEVELS),
    "fp8": Family(
        "e4m3 floats; a scale for each group",
        _fp8,
        {"span": WHOLE_SPANS, "scale": (*_SCALE_DTYPES,)},
        (128, "float32"),
        encodable=True,
    ),
    "nvfp4_scaled": Family("nvfp4 times a float32 for the whole tensor", _nvfp4_scaled, {}, ()),
}
_VARIANTS: dict[tuple[Any, ...], Layout] = {}


def variant(name: str, /, **parameters: Any) -> Layout:
    """A family's layout, the same object each time. Parameters left out are the usual ones."""
    family = FAMILIES[name]
    chosen = dict(zip(family.choices, family.usual, strict=True)) | parameters
    for key, value in chosen.items():
        choices = family.choices.get(key, ())
        if value not in choices or type(value) is not type(choices[0]):
            raise ValueError(f"{name} has no variant with {key!r} {value!r}; it has {choices}")
    identity = name, *chosen.values()
    if identity not in _VARIANTS:
        layout = Layout(
            name=name,
            summary=family.summary,
            parameters=chosen,
            encodable=family.encodable,
            **family.terms(**chosen),
        )
        _VARIANTS.setdefault(identity, layout)  # of racing threads, one wins
    return _VARIANTS[identity]
