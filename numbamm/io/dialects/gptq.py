"""GPTQ, as AutoGPTQ and GPTQModel write it: each column of `qweight` is a row of the weight."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.storage import Rows
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from .layers import FLOATS, INTEGERS, WORDS, Layer, Rule
from .repacking import Codes, integers, sort_groups
from .settings import Settings

_BITS = 2, 3, 4, 8


def rules(config: Settings) -> list[Rule]:
    config.forbid("is_marlin_format", "marlin")
    config.forbid("rotation", "rotated weights")
    config.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    versions = {
        config.choice(key, ("gptq", "gptq_v2"))
        for key in ("checkpoint_format", "format")
        if config.get(key)
    }
    if len(versions) > 1:
        raise config.refusal("checkpoint_format and format disagree")
    # With `dynamic`, layers differ from the config, and their tensors tell how.
    widths = _BITS if config.get("dynamic") else (config.choice("bits", _BITS),)
    is_shuffled = config.get("desc_act") is True and not config.get("static_groups")
    read = partial(_read, widths, config.group_size(), "gptq_v2" not in versions, is_shuffled)
    return [Rule(".qweight", (".qzeros", ".scales", ".g_idx"), read)]


def _read(
    widths: tuple[int, ...], size: int | None, is_v1: bool, is_shuffled: bool, layer: Layer
) -> QuantizedArray:
    words = layer.array(".qweight", WORDS, (None, None))
    packed_zeros, rows = layer.array(".qzeros", WORDS, (None, None)), words.shape[1]
    fitting = [bits for bits in widths if -(-rows * bits // 32) == packed_zeros.shape[1]]
    if len(fitting) != 1:
        raise layer.refusal(
            f"qzeros of shape {packed_zeros.shape} is not {rows} values across, of"
            f" {' or '.join(map(str, widths))} bits"
        )
    (bits,), order = fitting, None
    columns = layer.array(".g_idx").size if layer.has(".g_idx") else len(words) * 32 // bits
    layer.array(".qweight", WORDS, (-(-columns * bits // 32), rows))
    # Without act-order, old files have no g_idx, or one of zeros.
    if (is_shuffled and size) or (layer.has(".g_idx") and layer.array(".g_idx", INTEGERS).any()):
        size, order = sort_groups(layer, ".g_idx", columns)
    size = size or columns
    scales = layer.array(".scales", FLOATS, (-(-columns // size), rows))
    layer.array(".qzeros", WORDS, (len(scales), None))
    zeros = _v1_zeros(packed_zeros, bits, rows) if is_v1 else read_stream(packed_zeros, bits, rows)

    def read(wanted: Rows) -> NDArray[np.uint8]:
        return read_stream(words[:, wanted].copy().T, bits, columns)  # turned within the cache

    codes = Codes((rows, columns), read, words, is_in_order=False, order=order)
    return integers(layer, "gptq", bits, codes, (1, size), scales.T, zeros.T)


def _v1_zeros(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """v1 stores each zero point less 1. GPTQModel subtracts by whole words, except at 3 bits."""
    stored, top = read_stream(words, bits, count), (1 << bits) - 1
    if (stored == top).any():
        warnings.warn(
            "load: this GPTQ v1 checkpoint has zero points of 0, on which its makers disagree;"
            " they are read as GPTQModel writes them",
            stacklevel=1,  # so that it shows once, not for each layer
        )
    if bits == 3:
        return np.asarray((stored + 1) & top, np.uint8)
    return read_stream(words.view(np.uint32) + 0xFFFFFFFF // top, bits, count)
