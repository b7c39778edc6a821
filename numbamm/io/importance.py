"""Importance files: llama.cpp's two kinds of imatrix, and plain vectors by tensor name.

Only ratios within a vector matter to `quantize`, so an imatrix's sums need no dividing by counts.
"""

import io
import math
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .checkpoint import entries_of
from .entries import Entry, Tensor
from .files import map_file, printable, quoted, refusal, view
from .gguf_header import MAGIC
from .gguf_writer import write_gguf
from .loading import load

_SUMS = ".in_sum2"
_MAX_ENTRIES = 1 << 18
_MAX_NAME_BYTES = 1024
_MAX_VECTOR_BYTES = 1 << 28

Vectors = dict[str, Callable[[], Tensor]]


class Sums(NamedTuple):
    """Of a tensor's inputs, for each of its matrices."""

    squares: NDArray[np.float64]  # (matrices, K)
    counts: NDArray[np.int64]  # (matrices,)


def write_imatrix(
    path: Path, sums: Mapping[str, Sums], dataset: str, chunks: int, chunk_size: int
) -> None:
    """As `llama-imatrix` writes one, in GGUF."""
    tensors = {}
    for name, (squares, counts) in sums.items():
        tensors[name + _SUMS] = Entry.of(squares.astype(np.float32))
        tensors[f"{name}.counts"] = Entry.of(counts.astype(np.float32)[:, None])
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": np.uint32(chunks),
        "imatrix.chunk_size": np.uint32(chunk_size),
    }
    write_gguf(path, tensors, metadata)


class Importance:
    """The vectors of a file, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(MAGIC) or start[4:] == b"\0\0\0\0{":  # the end of a length, then JSON
            self._vectors = _read_container(path)
        else:
            self._vectors = _read_npz(path) if start.startswith(b"PK\3\4") else _read_imatrix(path)

    def __contains__(self, name: str) -> bool:
        return name in self._vectors

    def for_tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """The vector of a tensor, or one for each of its matrices, as `quantize` takes them."""
        values = np.asarray(self._vectors[name]())
        shapes = {math.prod(s): s for s in [(*shape[:-2], shape[-1]), shape[-1:]]}
        if values.size not in shapes or (values.ndim > 1 and values.shape[-1] != shape[-1]):
            raise refusal(
                self._path,
                f"{quoted(name)} has shape {values.shape}, but a tensor of shape {shape} takes"
                f" {' or '.join(map(str, shapes.values()))}",
            )
        with np.errstate(invalid="ignore"):
            is_real = np.can_cast(values.dtype, np.float64, "same_kind")
            if is_real and (np.isfinite(wide := values.astype(np.float64)) & (wide >= 0)).all():
                return wide.reshape(shapes[values.size])
        raise refusal(self._path, f"{quoted(name)} must hold finite numbers, none negative")


def _read_container(path: Path) -> Vectors:
    entries = entries_of(load(path, stored=True))
    return {name.removesuffix(_SUMS): entry for name, entry in entries.items()}


def _read_npz(path: Path) -> Vectors:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise refusal(path, f"not a sound .npz file: {printable(error)}") from None
    return {member.removesuffix(".npy"): partial(_npz_vector, path, member) for member in members}


def _npz_vector(path: Path, member: str) -> NDArray[Any]:
    """Not `np.load`, which allocates whatever a member's header claims."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            size = archive.getinfo(member).file_size
            if size > _MAX_VECTOR_BYTES:
                raise ValueError(f"it has {size} bytes; the limit is {_MAX_VECTOR_BYTES}")
            data = io.BytesIO(file.read(size))
        npy = np.lib.format
        is_first_version = npy.read_magic(data) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(data)
        return np.frombuffer(data.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:  # each decompressor, and the header's parser, has its own
        raise refusal(path, f"{quoted(member)} can't be read: {printable(error)}") from None


def _read_imatrix(path: Path) -> Vectors:
    """The older imatrix: a count, then each entry's name, number of calls and float32 sums."""
    data, position = map_file(path), 0

    def skip(size: int) -> int:
        nonlocal position
        start, position = position, position + size
        if position > len(data):
            raise refusal(path, f"not a whole imatrix: it runs to byte {position} of {len(data)}")
        return start

    def count(what: str, most: int) -> int:
        value = int.from_bytes(data[skip(4) : position], "little")
        if not 0 < value <= most:
            raise refusal(
                path,
                f"not GGUF, safetensors or .npz, nor an imatrix, which has 1 to {most} {what},"
                f" not {value}",
            )
        return value

    vectors: Vectors = {}
    for _ in range(count("entries", _MAX_ENTRIES)):
        name = data[skip(count("bytes in a name", _MAX_NAME_BYTES)) : position]
        skip(4)
        size = count("values in an entry", _MAX_VECTOR_BYTES // 4)
        vector = partial(view, data, skip(4 * size), "<f4", (size,))
        vectors[name.decode("utf-8", "surrogateescape")] = vector
    return vectors
