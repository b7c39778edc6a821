"""compressed-tensors. Its config lists schemes, and a layer's tensors show which is its own."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from ..settings import Settings
from .layers import E4M3, FLOATS, INTEGERS, Layer, Rule
from .repacking import as_rows, integers, match_tile, signed_codes, sort_groups, stream_codes
from .small_floats import mxfp4, nvfp4, scaled_fp8

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"
_PARTS = "", "_packed", "_zero_point", "_g_idx", "_global_scale"


class _Scheme(NamedTuple):
    is_integer: bool
    bits: int
    tiles: list[tuple[int, int]]  # besides a row and the matrix
    needs: frozenset[str]  # tensors without which a layer would be misread


def rules(config: Settings) -> list[Rule]:
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    config.section("transform_config").forbid("config_groups", "transformed weights")
    groups, schemes = config.section("config_groups"), []
    formats = {config.choice("format", _FORMATS, "dense")}
    for group in map(groups.section, groups.values):
        if group.get("format"):
            formats.add(group.choice("format", _FORMATS))
        if group.get("weights"):
            schemes.append(_scheme(group.section("weights")))
    # Until a model is compressed, its weights are floats that the scales beside them don't change.
    all_compressed = config.get("quantization_status") == "compressed" and "dense" not in formats

    def is_compressed(layer: Layer) -> bool:
        has_codes = layer.has("_packed") or layer.holds_codes("")
        return has_codes or (all_compressed and layer.holds_matrices(""))

    read = partial(_read, schemes)
    return [Rule("_scale", _PARTS, read, is_compressed, suffix="", notes=("_shape",))]


def _scheme(weights: Settings) -> _Scheme:
    is_integer = weights.choice("type", ("int", "float"), "int") == "int"
    bits = weights.choice("num_bits", range(1, 9) if is_integer else (4, 8), 8)
    is_grouped = weights.get("group_size", -1) != -1
    strategy = weights.choice("strategy", _STRATEGIES, "group" if is_grouped else "tensor")
    tiles = [(1, weights.size("group_size"))] if is_grouped else []
    if strategy == "block":
        tiles = [weights.tile("block_structure")]
    needs = {
        "_zero_point": weights.get("symmetric") is False,
        "_g_idx": weights.get("actorder") in ("group", "dynamic", True),
    }
    return _Scheme(is_integer, bits, tiles, frozenset(filter(needs.get, needs)))


def _read(schemes: list[_Scheme], layer: Layer) -> QuantizedArray:
    if layer.has("_packed"):
        words = layer.matrices("_packed", (np.int32, np.uint8))
    else:
        words = layer.matrices("", (np.int8, *E4M3))
    schemes = [scheme for scheme in schemes if scheme.is_integer == (words.dtype.kind == "i")]
    if not schemes:
        raise layer.refusal(f"config_groups has no scheme for weights of {words.dtype}")
    if words.dtype.kind == "i":
        return _integers(layer, schemes, words)
    if layer.has("_g_idx") or (
        layer.has("_zero_point") and layer.array("_zero_point", (*E4M3, *FLOATS, np.uint8)).any()
    ):
        raise layer.refusal("floats with act-order or zero points are not supported")
    if not layer.has("_packed"):
        return scaled_fp8(layer, "", "_scale", [t for scheme in schemes for t in scheme.tiles])
    codes = stream_codes(words, 4)
    if not layer.has("_global_scale"):
        return mxfp4(layer, codes, "_scale")
    divisor = layer.number("_global_scale")
    return nvfp4(layer, codes, "_scale", 1 / divisor if divisor else math.inf)


def _integers(layer: Layer, schemes: list[_Scheme], words: NDArray[np.integer]) -> QuantizedArray:
    if words.itemsize == 1:
        bits, codes = 8, signed_codes(words)
    else:
        shape = layer.shape(layer.array("_shape", INTEGERS, (words.ndim,)).tolist())
        schemes = [
            s for s in schemes if words.shape == (*shape[:-1], ceildiv(shape[-1] * s.bits, 32))
        ]
        if len({scheme.bits for scheme in schemes}) != 1:
            raise layer.refusal(
                f"words of shape {words.shape} must hold shape {shape} in just one of the config's"
                " widths, without padding"
            )
        bits = schemes[0].bits
        codes = stream_codes(words, bits, shape[-1])
    for suffix in "_zero_point", "_g_idx":
        if all(suffix in scheme.needs for scheme in schemes):
            layer.array(suffix)
    tiles = [tile for scheme in schemes for tile in scheme.tiles]
    tile, scales = match_tile(layer, layer.array("_scale", FLOATS), codes.shape, tiles)
    if layer.has("_g_idx") and (layer.array("_g_idx", INTEGERS) != -1).any():  # -1 is unset
        size, order = sort_groups(layer, "_g_idx", codes.shape[-1])
        if size != tile[1]:
            raise layer.refusal(f"weight_g_idx has groups of {size}, not {tile[1]}")
        codes = codes._replace(order=order)
    zeros = _zeros(layer, bits, scales.shape) if layer.has("_zero_point") else None
    return integers(layer, "int", bits, codes, tile, scales, zeros)


def _zeros(layer: Layer, bits: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """As unsigned codes. They are signed bytes, or packed down the rows."""
    *leading, rows, groups = shape
    stored, middle = layer.array("_zero_point", (np.int8, np.int32)), 1 << bits - 1
    if stored.dtype == np.int32:
        words = layer.array("_zero_point", shape=(*leading, ceildiv(rows * bits, 32), groups))
        zeros = read_stream(as_rows(words.swapaxes(-1, -2)), bits, rows)
        return zeros.reshape(*leading, groups, rows).swapaxes(-1, -2)
    if stored.shape != layer.array("_scale").shape or not (
        -middle <= stored.min() <= stored.max() < middle
    ):
        raise layer.refusal(f"weight_zero_point must have {bits}-bit values, one for each scale")
    zeros = stored.reshape(-1).view(np.uint8) + middle
    return np.broadcast_to(zeros, math.prod(shape)).reshape(shape)
