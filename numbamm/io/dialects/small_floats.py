"""FP8, MXFP4 and NVFP4, which several makers share, and the rules of gpt-oss."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._integers import ceildiv
from ...formats.families import variant
from ...formats.storage import Rows
from ...formats.table import LAYOUTS
from ...ops.array import QuantizedArray
from ..files import quoted
from .layers import E4M3, E8M0, FLOATS, Layer, Rule
from .repacking import (
    Codes,
    as_rows,
    layout_for,
    match_tile,
    repacked,
    row_numbers,
    span_starts,
    stream_codes,
    tiled,
    transposed_codes,
)

_FUSED = "gate_up_proj", "down_proj"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def fp8(
    layer: Layer, codes: Codes, scales: NDArray[Any], tiles: Iterable[tuple[int, int]]
) -> QuantizedArray:
    """e4m3 codes times the scale of their tile, which may also be a row or a matrix."""
    if scales.itemsize == 1:  # powers of two, all of which a bfloat16 holds
        scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)
    tile, scales = match_tile(layer, scales, codes.shape, tiles)
    layout = layout_for(layer, "fp8", tile[1], codes.shape[-1], scale=str(scales.dtype))
    return tiled(layout, codes, tile, d=scales)


def scaled_fp8(
    layer: Layer, weight: str, scale: str, tiles: list[tuple[int, int]], *, divides: bool = False
) -> QuantizedArray:
    """`fp8` of the tensors with these suffixes. Experts stored as (E, K, N) are transposed."""
    values, scales = layer.matrices(weight, E4M3), layer.array(scale, (*FLOATS, *E8M0))
    if divides:
        with np.errstate(all="ignore"):  # as in the kernels, bad scales just give bad weights
            scales = 1 / layer.array(scale, FLOATS).astype(np.float32)
    if not _is_transposed(layer, weight):
        return fp8(layer, stream_codes(values, 8), scales, tiles)
    scales = scales.swapaxes(1, 2) if scales.ndim == 3 else scales
    return fp8(layer, transposed_codes(values), scales, [(b, a) for a, b in tiles])


def _is_transposed(layer: Layer, weight: str) -> bool:
    """Whether fused experts are (E, K, N), which their two projections tell between them."""
    module, _, leaf = (layer.stem + weight).rpartition(".")
    pair = [layer.stored.tensors.get(f"{module}.{name}") for name in _FUSED]
    match [entry.shape for entry in pair if entry and leaf in _FUSED]:
        case [(_, width, doubled), (_, hidden, outputs)]:
            return (doubled, width) == (2 * hidden, outputs)
    return False


def mxfp4(layer: Layer, codes: Codes, suffix: str) -> QuantizedArray:
    *leading, columns = codes.shape
    stored = layer.array(suffix, (*E8M0, *FLOATS), (*leading, ceildiv(columns, 32)))
    if stored.itemsize > 1:
        with np.errstate(all="ignore"):
            floats, stored = stored.astype(np.float32), stored.astype(ml_dtypes.float8_e8m0fnu)
        if (stored.astype(np.float32) != floats).any():
            raise layer.refusal(f"{quoted(layer.stem + suffix)} must hold powers of two")
    scales = stored.view(np.uint8)
    if scales.max() == 255:
        raise layer.refusal("one of its scales is NaN")
    return tiled(LAYOUTS["mxfp4"], codes, (1, 32), e=scales)


def nvfp4(layer: Layer, codes: Codes, suffix: str, factor: ArrayLike | None) -> QuantizedArray:
    """`factor` is for the tensor, or for each matrix. Without one, this is GGUF's format."""
    *leading, columns = codes.shape
    shape = *leading, ceildiv(columns, 16)
    scales = layer.array(suffix, (*E4M3, np.uint8), shape).view(np.uint8)
    if scales.max() >= 127:
        raise layer.refusal("one of its scales is negative or NaN")
    if factor is None:
        return tiled(LAYOUTS["nvfp4"], codes, (1, 16), scales=scales)
    factors, matrices = np.reshape(factor, -1), math.prod(leading[:-1])
    if len(factors) not in (1, matrices):
        raise layer.refusal(f"it has {len(factors)} global scales for {matrices} matrices")
    if not (abs(factors) <= _FLOAT32_MAX).all():
        raise layer.refusal("its global scale is out of range")
    layout, table = variant("nvfp4_scaled"), as_rows(scales)
    across, height = span_starts(layout, columns) // 16, len(table) // len(factors)

    def numbers(rows: Rows) -> dict[str, NDArray[Any]]:
        d = factors[row_numbers(rows) // height, None].astype(np.float32)
        d = d.repeat(layout.blocks_in(columns), axis=1)
        return {"d": d, "scales": table[rows].take(across, axis=1)}

    return repacked(layout, codes, numbers, 16, [scales])


def _gpt_oss(separator: str, layer: Layer) -> QuantizedArray:
    blocks = layer.array(f"{separator}blocks", (np.uint8,))
    codes = stream_codes(blocks.reshape(*blocks.shape[:-2], -1), 4)
    return mxfp4(layer, codes, f"{separator}scales")


def _is_gpt_oss(separator: str, layer: Layer) -> bool:
    if not (layer.holds_codes(f"{separator}blocks") and layer.holds_codes(f"{separator}scales")):
        return False
    shape = layer.stored.tensors[f"{layer.stem}{separator}blocks"].shape
    return len(shape) > 2 and shape[-1] == 16


# transformers has `down_proj_blocks`, and OpenAI's own files have `mlp2_weight.blocks`.
MXFP4_RULES = [
    Rule(f"{s}blocks", (f"{s}scales",), partial(_gpt_oss, s), partial(_is_gpt_oss, s), suffix)
    for s, suffix in (("_", ".weight"), (".", ""))
]
