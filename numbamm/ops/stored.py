"""A quantized array as plain data, for files and pickles. docs/checkpoints.md specifies it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.families import FAMILIES, variant
from ..formats.layout import Layout
from ..formats.scaled import Scaled
from ..formats.table import find_layout
from .array import QuantizedArray

_CALL = "stored array"
_BLOCKS_VERSION = 1  # of the families' blocks; GGUF's are ggml's
_LARGEST_GROUP = 1 << 40


def take_apart(q: QuantizedArray) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """A description that JSON can hold, and arrays by name: always "blocks", perhaps others."""
    description: dict[str, Any] = {"format": q.format, "shape": list(q.shape)}
    parts: dict[str, NDArray[Any]] = {}
    if isinstance(q._storage.layout, Scaled):
        parts["blocks"], parts["scale"] = q.to_blocks(return_scale=True)
    else:
        parts["blocks"] = q._blocks()
    if q.format in FAMILIES:
        description["variant"] = dict(q._storage.layout.parameters)
        description |= {"group_size": q.group_size, "blocks_version": _BLOCKS_VERSION}
    if q._storage.order is not None:
        parts["order"] = q._storage.order.astype("<i8")
    return description, parts


def put_together(
    description: Mapping[str, Any], parts: Mapping[str, NDArray[Any]]
) -> QuantizedArray:
    """The reverse. Anything amiss is a KeyError, a TypeError or a ValueError."""
    layout, shape = find_layout(_CALL, description["format"]), description["shape"]
    keys, names, group_size = {"format", "shape"}, {"blocks", "scale"}, None
    if layout.name in FAMILIES:
        keys, names = keys | {"variant", "group_size", "blocks_version"}, {"blocks", "order"}
        layout, group_size = _variant(layout.name, description), description["group_size"]
        if type(group_size) is not int or not 0 < group_size <= _LARGEST_GROUP:
            raise ValueError(f"group_size must be a positive integer, got {group_size!r}")
    if unknown := ({*description} - keys) | ({*parts} - names):
        raise ValueError(f"unknown entries {sorted(unknown)}")
    if not isinstance(shape, list | tuple) or not shape:
        raise TypeError(f"shape must be a list of integers, got {shape!r}")
    order = _permutation(parts["order"], shape[-1]) if "order" in parts else None
    array = QuantizedArray._of_blocks(_CALL, layout, parts["blocks"], shape, group_size, order)
    return array._with_scale(parts["scale"], _CALL) if "scale" in parts else array


def _variant(name: str, description: Mapping[str, Any]) -> Layout:
    version, parameters = description["blocks_version"], description["variant"]
    if type(version) is not int or version != _BLOCKS_VERSION:
        raise ValueError(
            f"the blocks have version {version!r}, and this numbamm reads {_BLOCKS_VERSION}"
        )
    if not isinstance(parameters, dict) or parameters.keys() != FAMILIES[name].choices.keys():
        raise ValueError(
            f"a variant of {name} must give {list(FAMILIES[name].choices)}, got {parameters!r}"
        )
    return variant(name, **parameters)


def _permutation(order: NDArray[Any], columns: object) -> NDArray[np.intp]:
    if not isinstance(order, np.ndarray) or order.dtype != "<i8" or order.shape != (columns,):
        raise ValueError(f"order must be int64 of shape ({columns!r},)")
    copy = order.astype(np.intp)
    if (np.sort(copy) != np.arange(len(copy))).any():
        raise ValueError("order must name each column once")
    return copy
