"""A quantized array as plain data, for files and pickles."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from .array import QuantizedArray


def take_apart(q: QuantizedArray) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """A description that JSON can hold, and arrays by name: always "blocks", perhaps others."""
    return {"format": q.format, "shape": list(q.shape)}, {"blocks": q.to_blocks()}


def put_together(
    description: Mapping[str, Any], parts: Mapping[str, NDArray[Any]]
) -> QuantizedArray:
    """The reverse. Anything amiss is a KeyError, a TypeError or a ValueError."""
    if unknown := {*description, *parts} - {"format", "shape", "blocks"}:
        raise ValueError(f"unknown entries {sorted(unknown)}")
    return QuantizedArray.from_blocks(
        parts["blocks"], description["format"], shape=description["shape"]
    )
