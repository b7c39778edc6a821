"""AWQ's 4-bit layouts: gemm, packed along N in a shuffled order, and gemv, packed along K."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv, round_up
from ...formats.storage import Rows
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from ..settings import Settings
from .layers import FLOATS, WORDS, Layer, Rule
from .repacking import Codes, as_slice, integers, match_group_size, row_numbers, stream_codes

_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where a gemm word holds each of its 8 rows


def rules(config: Settings) -> list[Rule]:
    config.choice("bits", (4,), 4)
    config.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    config.choice("pack_method", ("reorder",), "reorder")  # Quark can pack in another order
    if "llm" in str(config.get("backend")).lower():
        raise config.refusal("the llm-awq backend's layout is not supported")
    versions = {
        config.choice(key, _READERS)
        for key in ("version", "format", "checkpoint_format")
        if config.get(key)
    }
    if len(versions) > 1:
        raise config.refusal("version, format and checkpoint_format disagree")
    sizes = {settings.group_size() for settings in config.with_overrides()}
    read = partial(_READERS[versions.pop() if versions else "gemm"], sizes)
    return [Rule(".qweight", (".qzeros", ".scales"), read)]


def _gemm(sizes: set[int | None], layer: Layer) -> QuantizedArray:
    words = layer.array(".qweight", WORDS, (None, None))
    columns, rows = len(words), 8 * words.shape[1]
    scales = layer.array(".scales", FLOATS, (None, rows))
    size = match_group_size(layer, sizes, columns, len(scales))
    zeros = _transposed(layer.array(".qzeros", WORDS, (len(scales), rows // 8)), slice(0, rows))
    codes = Codes((rows, columns), partial(_transposed, words), words, is_in_order=False)
    return integers(layer, "awq", 4, codes, (1, size), scales.T, zeros)


def _transposed(words: NDArray[Any], rows: Rows) -> NDArray[np.uint8]:
    """Some columns of a gemm tensor's nibbles, as rows."""
    word, place = np.divmod(row_numbers(rows), 8)
    needed, word = np.unique(word, return_inverse=True)
    data = words[:, as_slice(needed)].copy().T.copy().view(np.uint8)
    byte, half = np.divmod(_NIBBLES[place], 2)
    pairs = data.reshape(len(needed), -1, 4)[word, :, byte]
    return np.asarray(pairs >> 4 * half.astype(np.uint8)[:, None] & 15)


def _gemv(sizes: set[int | None], layer: Layer) -> QuantizedArray:
    codes = stream_codes(layer.array(".qweight", WORDS, (None, None)), 4)
    rows, columns = codes.shape
    if len(sizes) > 1:
        raise layer.refusal("gemv pads its scales, so they can't tell which of dynamic applies")
    size = next(iter(sizes)) or columns
    groups = ceildiv(columns, size)
    width = round_up(ceildiv(groups, 8), max(1, 128 // size))  # in words, with padding
    zeros = read_stream(layer.array(".qzeros", WORDS, (rows, width)), 4, groups)
    scales = layer.array(".scales", FLOATS, (rows, 8 * width))[:, :groups]
    return integers(layer, "awq", 4, codes, (1, size), scales, zeros)


_READERS = {"gemm": _gemm, "gemv": _gemv}
