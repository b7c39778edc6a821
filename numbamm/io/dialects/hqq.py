"""HQQ. Groups are the rows of a reshaped weight, and a word holds codes from far-apart slabs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.storage import Rows
from ...ops.array import QuantizedArray
from ..files import quoted
from .layers import FLOATS, INTEGERS, Layer, Rule
from .repacking import Codes, layout_for, repacked, row_numbers, span_starts

_PARTS = ".scale", ".zero", ".shape", ".nbits", ".axis", ".packing", ".quant_scale", ".quant_zero"
_NOTES = (
    *(".group_size", ".compute_dtype", ".unpack_view_dtype", ".view_as_float", ".offload_meta"),
    *(".encoded_state_dict", ".stores_quant_config", ".channel_wise", ".optimize", ".round_zero"),
)
# Each packing's word, the width of a code in it, and the widths of the codes that it is used for.
_PACKINGS = {
    "8bit_u8": ("u1", 8, (5, 6, 8)),
    "4bit_u8": ("u1", 4, (4,)),
    "3bit_32": ("<u4", 3, (3,)),
    "2bit_u8": ("u1", 2, (2,)),
    "1bit_u8": ("u1", 1, (1,)),
}


def _read(layer: Layer) -> QuantizedArray:
    if (axis := layer.number(".axis")) != 1:
        raise layer.refusal(f"HQQ's axis {axis} is not supported; quantize with axis=1")
    for flag in ".quant_scale", ".quant_zero":
        if layer.has(flag) and layer.number(flag):
            raise layer.refusal(f"HQQ's {flag[1:]} is not supported")
    shape = layer.shape(layer.array(".shape", INTEGERS, (None,))[:64].tolist())
    scales = layer.array(".scale", FLOATS, (None, 1))[:, 0]
    zeros = layer.array(".zero", FLOATS, (len(scales), 1))[:, 0]
    (size, spare), columns = divmod(math.prod(shape), len(scales)), shape[-1]
    if spare:
        raise layer.refusal(f"{len(scales)} groups can't make up shape {shape}")
    bits, codes = _codes(layer, shape, size)
    dtype = scales.dtype if scales.dtype == zeros.dtype else np.dtype(np.float32)
    layout = layout_for(layer, "hqq", math.gcd(size, columns), columns, bits=bits, scale=str(dtype))
    starts = span_starts(layout, columns)

    def numbers(rows: Rows) -> dict[str, NDArray[Any]]:
        group = (row_numbers(rows)[:, None] * columns + starts) // size
        return {"d": scales[group].astype(dtype), "z": zeros[group].astype(dtype)}

    return repacked(layout, codes, numbers, size, [scales, zeros])


def _codes(layer: Layer, shape: tuple[int, ...], size: int) -> tuple[int, Codes]:
    packing = layer.array(".packing", (np.uint8,), (None,))[:64].tobytes().decode("latin-1")
    if packing not in _PACKINGS:
        raise layer.refusal(f"packing {quoted(packing)} is not one of {', '.join(_PACKINGS)}")
    (word, width, widths), nbits = _PACKINGS[packing], layer.number(".nbits")
    bits = 2 if 1 < nbits < 2 else nbits  # three levels count as 1.58 bits
    if bits not in widths:
        raise layer.refusal(f"packing {packing} doesn't hold codes of {nbits} bits")
    bits, itemsize, columns = int(bits), np.dtype(word).itemsize, shape[-1]
    per_word, groups = 8 * itemsize // width, math.prod(shape) // size
    # `view_as_float` may disguise the words.
    data = layer.array(".W_q", shape=(ceildiv(groups, per_word), None)).view(np.uint8)
    if data.shape[1] != size * itemsize:
        raise layer.refusal(f"a row of W_q has {data.shape[1]} bytes, not {size * itemsize}")
    if bits < width and data.max() >> bits:
        raise layer.refusal(f"W_q has codes of more than {bits} bits")
    runs = data.view(word).reshape(-1, math.gcd(size, columns))  # each within a row and a group
    per_row = columns // runs.shape[1]

    def read(rows: Rows) -> NDArray[np.uint8]:
        slab, run = np.divmod(row_numbers(rows)[:, None] * per_row + np.arange(per_row), len(runs))
        shifts = ((per_word - 1 - slab) * width).astype(word)[..., None]
        values = (runs.take(run, axis=0) >> shifts).astype(np.uint8, copy=False)
        return np.asarray(values & (1 << width) - 1).reshape(-1, columns)

    return bits, Codes(shape, read, data, is_in_order=False)


RULES = [Rule(".W_q", _PARTS, _read, lambda layer: layer.has(".packing"), notes=_NOTES)]
