"""The method fp8, which DeepSeek, transformers, GPTQModel and FBGEMM each write in their way."""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from ...ops.array import QuantizedArray
from ..settings import Settings
from . import modelopt
from .layers import E4M3, E8M0, FLOATS, Layer, Rule
from .repacking import stream_codes, transposed_codes
from .small_floats import fp8, mxfp4, scaled_fp8

_MX_TILE = 1, 32
# The suffixes of codes and of their scales. Despite its name, `weight_scale_inv` multiplies too.
_SPELLINGS = (
    ("", "_scale_inv"),
    ("", "_scale"),
    (".weight", ".scale"),
    (".weight", ".qscale_weight"),
)


def rules(config: Settings) -> list[Rule]:
    config.choice("fmt", ("e4m3",), "e4m3")
    tiles = [
        settings.tile("weight_block_size")
        for settings in config.with_overrides()
        if settings.get("weight_block_size")
    ]
    if "weight_block_size" not in config.values:
        tiles.append((128, 128))  # the default of transformers
    if config.get("weight_scale_semantics") or config.get("weight_scale_method"):
        for settings in config.with_overrides():
            settings.choice("weight_scale_semantics", ("inverse",), "inverse")
        return [_rule("", "_scale_inv", partial(_gptqmodel, tiles))]
    own = [_rule(w, s, partial(_read, w, s, tiles)) for w, s in _SPELLINGS]
    # ModelOpt keeps this method when it quantizes only the experts of such a model again.
    return [modelopt.nvfp4_rule(config), *own] if config.get("quant_algo") else own


def fbgemm_rules(config: Settings) -> list[Rule]:
    return [_rule("", "_scale", _fbgemm)]


def _rule(weight: str, scale: str, read: Callable[[Layer], QuantizedArray]) -> Rule:
    def applies(layer: Layer) -> bool:
        # Makers would apply a `_scale_inv` to wider floats too, so those can't pass for weights.
        return layer.holds_codes(weight) or (scale == "_scale_inv" and layer.holds_matrices(weight))

    return Rule(scale, (weight,), read, applies, suffix=weight)


def _read(weight: str, scale: str, tiles: list[tuple[int, int]], layer: Layer) -> QuantizedArray:
    """Whatever the config's tile, experts may be MXFP4, and a table of embeddings MXFP8."""
    if layer.dtype(weight) == np.int8:
        return mxfp4(layer, stream_codes(layer.matrices(weight, (np.int8,)), 4), scale)
    if layer.dtype(weight) == ml_dtypes.float4_e2m1fn:
        values = layer.matrices(weight, (ml_dtypes.float4_e2m1fn,))
        return mxfp4(layer, stream_codes(values, 8), scale)  # they come a byte each
    is_mx = layer.dtype(scale) in E8M0
    return scaled_fp8(layer, weight, scale, [*tiles, _MX_TILE] if is_mx else tiles)


def _gptqmodel(tiles: list[tuple[int, int]], layer: Layer) -> QuantizedArray:
    """Its `weight_scale_inv` really is the inverse."""
    return scaled_fp8(layer, "", "_scale_inv", tiles, divides=True)


def _fbgemm(layer: Layer) -> QuantizedArray:
    """Llama 4's experts are (E, K, N), with a scale for each of N along either axis."""
    values = layer.matrices("", E4M3)
    if values.ndim != 3:
        return scaled_fp8(layer, "", "_scale", [])
    (experts, _, rows), scales = values.shape, layer.array("_scale", FLOATS)
    if scales.shape not in ((experts, 1, rows), (experts, rows, 1)):
        raise layer.refusal(
            f"scales of shape {scales.shape} are not for the last axis of its codes"
        )
    return fp8(layer, transposed_codes(values), scales.reshape(experts, rows, 1), [])
