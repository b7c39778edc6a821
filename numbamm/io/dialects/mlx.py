"""MLX: its affine format, and its modes of small floats."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ...formats.families import FAMILIES, WHOLE_SPANS, variant
from ...ops.array import QuantizedArray
from ..files import quoted
from ..settings import Settings
from .layers import E4M3, E8M0, FLOATS, Layer, Rule
from .repacking import stream_codes, tiled
from .small_floats import fp8, mxfp4, nvfp4

_NVFP4_RANGE = 6 * 448  # a `global_scale` is the weight that this stands for


class _Scheme(NamedTuple):
    mode: str
    bits: int
    group_size: int


_DEFAULTS = {  # of each mode
    "affine": _Scheme("affine", 4, 64),
    "mxfp4": _Scheme("mxfp4", 4, 32),
    "mxfp8": _Scheme("mxfp8", 8, 32),
    "nvfp4": _Scheme("nvfp4", 4, 16),
}
_SCHEMES = {*_DEFAULTS.values()} | {
    _Scheme("affine", bits, size)
    for bits in FAMILIES["affine"].choices["bits"]
    for size in WHOLE_SPANS
}


def rules(config: Settings) -> list[Rule]:
    parts, reader = (".weight", ".biases", ".global_scale"), _Reader(config)
    return [Rule(".scales", parts, reader.read, lambda layer: layer.holds_codes(".weight"))]


def _scheme(config: Settings) -> _Scheme:
    """What an entry leaves out comes from its mode, and not from the entry of the whole model."""
    default = _DEFAULTS[config.choice("mode", _DEFAULTS, "affine")]
    schemes = [scheme for scheme in _SCHEMES if scheme.mode == default.mode]
    bits = config.choice("bits", sorted({s.bits for s in schemes}), default.bits)
    size = config.choice("group_size", sorted({s.group_size for s in schemes}), default.group_size)
    return _Scheme(default.mode, bits, size)


class _Reader:
    def __init__(self, config: Settings) -> None:
        self._config, self._usual = config, _scheme(config)
        self._renamed: dict[str, list[str]] | None = None

    def read(self, layer: Layer) -> QuantizedArray:
        words = layer.matrices(".weight", (np.uint32,))
        scales = layer.array(".scales", (*FLOATS, *E8M0, *E4M3), (*words.shape[:-1], None))
        fitting = {
            scheme
            for scheme in _SCHEMES
            if scheme.bits * scheme.group_size * scales.shape[-1] == 32 * words.shape[-1]
            and (scheme.mode == "affine") == (scales.itemsize > 1)
        }
        mode, bits, size = self._choose(layer, fitting)
        codes = stream_codes(words, bits)
        if mode == "affine":
            biases = layer.array(".biases", (scales.dtype,), scales.shape)
            layout = variant("affine", bits=bits, span=size, scale=str(scales.dtype))
            return tiled(layout, codes, (1, size), d=scales, m=biases)
        if mode == "mxfp8":
            return fp8(layer, codes, layer.array(".scales", E8M0), [(1, size)])
        if mode == "mxfp4":
            return mxfp4(layer, codes, ".scales")
        own = self._config.get(layer.stem)
        if not (layer.has(".global_scale") or (isinstance(own, dict) and own.get("global_scale"))):
            return nvfp4(layer, codes, ".scales", None)
        peaks = layer.array(".global_scale", FLOATS).astype(np.float64)
        return nvfp4(layer, codes, ".scales", peaks / _NVFP4_RANGE)

    def _choose(self, layer: Layer, fitting: set[_Scheme]) -> _Scheme:
        """Of the schemes that fit the shapes, which give only the bits times the group size."""
        config, doubt = self._config, ""
        if isinstance(config.get(layer.stem), dict):
            chosen = fitting & {_scheme(config.section(layer.stem))}
        elif len(fitting) == 1:
            chosen = fitting
        else:
            if self._renamed is None:
                self._renamed = _renamed_entries(config, layer.stored.tensors)
            keys = [key for tail in _tails(layer.stem) for key in self._renamed.get(tail, ())]
            doubts = {_scheme(config.section(key)): key for key in keys}
            chosen = fitting & {self._usual, *doubts}
            for scheme in chosen - {self._usual}:
                doubt = f", and the entry {quoted(doubts[scheme])} names no layer"
        if len(chosen) != 1 or doubt:
            options = " or ".join(
                f"{s.bits} bits in groups of {s.group_size}" for s in sorted(fitting)
            )
            raise layer.refusal(
                f"the config doesn't settle its bits and group_size{doubt}; its shapes allow"
                f" {options or 'none that MLX has'}"
            )
        return chosen.pop()


def _renamed_entries(config: Settings, names: Collection[str]) -> dict[str, list[str]]:
    """The entries that name no layer, as after a renaming, by the layers that they may be for.

    Those are the layers without an entry whose names end most like the entry's.
    """
    stems = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
    tails = {tail for stem in stems - config.values.keys() for tail in _tails(stem)} | {""}
    entries: dict[str, list[str]] = {}
    for key, value in config.values.items():
        if isinstance(value, dict) and f"{key}.weight" not in names:
            entries.setdefault(next(t for t in _tails(key) if t in tails), []).append(key)
    return entries


def _tails(name: str) -> Iterator[str]:
    """Of "a.b": "a.b", "b" and ""."""
    parts = name.split(".")[-32:]
    return (".".join(parts[start:]) for start in range(len(parts) + 1))
