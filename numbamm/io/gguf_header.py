"""The parser of a GGUF file's header. docs/files.md says why `gguf.GGUFReader` won't do."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .files import MAX_AXES, MAX_HEADER_BYTES, check_shape, quoted, refusal

MAGIC = b"GGUF"
NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}
STRING, ARRAY = 8, 9
DEFAULT_ALIGNMENT = 32
MAX_NESTING = 8

_VERSIONS = (2, 3)
_MAX_NAME_BYTES = 1024
# Each of these becomes a Python object, many times its size in the file.
_MAX_IN_FILE = {"keys": 1 << 16, "tensors": 1 << 18, "strings": 1 << 22, "inner arrays": 1 << 16}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order, the reverse of the file's
    ggml_type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    alignment: int
    size: int


def parse_header(path: Path, data: mmap.mmap | bytes) -> Header:
    return _Parser(path, data).header()


class _Parser:
    """A cursor that checks each length and count before it allocates anything for it."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path, self._data = path, data
        self._position, self._limit = 0, min(len(data), MAX_HEADER_BYTES)
        self._counts = dict.fromkeys(_MAX_IN_FILE, 0)

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name("key", metadata)
            metadata[key] = self._value()
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._name("tensor name", tensors)
            tensors[name] = self._tensor_info(name)
        return Header(metadata, tensors, self._alignment(metadata), self._position)

    def _check_version(self) -> None:
        self._skip(len(MAGIC))
        if self._data[: len(MAGIC)] != MAGIC:
            raise self._refusal(f"a GGUF file starts with {MAGIC!r}, got {self._data[:4]!r}")
        version = self._integer(_U32)
        if version and not version & 0xFFFF:
            raise self._refusal("this GGUF file is big-endian; only little-endian is read")
        if version not in _VERSIONS:
            raise self._refusal(f"GGUF version {version}; versions 2 and 3 are read")

    def _alignment(self, metadata: dict[str, Any]) -> int:
        value = metadata.get("general.alignment", np.uint32(DEFAULT_ALIGNMENT))
        if not isinstance(value, np.uint32) or int(value).bit_count() != 1:
            raise self._refusal(
                "general.alignment must be a uint32 power of two,"
                f" got {type(value).__name__} {quoted(value)}"
            )
        return int(value)

    def _tensor_info(self, name: str) -> TensorInfo:
        axes = self._integer(_U32)
        if axes > MAX_AXES:  # ggml stops at 4, but video models have 5
            raise self._refusal(f"{quoted(name)} has {axes} axes; the limit is {MAX_AXES}")
        start = self._skip(8 * axes + 12)
        *sizes, ggml_type, offset = struct.unpack_from(f"<{axes}QIQ", self._data, start)
        check_shape(self._path, name, shape := tuple(sizes[::-1]))
        return TensorInfo(shape, ggml_type, offset)

    def _value(self) -> Any:
        kind = self._integer(_U32)
        if kind == STRING:
            return self._strings(1)[0]
        return self._array(depth=1) if kind == ARRAY else self._numbers(kind, 1)[0]

    def _array(self, depth: int) -> list[Any] | NDArray[Any]:
        if depth > MAX_NESTING:
            raise self._refusal(f"metadata arrays are nested more than {MAX_NESTING} deep")
        kind = self._integer(_U32)
        if kind == STRING:
            return self._strings(self._count("strings"))
        if kind == ARRAY:
            return [self._array(depth + 1) for _ in range(self._count("inner arrays"))]
        return self._numbers(kind, self._integer(_U64))

    def _numbers(self, kind: int, count: int) -> NDArray[Any]:
        if kind not in NUMBER_TYPES:
            raise self._refusal(f"a metadata value has type {kind}; GGUF's types are 0 to 12")
        dtype = NUMBER_TYPES[kind]
        start = self._skip(count * dtype.itemsize)
        return np.frombuffer(self._data[start : self._position], dtype)  # a copy, like the strings

    def _name(self, what: str, taken: dict[str, Any]) -> str:
        size = self._integer(_U64)
        if not 0 < size <= _MAX_NAME_BYTES:
            raise self._refusal(f"a {what} has {size} bytes; 1 to {_MAX_NAME_BYTES} are allowed")
        name = self._data[self._skip(size) : self._position].decode("utf-8", "surrogateescape")
        if name in taken:
            raise self._refusal(f"the {what} {quoted(name)} appears twice")
        return name

    def _strings(self, count: int) -> list[str]:
        """In one loop: a vocabulary has so many that a call for each would cost the most.

        Some hold pieces of characters, and the escapes keep their bytes.
        """
        data, size_at, end = self._data, _U64.unpack_from, self._position
        limit, strings = self._limit, list[str]()
        for _ in range(count):
            start = end + 8
            end = start + size_at(data, end)[0] if start <= limit else start
            if end > limit:
                break
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
        self._skip(end - self._position)  # raises if the loop broke off
        return strings

    def _count(self, what: str) -> int:
        count = self._integer(_U64)
        self._counts[what] += count
        if self._counts[what] > _MAX_IN_FILE[what]:
            raise self._refusal(
                f"the header claims {self._counts[what]} {what}; the limit is {_MAX_IN_FILE[what]}"
            )
        self._position = self._skip(count * _U64.size)  # each takes at least so much
        return count

    def _integer(self, layout: struct.Struct) -> int:
        value: int = layout.unpack_from(self._data, self._skip(layout.size))[0]
        return value

    def _skip(self, size: int) -> int:
        """Move past some bytes, and return where they start."""
        start = self._position
        self._position = end = start + size
        if end <= self._limit:
            return start
        if end > len(self._data):
            raise self._refusal(
                f"cut short or damaged: the header runs to byte {end} of {len(self._data)}"
            )
        raise self._refusal(f"the header runs to byte {end}; the limit is {MAX_HEADER_BYTES}")

    def _refusal(self, problem: str) -> FormatError:
        return refusal(self._path, problem)
