"""AWQ's 4-bit layouts: gemm, packed along N in a shuffled order, and gemv, packed along K."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.storage import Rows
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from .layers import FLOATS, WORDS, Layer, Rule
from .repacking import Codes, as_slice, integers, row_numbers, stream_codes
from .settings import Settings

_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where a gemm word holds each of its 8 rows


def rules(config: Settings) -> list[Rule]:
    config.choice("bits", (4,), 4)
    config.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    if "llm" in str(config.get("backend")).lower():
        raise config.refusal("the llm-awq backend's layout is not supported")
    versions = {
        config.choice(key, _READERS)
        for key in ("version", "format", "checkpoint_format")
        if config.get(key)
    }
    if len(versions) > 1:
        raise config.refusal("version, format and checkpoint_format disagree")
    read = partial(_READERS[versions.pop() if versions else "gemm"], config.group_size())
    return [Rule(".qweight", (".qzeros", ".scales"), read)]


def _gemm(size: int | None, layer: Layer) -> QuantizedArray:
    words = layer.array(".qweight", WORDS, (None, None))
    columns, rows = len(words), 8 * words.shape[1]
    size = size or columns
    scales = layer.array(".scales", FLOATS, (-(-columns // size), rows))
    zeros = _turned(layer.array(".qzeros", WORDS, (len(scales), rows // 8)), slice(0, rows))
    codes = Codes((rows, columns), partial(_turned, words), words, is_in_order=False)
    return integers(layer, "awq", 4, codes, (1, size), scales.T, zeros)


def _turned(words: NDArray[Any], rows: Rows) -> NDArray[np.uint8]:
    """Some columns of a gemm tensor's nibbles, as rows."""
    word, place = np.divmod(row_numbers(rows), 8)
    needed, word = np.unique(word, return_inverse=True)
    data = words[:, as_slice(needed)].copy().T.copy().view(np.uint8)
    byte, half = np.divmod(_NIBBLES[place], 2)
    pairs = data.reshape(len(needed), -1, 4)[word, :, byte]
    return np.asarray(pairs >> 4 * half.astype(np.uint8)[:, None] & 15)


def _gemv(size: int | None, layer: Layer) -> QuantizedArray:
    codes = stream_codes(layer.array(".qweight", WORDS, (None, None)), 4)
    rows, columns = codes.shape
    size = size or columns
    groups, multiple = -(-columns // size), max(1, 128 // size)
    width = -(-groups // (8 * multiple)) * multiple  # in words, with padding
    zeros = read_stream(layer.array(".qzeros", WORDS, (rows, width)), 4, groups)
    scales = layer.array(".scales", FLOATS, (rows, 8 * width))[:, :groups]
    return integers(layer, "awq", 4, codes, (1, size), scales, zeros)


_READERS = {"gemm": _gemm, "gemv": _gemv}
