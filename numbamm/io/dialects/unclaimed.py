"""The tensors that no dialect claims, and which of them leave a layer not understood.

Scales go by endless names, so none is listed here. What is listed is the reverse: the few tensors
that are known to sit in a layer without changing its weights.
"""

import bisect
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

import ml_dtypes
import numpy as np

from ..entries import Entry
from ..files import quoted

_BIAS = re.compile(r"(.+_)?bias")
# Biases, and the numbers with which other programs round activations or a KV cache.
_HARMLESS = re.compile(
    r"(k_|v_|expert_|e_score_correction_)?bias"
    r"|(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)(_inv|_ub|_bits)?"
    r"|(input|output)_quantizer\._amax|qscale_act|scale_input"
)
# Old models keep their mask as `bias`. A `weight_index` picks from a codebook.
_INDICES = re.compile(r"(?!weight_i)(.+_)?(ids?|index|mask|bias)")
_CODES = "weight", "qweight"  # whatever their shape, and even outside any module
_SEPARATORS = "._:/"
_SMALL_FLOATS = (
    *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float4_e2m1fn),
    *(ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
)
_MAX_LISTED = 8


class Unclaimed:
    """A file's remaining tensors. `names` has all of the file's, claimed layers included."""

    def __init__(
        self, entries: Mapping[str, Entry], names: Collection[str], has_config: bool
    ) -> None:
        self._entries, self._names, self._has_config = entries, names, has_config
        self._is_model = has_config or any(name.endswith(".weight") for name in names)
        # A tensor that is quantized in its own right is never a part of another.
        self._sorted = sorted(name for name, entry in entries.items() if entry.dtype is not None)
        self._children: dict[str, dict[object, list[str]]] = {}  # by module, then by dtype
        for name in self._sorted:
            module, _, leaf = name.rpartition(".")
            if not _BIAS.fullmatch(leaf):
                by_dtype = self._children.setdefault(module, {})
                by_dtype.setdefault(entries[name].dtype, []).append(name)

    def in_layer(self, name: str, pieces: Iterable[str]) -> list[str]:
        """Those that may change the weights `name`, which a dialect makes of `pieces`."""
        stem = re.sub(r"[._]weight$", "", name)
        is_module = all(piece.startswith(f"{stem}.") for piece in pieces)
        found = self._extending(stem, "." if is_module else "._")
        return _few(other for other in found if not _HARMLESS.fullmatch(other[len(stem) + 1 :]))

    def why_not_weights(self, name: str) -> str | None:
        """Why a tensor that looks like quantization codes can't be given as it is stored."""
        entry, (module, _, leaf) = self._entries[name], name.rpartition(".")
        is_small_float = entry.dtype is not None and entry.dtype.type in _SMALL_FLOATS
        if not (is_small_float or _is_integer(entry)) or _INDICES.fullmatch(leaf):
            return None
        is_bytes = entry.dtype is not None and entry.dtype.itemsize == 1
        is_flat_codes = leaf in _CODES or (is_bytes and "weight" in leaf and bool(entry.shape))
        if len(entry.shape) < 2 and not is_flat_codes:
            return None
        is_main = bool(module) and (leaf == "weight" or f"{module}.weight" not in self._names)
        if not is_small_float and "weight" not in leaf.lower():
            others = self._beside_integers(name, is_main)
        else:
            others = self._beside_codes(name, is_main)
            needs_scales = self._has_config and (is_main or is_small_float)
            if not others and needs_scales and len(entry.shape) > 1:
                return f"it holds {entry.dtype} codes, and their scales are missing"
        if not others:
            return None
        reader = "the config doesn't explain" if self._has_config else "no config explains"
        return f"it holds {entry.dtype} codes, and {reader} {listed(others)} in their layer"

    def _beside_codes(self, name: str, is_main: bool) -> list[str]:
        stem, (module, _, leaf) = re.sub(r"[._]weight$", "", name), name.rpartition(".")
        harmless = {name, f"{stem}.bias", f"{stem}_bias"}
        found = (other for other in self._extending(stem, _SEPARATORS) if other not in harmless)
        # A model that was simply cast to fp8 has siblings too, all of that dtype.
        skipped = None if "weight" in leaf.lower() else str(self._entries[name].dtype)
        is_whole_file = name in _CODES  # as the state of a single layer is
        siblings = self._children.get(module, {}) if is_main or is_whole_file else {}
        near = (o for kind, group in siblings.items() if str(kind) != skipped for o in group)
        if is_whole_file:  # but it may be data too, where `image_scale` belongs to `image`
            near = (o for o in near if self._may_be_scales(o) and not self._has_owner(o))
        return _few(itertools.chain(found, (other for other in near if other != name)))

    def _beside_integers(self, name: str, is_main: bool) -> list[str]:
        """Integers by another name than weight are mostly data, such as images or tokens."""
        entry, module = self._entries[name], name.rpartition(".")[0]
        if entry.dtype is None or entry.dtype.itemsize == 8:
            return []
        may_be_codes = module or entry.dtype == np.int8
        found = _few(self._extending(name, _SEPARATORS)) if may_be_codes else []
        for group in self._children.get(module, {}).values() if is_main else ():
            found += [o for o in group[:_MAX_LISTED] if self._is_model or _says_scale(o)]
        return _few(other for other in found if other != name and self._may_be_scales(other))

    def _has_owner(self, name: str) -> bool:
        return "_" in name and name.partition("_")[0] in self._names

    def _may_be_scales(self, name: str) -> bool:
        """Floats, or their bytes, as which powers of two are mostly stored."""
        entry = self._entries[name]
        is_bytes = self._is_model and entry.dtype == np.uint8
        return not _is_integer(entry) or is_bytes or _says_scale(name)

    def _extending(self, stem: str, separators: str) -> Iterator[str]:
        """The tensors named `stem`, a separator and more, other than those of other modules."""
        for prefix in (stem + separator for separator in separators):
            for place in range(bisect.bisect_left(self._sorted, prefix), len(self._sorted)):
                name = self._sorted[place]
                if not name.startswith(prefix):
                    break
                module = name.rpartition(".")[0]
                is_nested = len(module) > len(stem)
                if not is_nested or (prefix[-1] == "." and f"{module}.weight" not in self._names):
                    yield name


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def _few(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(itertools.islice(names, _MAX_LISTED)))


def _says_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2]


def _is_integer(entry: Entry) -> bool:
    return entry.dtype is not None and entry.dtype.kind in "iub"
