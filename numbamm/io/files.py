"""What the readers of untrusted files, and the writers, share."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import FormatError
from ..formats import mapped

FileData: TypeAlias = mmap.mmap | bytes

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, which we hold every container to
MAX_AXES = 32
_MAX_EMPTY_EXTENT = 1 << 31
_MAX_SHOWN = 500
# Copies of files and arrays this small cost next to nothing, and no later write can reach them.
_COPIED_FILE_BYTES, _COPIED_ARRAY_BYTES = 1 << 20, 1 << 16
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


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


def refusing(path: Path, problem: str) -> Callable[[], NoReturn]:
    """What stands in for the maker of a tensor that is listed, but can't be read."""

    def refuse() -> NoReturn:
        raise refusal(path, problem)

    return refuse


def as_path(call: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call}: path must be a str or a path, got {type(path).__name__}")
    return Path(os.path.expanduser(os.fsdecode(path)))


def map_file(path: Path) -> FileData:
    """One version of a file: a read-only map, or the bytes themselves if they are few."""
    with opened(path) as (data, _):
        return data


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[FileData, str]]:
    """`map_file`'s result, and a name that opens the same file even if `path` is replaced."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        data: FileData = file.read() if size <= _COPIED_FILE_BYTES else _map(file, size)
        if not len(data):
            raise refusal(path, "the file is empty")
        # Windows has no such name, but can't replace an open file either.
        alias = f"/dev/fd/{file.fileno()}"
        yield data, alias if os.name == "posix" and os.path.exists(alias) else str(path)


def _map(file: BinaryIO, size: int) -> mmap.mmap:
    if not hasattr(mmap, "MAP_SHARED"):
        data = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    else:
        # Before Python 3.13, each map of a file keeps a descriptor open, and a process has few.
        # So Python maps nothing but addresses, and the file is mapped over them.
        data = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        address = np.frombuffer(data, np.uint8).ctypes.data
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _c_mmap()(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    mapped.watch(data, file)
    return data


@functools.cache
def _c_mmap() -> Any:
    word, number = ctypes.c_size_t, ctypes.c_int
    signature = ctypes.CFUNCTYPE(word, word, word, number, number, number, word, use_errno=True)
    return signature(("mmap", ctypes.CDLL(None)))


def view(data: FileData, offset: int, dtype: DTypeLike, shape: Sequence[int]) -> NDArray[Any]:
    """A read-only array of a file's bytes. Unless it is small, it keeps the map open."""
    mapped.check_unchanged(data)
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if size <= _COPIED_ARRAY_BYTES:
        data, offset = data[offset : offset + size], 0
    return np.frombuffer(data, dtype, count, offset).reshape(shape)


def raw_bytes(array: NDArray[Any]) -> memoryview:
    """An array's bytes as files hold them: in C order and little-endian."""
    mapped.check_unchanged(array)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("<")
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def check_shape(path: Path, name: str, shape: Sequence[int]) -> None:
    if problem := shape_problem(name, shape):
        raise refusal(path, problem)


def shape_problem(name: str, shape: Sequence[int]) -> str | None:
    """The fault of an absurd shape that takes no bytes, which a file's size can't rule out."""
    if len(shape) > MAX_AXES:
        return f"{quoted(name)} has {len(shape)} axes; the limit is {MAX_AXES}"
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_EXTENT:
        return (
            f"{quoted(name)} is empty but has shape {tuple(shape)}; its other axes may multiply"
            f" to {_MAX_EMPTY_EXTENT} at most"
        )
    return None


def shape_mismatch(name: str, shape: Sequence[int], wanted: Sequence[int | None]) -> str | None:
    """Why a tensor doesn't have the wanted shape, in which None is any size but 0."""
    fits = (size and own in (None, size) for own, size in zip(wanted, shape, strict=True))
    if len(shape) == len(wanted) and all(fits):
        return None
    sizes = ", ".join("any" if size is None else str(size) for size in wanted)
    return f"{quoted(name)} must have shape ({sizes}), got {shape}"
