"""GPTQ, as AutoGPTQ and GPTQModel write it: each column of `qweight` is a row of the weight."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.storage import Rows
from ...formats.streams import read_stream
from ...ops.array import QuantizedArray
from ..settings import Settings
from .layers import FLOATS, INTEGERS, WORDS, Layer, Rule
from .repacking import Codes, integers, match_group_size, sort_groups

_BITS = 2, 3, 4, 8


class _Scheme(NamedTuple):
    """What a config allows. With `dynamic` that is several things, and a layer's shapes choose."""

    widths: tuple[int, ...]
    group_sizes: set[int | None]
    version: str
    is_shuffled: bool
    is_symmetric: bool
    is_by_gptqmodel: bool


def rules(config: Settings) -> list[Rule]:
    entries, versions = config.with_overrides(), set()
    for settings in entries:
        settings.forbid("is_marlin_format", "marlin")
        settings.forbid("rotation", "rotated weights")
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        keys = filter(settings.get, ("checkpoint_format", "format"))
        versions |= {settings.choice(key, ("gptq", "gptq_v2")) for key in keys}
    if len(versions) > 1:
        raise config.refusal("checkpoint_format and format disagree: one is gptq, and one gptq_v2")
    scheme = _Scheme(
        widths=_BITS if config.get("dynamic") else (config.choice("bits", _BITS),),
        group_sizes={settings.group_size() for settings in entries},
        version=versions.pop() if versions else "gptq",
        is_shuffled=any(s.get("desc_act") is True and not s.get("static_groups") for s in entries),
        is_symmetric=any(settings.get("sym") is not False for settings in entries),
        is_by_gptqmodel="gptqmodel:" in str(config.values.get("meta")),
    )
    return [Rule(".qweight", (".qzeros", ".scales", ".g_idx"), partial(_read, scheme))]


def _read(scheme: _Scheme, layer: Layer) -> QuantizedArray:
    words = layer.array(".qweight", WORDS, (None, None))
    rows = words.shape[1]
    scales = layer.array(".scales", FLOATS, (None, rows))
    packed_zeros = layer.array(".qzeros", WORDS, (len(scales), None))
    fitting = [bits for bits in scheme.widths if ceildiv(rows * bits, 32) == packed_zeros.shape[1]]
    if len(fitting) != 1:
        raise layer.refusal(
            f"qzeros of shape {packed_zeros.shape} must be {rows} values across in just one of"
            f" the widths {', '.join(map(str, scheme.widths))}"
        )
    (bits,), order = fitting, None
    columns = layer.array(".g_idx").size if layer.has(".g_idx") else len(words) * 32 // bits
    layer.array(".qweight", WORDS, (ceildiv(columns * bits, 32), rows))
    # Without act-order, old files have no g_idx, or one of zeros.
    has_groups = layer.has(".g_idx") and layer.array(".g_idx", INTEGERS).any()
    if has_groups or (scheme.is_shuffled and len(scales) > 1):
        size, order = sort_groups(layer, ".g_idx", columns)
        layer.array(".scales", FLOATS, (ceildiv(columns, size), rows))
    else:
        size = match_group_size(layer, scheme.group_sizes, columns, len(scales))
    zeros = _zeros(scheme, layer, packed_zeros, bits, rows)

    def read(wanted: Rows) -> NDArray[np.uint8]:
        return read_stream(words[:, wanted].copy().T, bits, columns)  # transposed within the cache

    codes = Codes((rows, columns), read, words, is_in_order=False, order=order)
    return integers(layer, "gptq", bits, codes, (1, size), scales.T, zeros.T)


def _zeros(
    scheme: _Scheme, layer: Layer, words: NDArray[Any], bits: int, count: int
) -> NDArray[np.uint8]:
    """v2 stores the zero points, and v1 each less 1."""
    stored, is_v1 = read_stream(words, bits, count), scheme.version == "gptq"
    middle, top = 1 << bits - 1, (1 << bits) - 1
    if scheme.is_symmetric and (stored == (middle if is_v1 else middle - 1)).all():
        raise layer.refusal(
            f"checkpoint_format {scheme.version} contradicts sym: every one of qzeros is"
            f" {stored[0, 0]}, as in {'gptq_v2' if is_v1 else 'gptq (v1)'}"
        )
    if not is_v1:
        return stored
    if not scheme.is_by_gptqmodel and _is_smeared(stored == top, bits):
        raise layer.refusal(
            "its qzeros are lost: in checkpoint_format gptq (v1), AutoGPTQ writes a zero point of"
            " 0 over its neighbours"
        )
    if bits == 3:
        return np.asarray((stored + 1) & top, np.uint8)
    # GPTQModel subtracts by whole words, so a 0 borrows from the next zero point.
    return read_stream(words.view(np.uint32) + 0xFFFFFFFF // top, bits, count)


def _is_smeared(is_all_ones: NDArray[np.bool_], bits: int) -> bool:
    """Whether some fields are -1, and each such has set all the higher bits of its word."""
    starts = np.arange(is_all_ones.shape[1] - 1) * bits
    has_next = starts // 32 == (starts + 2 * bits - 1) // 32
    following = is_all_ones[:, 1:][is_all_ones[:, :-1] & has_next]
    return bool(following.size and following.all())
