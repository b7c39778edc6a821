"""What the readers of untrusted files, and the writers, share."""

import contextlib
import json
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import FormatError

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, which we hold every container to
MAX_AXES = 32
_MAX_EMPTY_EXTENT = 1 << 31
_MAX_SHOWN = 500
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def printable(text: object) -> str:
    """Text from outside, fit for a one-line message: escaped, and shortened in the middle."""
    whole = str(text)
    if len(whole) > _MAX_SHOWN:
        whole = f"{whole[: _MAX_SHOWN // 2]}...{whole[-_MAX_SHOWN // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def quoted(name: object) -> str:
    return f"'{printable(name)}'"


def refusal(path: Path, problem: str) -> FormatError:
    return FormatError(f"load: {printable(path)}: {problem}")


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise refusal(path, "the file is empty")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(data)
    return data


def release_pages() -> None:
    """Drop the pages of every mapped file from this process. They are read again if needed."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for data in list(_maps):
            with contextlib.suppress(OSError):  # locked pages can't be dropped
                data.madvise(mmap.MADV_DONTNEED)


def view(
    data: mmap.mmap | bytes, offset: int, dtype: DTypeLike, shape: Sequence[int]
) -> NDArray[Any]:
    """A read-only array in a map, which it keeps open."""
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)


def raw_bytes(array: NDArray[Any]) -> memoryview:
    """An array's bytes as files hold them: in C order and little-endian."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("<")
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def check_shape(path: Path, name: str, shape: Sequence[int]) -> None:
    """Refuse the absurd shapes that take no bytes, which the file's size can't rule out."""
    if len(shape) > MAX_AXES:
        raise refusal(path, f"{quoted(name)} has {len(shape)} axes; the limit is {MAX_AXES}")
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_EXTENT:
        raise refusal(
            path,
            f"{quoted(name)} is empty but has shape {tuple(shape)}; its other axes may multiply"
            f" to {_MAX_EMPTY_EXTENT} at most",
        )


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, with or without a byte order mark."""
    size = path.stat().st_size
    if size > MAX_HEADER_BYTES:
        raise refusal(path, f"the file has {size} bytes; the limit for JSON is {MAX_HEADER_BYTES}")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise refusal(path, f"not valid JSON: {printable(error)}") from None
    if not isinstance(value, dict):
        raise refusal(path, f"expected a JSON object, got {type(value).__name__}")
    return value
