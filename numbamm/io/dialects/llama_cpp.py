"""What llama.cpp makes of a GGUF file's tensors: `LAYER.scale` multiplies `LAYER.weight`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...ops.array import QuantizedArray
from ..entries import Contents, Entry, Tensor
from ..files import printable, quoted, refusal
from ..gguf import ARCHITECTURE
from .joining import WAY_OUT, refused
from .layers import E4M3, FLOATS, Layer
from .repacking import stream_codes
from .small_floats import fp8
from .unclaimed import Unclaimed, listed

_FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_NARROW = "nvfp4", "fp8", _FP8.name  # formats whose own range is too narrow for most weights
_ROUTER = ".ffn_gate_inp.weight"  # Gemma 4's has a `scale` for each input, applied on its own


def came_from_gguf(stored: Contents) -> bool:
    """Whether a safetensors file may hold GGUF's tensors, with their scales still beside them."""
    formats = (entry.format for entry in stored.tensors.values())
    return ARCHITECTURE in stored.metadata or "nvfp4" in formats


def apply_scales(stored: Contents) -> Contents:
    """Put each scaled matrix in the place of its two tensors."""
    for key in stored.metadata:
        if key.startswith("prism.hadamard."):
            problem = f"{printable(key)} is set, and numbamm doesn't read rotated weights"
            raise refusal(stored.path, f"{problem}; {WAY_OUT}")
    entries, joined = stored.tensors, dict(stored.tensors)
    for name, possible in possible_scales(entries, stored.metadata).items():
        entry, scales = entries[name], [s for s in possible if s not in stored.verbatim]
        if name not in joined or not scales:
            continue
        if scales == [_scale_name(name)] and _fits(scale := entries[scales[0]], entry):
            joined[name] = _scaled_entry(Layer(name, stored), entry, scale)
            joined.pop(scales[0], None)
        else:
            reason = f"{listed(scales)} may scale it, in a way that llama.cpp doesn't"
            joined[name] = refused(stored, name, reason)
    return stored._replace(tensors=joined)


def possible_scales(
    entries: Mapping[str, Entry], metadata: Mapping[str, Any]
) -> dict[str, list[str]]:
    """By the name of each matrix: its scale, or the tensors that may be one."""
    found, unclaimed = {}, Unclaimed(entries, entries, has_config=False)
    for name, entry in entries.items():
        if not _takes_scale(name, entry, metadata):
            continue
        own, scale = _scale_name(name), entries.get(_scale_name(name))
        is_strict = entry.format == "nvfp4" and not name.endswith(_ROUTER)
        found[name] = [own] if scale and (is_strict or _fits(scale, entry)) else []
        if is_strict and ARCHITECTURE in metadata:
            found[name] += [other for other in unclaimed.in_layer(name, [name]) if other != own]
    return found


def stored_entries(tensors: Mapping[str, Entry], metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """The reverse of `apply_scales`. The entries must be made in order, each once."""
    stored = {}
    for name, entry in tensors.items():
        if not entry.has_scale:
            stored[name] = entry
            continue
        if _scale_name(name) in tensors or _scale_name(name) in stored:
            raise ValueError(f"save: the scale of {quoted(name)} needs {quoted(_scale_name(name))}")
        if not _takes_scale(name, entry, metadata):
            raise ValueError(
                f"save: GGUF holds the scale of {entry.format} only for a matrix named LAYER.weight"
                f" in a file with general.architecture, got {quoted(name)}; save to .safetensors"
            )
        pending: list[NDArray[np.float32]] = []
        stored[name] = replace(entry, make=partial(_without_scale, name, entry, pending))
        if entry.format == "fp8":
            stored[name] = replace(stored[name], format=_FP8.name, dtype=_FP8)
        shape = entry.shape[:-2] or (1,)
        stored[_scale_name(name)] = Entry.dense(pending.pop, shape, np.dtype(np.float32))
    return stored


def _scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def _takes_scale(name: str, entry: Entry, metadata: Mapping[str, Any]) -> bool:
    """Outside llama.cpp's models, the name `scale` means this only beside a narrow format."""
    if not entry.supported or 0 in entry.shape:
        return False
    if entry.format in _NARROW:
        return entry.dtype is None or len(entry.shape) > 1
    is_matrix = name.endswith(".weight") and len(entry.shape) in (2, 3)
    holds_weights = entry.dtype is None or entry.dtype in FLOATS
    return is_matrix and holds_weights and ARCHITECTURE in metadata


def _fits(scale: Entry, weight: Entry) -> bool:
    is_float = scale.dtype is not None and scale.dtype in (*FLOATS, np.float64)
    return is_float and math.prod(scale.shape) in (1, math.prod(weight.shape[:-2]))


def _scaled_entry(layer: Layer, weight: Entry, scale: Entry) -> Entry:
    def make() -> Tensor:
        tensor, shape = weight(), (*weight.shape[:-2], 1, 1)[-len(weight.shape) :]
        with np.errstate(all="ignore"):  # as in the kernels, bad scales just give bad weights
            values = np.resize(np.asarray(scale(), np.float32), shape)
            if isinstance(tensor, QuantizedArray):
                return tensor._with_scale(values)
            if tensor.dtype in E4M3:
                return fp8(layer, stream_codes(tensor, 8), values, [])
            product = np.multiply(tensor, values, dtype=np.float32)
        product.flags.writeable = False
        return product

    nbytes = (weight.nbytes or 0) + (scale.nbytes or 0)
    if weight.dtype is not None and weight.dtype != _FP8:
        return Entry(make, "float32", weight.shape, nbytes, np.dtype(np.float32))
    format = weight.format if weight.dtype is None else "fp8"
    return Entry(make, format, weight.shape, nbytes, has_scale=True)


def _without_scale(name: str, entry: Entry, pending: list[NDArray[np.float32]]) -> Tensor:
    """The tensor to store. Its scale for each matrix is left in `pending`."""
    q = entry()
    assert isinstance(q, QuantizedArray)
    plain: Tensor
    if q.format == "fp8":
        records = q._blocks().view(q._storage.layout.fields)
        codes = records["qs"].copy().view(_FP8).reshape(*q.shape[:-1], -1)
        plain, scale = codes[..., : q.shape[-1]], records["d"].astype(np.float32)
    else:
        blocks, scale = q.to_blocks(return_scale=True)
        plain = blocks  # the writer takes bytes as they are
    by_matrix = scale.reshape(math.prod(q.shape[:-2]), -1)
    if (by_matrix.view(np.uint32) != by_matrix[:, :1].view(np.uint32)).any():
        raise ValueError(
            f"save: {quoted(name)} is {q.format} with several scales in a matrix, which GGUF lacks;"
            " save to .safetensors"
        )
    pending.append(by_matrix[:, 0])
    return plain
