"""FP8, MXFP4 and NVFP4, which several makers share; and the rules of transformers and ModelOpt."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...formats.families import variant
from ...formats.storage import Rows
from ...formats.table import LAYOUTS
from ...ops.array import QuantizedArray
from .layers import E4M3, E8M0, FLOATS, Layer, Rule
from .repacking import (
    Codes,
    as_rows,
    layout_for,
    match_tile,
    repacked,
    span_starts,
    stream_codes,
    tiled,
)
from .settings import Settings

_MODELOPT_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"


def fp8(
    layer: Layer, codes: Codes, suffix: str, tiles: Iterable[tuple[int, int]]
) -> QuantizedArray:
    scales = layer.array(suffix, (*FLOATS, *E8M0))
    if scales.itemsize == 1:  # powers of two, all of which a bfloat16 holds
        scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)
    tile, scales = match_tile(layer, scales, codes.shape, tiles)
    layout = layout_for(layer, "fp8", tile[1], codes.shape[-1], scale=str(scales.dtype))
    return tiled(layout, codes, tile, d=scales)


def mxfp4(layer: Layer, codes: Codes, suffix: str) -> QuantizedArray:
    *leading, columns = codes.shape
    scales = layer.array(suffix, E8M0, (*leading, -(-columns // 32))).view(np.uint8)
    if scales.max() == 255:
        raise layer.refusal("one of its scales is NaN")
    return tiled(LAYOUTS["mxfp4"], codes, (1, 32), e=scales)


def nvfp4(layer: Layer, codes: Codes, suffix: str, factor: float | None) -> QuantizedArray:
    """Without a factor for the whole tensor, this is GGUF's format."""
    *leading, columns = codes.shape
    scales = layer.array(suffix, (*E4M3, np.uint8), (*leading, -(-columns // 16))).view(np.uint8)
    if scales.max() >= 127:
        raise layer.refusal("one of its scales is negative or NaN")
    if factor is None:
        return tiled(LAYOUTS["nvfp4"], codes, (1, 16), scales=scales)
    if not abs(factor) <= float(np.finfo(np.float32).max):
        raise layer.refusal("its global scale is out of range")
    layout, table = variant("nvfp4_scaled"), as_rows(scales)
    across = span_starts(layout, columns) // 16

    def numbers(rows: Rows) -> dict[str, NDArray[Any]]:
        chosen = table[rows].take(across, axis=1)
        d = np.full((len(chosen), layout.blocks_in(columns)), factor, np.float32)
        return {"d": d, "scales": chosen}

    return repacked(layout, codes, numbers, 16, [scales])


def _has_codes(layer: Layer) -> bool:
    return layer.holds_codes("")


def _scaled_fp8(suffix: str, tiles: list[tuple[int, int]], layer: Layer) -> QuantizedArray:
    return fp8(layer, stream_codes(layer.matrices("", E4M3), 8), suffix, tiles)


def fp8_rules(config: Settings) -> list[Rule]:
    """Despite its name, `weight_scale_inv` multiplies too."""
    config.choice("fmt", ("e4m3",), "e4m3")
    tiles = [config.tile("weight_block_size")] if config.get("weight_block_size") else []
    return [
        Rule(suffix, ("",), partial(_scaled_fp8, suffix, tiles), _has_codes, suffix="")
        for suffix in ("_scale_inv", "_scale")
    ]


def _modelopt(layer: Layer) -> QuantizedArray:
    if not layer.has("_scale_2"):
        return _scaled_fp8("_scale", [], layer)
    codes = stream_codes(layer.matrices("", (np.uint8,)), 4)
    return nvfp4(layer, codes, "_scale", layer.number("_scale_2"))


def modelopt_rules(config: Settings) -> list[Rule]:
    config.choice("quant_algo", _MODELOPT_ALGORITHMS)
    return [Rule("_scale", ("", "_scale_2"), _modelopt, _has_codes, suffix="")]


def _gpt_oss(separator: str, layer: Layer) -> QuantizedArray:
    blocks = layer.array(f"{separator}blocks", (np.uint8,))
    codes = stream_codes(blocks.reshape(*blocks.shape[:-2], -1), 4)
    return mxfp4(layer, codes, f"{separator}scales")


def _is_gpt_oss(separator: str, layer: Layer) -> bool:
    if not (layer.holds_codes(f"{separator}blocks") and layer.holds_codes(f"{separator}scales")):
        return False
    shape = layer.array(f"{separator}blocks").shape
    return len(shape) > 2 and shape[-1] == 16


# transformers has `down_proj_blocks`, and OpenAI's own files have `mlp2_weight.blocks`.
MXFP4_RULES = [
    Rule(f"{s}blocks", (f"{s}scales",), partial(_gpt_oss, s), partial(_is_gpt_oss, s), suffix)
    for s, suffix in (("_", ".weight"), (".", ""))
]
