"""MLX: its affine format, and its modes of small floats."""

from functools import partial

import numpy as np

from ...formats.families import FAMILIES, WHOLE_SPANS, variant
from ...ops.array import QuantizedArray
from .layers import FLOATS, Layer, Rule
from .repacking import stream_codes, tiled
from .settings import Settings
from .small_floats import fp8, mxfp4, nvfp4

_MODES = {  # the widths and the group sizes that each allows
    "affine": (FAMILIES["affine"].choices["bits"], WHOLE_SPANS),
    "mxfp4": ((4,), (32,)),
    "mxfp8": ((8,), (32,)),
    "nvfp4": ((4,), (16,)),
}


def rules(config: Settings) -> list[Rule]:
    _scheme(config)
    parts = ".weight", ".biases"
    return [Rule(".scales", parts, partial(_read, config), lambda x: x.holds_codes(".weight"))]


def _scheme(config: Settings) -> tuple[str, int, int]:
    mode = config.choice("mode", _MODES, "affine")
    widths, sizes = _MODES[mode]
    return mode, config.choice("bits", widths), config.choice("group_size", sizes)


def _read(config: Settings, layer: Layer) -> QuantizedArray:
    has_its_own = isinstance(config.get(layer.stem), dict)
    mode, bits, size = _scheme(config.section(layer.stem) if has_its_own else config)
    words = layer.matrices(".weight", (np.uint32,))
    groups, spare = divmod(words.shape[-1] * 32, bits * size)
    if spare:
        raise layer.refusal(f"{words.shape[-1]} words are not groups of {size} {bits}-bit codes")
    codes, shape = stream_codes(words, bits), (*words.shape[:-1], groups)
    if mode == "affine":
        scales = layer.array(".scales", FLOATS, shape)
        biases = layer.array(".biases", (scales.dtype,), shape)
        layout = variant("affine", bits=bits, span=size, scale=str(scales.dtype))
        return tiled(layout, codes, (1, size), d=scales, m=biases)
    for extra in ".biases", ".global_scale":
        if layer.has(extra):
            raise layer.refusal(f"{mode} with {extra[1:]} is not supported")
    if mode == "mxfp8":
        return fp8(layer, codes, ".scales", [(1, size)])
    return (
        mxfp4(layer, codes, ".scales") if mode == "mxfp4" else nvfp4(layer, codes, ".scales", None)
    )
