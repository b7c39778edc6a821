"""bitsandbytes. Its 4-bit groups run through the flattened weight, across the ends of rows."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.families import variant
from ...formats.storage import Rows
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from ..files import printable, quoted
from ..settings import is_positive
from .layers import FLOATS, Layer, Rule
from .repacking import Codes, integers, repacked, row_numbers, signed_codes, span_starts

_STATE = ".quant_state.bitsandbytes__"
_PARTS = "", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
_GROUP_SIZES = [1 << power for power in range(5, 13)]
_STATE_KEYS = {"quant_type", "blocksize", "dtype", "shape"}
_STATE_KEYS |= {"nested_blocksize", "nested_dtype", "nested_offset"}
_MAX_STATE_BYTES = 1 << 16


def _four_bits(name: str, layer: Layer) -> QuantizedArray:
    state = _state(layer, name)
    shape, size = layer.shape(state.get("shape")), state.get("blocksize")
    if type(size) is not int or size not in _GROUP_SIZES:
        raise layer.refusal(f"blocksize must be one of {_GROUP_SIZES}, got {printable(size)}")
    total, columns = math.prod(shape), shape[-1]
    data = layer.array("").reshape(-1).view(np.uint8)  # `quant_storage` may disguise the bytes
    if len(data) != ceildiv(total, 2):
        raise layer.refusal(f"{len(data)} bytes are not 4-bit weights of shape {shape}")
    span = math.gcd(size, columns, 128)
    straddles = span < 32
    layout = variant(name, span=min(size, 128) if straddles else span, straddles=straddles)
    levels = layer.array(".quant_map", FLOATS, (16,)).astype(np.float32)
    if not np.allclose(levels, np.array(layout.levels), rtol=2.0**-8, atol=0):
        raise layer.refusal(f"its quant_map is not {name}'s")
    groups = ceildiv(total, size)
    absmax = layer.array(".absmax", shape=(groups,))
    scale_of, starts = _scales(layer, state, groups), span_starts(layout, columns)

    def numbers(rows: Rows) -> dict[str, NDArray[Any]]:
        group, place = np.divmod(row_numbers(rows)[:, None] * columns + starts, size)
        if not straddles:
            return {"d": scale_of(group)}
        return {
            "d": scale_of(group),
            "d1": scale_of(np.minimum(group + 1, groups - 1)),
            "split": np.minimum(size - place, layout.block_size).astype(np.uint8),
        }

    codes = Codes(shape, partial(_nibbles, data, columns), data)
    return repacked(layout, codes, numbers, size, [absmax])


def _state(layer: Layer, name: str) -> dict[str, Any]:
    text = layer.array(_STATE + name, (np.uint8,), (None,))
    try:
        state = json.loads(text[:_MAX_STATE_BYTES].tobytes())
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict) or state.get("quant_type") != name:
        raise layer.refusal(f"its quant_state is not a JSON object with quant_type {name}")
    if unknown := state.keys() - _STATE_KEYS:
        raise layer.refusal(f"its quant_state has the unknown key {quoted(min(unknown))}")
    return state


def _scales(
    layer: Layer, state: dict[str, Any], groups: int
) -> Callable[[NDArray[np.intp]], NDArray[np.float32]]:
    """A function from groups to their scales, which may be quantized in their turn."""
    if "nested_blocksize" not in state:
        absmax = layer.array(".absmax", FLOATS)
        return lambda group: absmax[group].astype(np.float32)
    size, offset = state["nested_blocksize"], state.get("nested_offset")
    if not is_positive(size) or type(offset) is not float:
        raise layer.refusal(
            "nested_blocksize must be a positive integer, and nested_offset a float"
        )
    codes = layer.array(".absmax", (np.uint8,))
    levels = layer.array(".nested_quant_map", FLOATS, (256,)).astype(np.float32)
    scales = layer.array(".nested_absmax", FLOATS, (ceildiv(groups, size),)).astype(np.float32)

    def scale_of(group: NDArray[np.intp]) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # as in the kernels, bad scales just give bad weights
            return np.asarray(levels[codes[group]] * scales[group // size] + np.float32(offset))

    return scale_of


def _nibbles(data: NDArray[np.uint8], columns: int, rows: Rows) -> NDArray[np.uint8]:
    """The first of each pair is the high nibble, and a row may start in the middle of a byte."""
    if columns % 2:
        byte, half = np.divmod(row_numbers(rows)[:, None] * columns + np.arange(columns), 2)
        return np.asarray(np.where(half, data[byte] & 15, data[byte] >> 4))
    pairs = data.reshape(-1, columns // 2)[rows]
    return read_stream(pairs * 16 | pairs >> 4, 4, columns)


def _int8(weight: str, maximums: str, layer: Layer) -> QuantizedArray:
    """Each row's largest magnitude is stored beside the codes."""
    if layer.has(".weight_format") and (code := layer.number(".weight_format")) != 0:
        raise layer.refusal(f"weight_format {code} is a GPU's tiling; only 0, by rows, is read")
    codes = signed_codes(layer.array(weight, (np.int8,), (None, None)))
    rows, columns = codes.shape
    with np.errstate(all="ignore"):
        scales = layer.array(maximums, FLOATS, (rows,)).astype(np.float32) * (1 / 127)
    return integers(layer, "int", 8, codes, (1, columns), scales[:, None], None)


RULES = [
    *(Rule(_STATE + name, _PARTS, partial(_four_bits, name), suffix="") for name in ("nf4", "fp4")),
    Rule(
        ".SCB",
        (".weight", ".weight_format"),
        partial(_int8, ".weight", ".SCB"),
        lambda layer: layer.holds_codes(".weight"),
    ),
    # GPTQModel's and Kyutai's spelling.
    Rule("_scb", ("",), partial(_int8, "", "_scb"), lambda layer: layer.holds_codes(""), suffix=""),
]
