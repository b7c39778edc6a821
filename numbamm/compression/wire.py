"""A packet's bytes. docs/compression.md specifies them."""

import math
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..ops.arguments import BFLOAT16
from . import indices as index_code
from .values import INT8_BLOCK, Encoded

MAX_DIMENSIONS = 64  # NumPy's limit
MAX_ELEMENTS = 1 << 59  # so that float64 bytes can be counted in an int64
_MAGIC, _VERSION = b"NMGC", 1
_HEADER, _CHECKSUM = struct.Struct("<4sBBBBQ"), struct.Struct("<I")
_DTYPES = dict(enumerate(map(np.dtype, (np.float32, np.float64, np.float16, BFLOAT16, np.int8)), 1))
_IDS = {dtype: number for number, dtype in _DTYPES.items()}
_DECODED_IDS = 1, 2

Fields = tuple[NDArray[np.int64] | None, Encoded, tuple[int, ...]]


def is_possible_shape(shape: tuple[int, ...]) -> bool:
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        return False
    return math.prod(filter(None, shape)) <= MAX_ELEMENTS


def write(indices: NDArray[np.int64] | None, values: Encoded, shape: tuple[int, ...]) -> bytes:
    codes, scales = values
    parts = [
        _HEADER.pack(
            _MAGIC, _VERSION, _IDS[scales.dtype], _IDS[codes.dtype], len(shape), codes.size
        ),
        struct.pack(f"<{len(shape)}Q", *shape),
        _little_endian(scales),
        _little_endian(codes),
        b"" if indices is None else index_code.encode(indices, math.prod(shape)),
    ]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, _CHECKSUM.pack(checksum)])


def read(data: memoryview, max_size: int) -> Fields:
    """Nothing is allocated until the length and the checksum agree with the header."""
    if len(data) < _HEADER.size + _CHECKSUM.size:
        raise FormatError(f"{len(data)} bytes are too few for a packet")
    magic, version, decoded_id, code_id, dimensions, count = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise FormatError(f"a packet starts with {_MAGIC!r}, got {magic!r}")
    if version != _VERSION:
        raise FormatError(f"it has version {version}, and only {_VERSION} can be read")
    if decoded_id not in _DECODED_IDS or code_id not in _DTYPES:
        raise FormatError(f"its dtypes, numbered {decoded_id} and {code_id}, are unknown")
    decoded, code = _DTYPES[decoded_id], _DTYPES[code_id]
    if code.itemsize > decoded.itemsize:
        raise FormatError(f"its {code} values don't fit its dtype, {decoded}")
    scales_start = _HEADER.size + 8 * dimensions
    if len(data) < scales_start:
        raise FormatError(f"{len(data)} bytes are too few for a shape of {dimensions} dimensions")
    shape = struct.unpack_from(f"<{dimensions}Q", data, _HEADER.size)
    if not is_possible_shape(shape):
        raise FormatError("its shape is larger than any array's")
    size = math.prod(shape)
    if size > max_size:
        raise FormatError(f"its shape, {shape}, has more elements than max_size, {max_size}")
    if count > size:
        raise FormatError(f"it declares {count} values for {size} elements")

    scale_count = -(-count // INT8_BLOCK) if code == np.int8 else 0
    codes_start = scales_start + scale_count * decoded.itemsize
    indices_start = codes_start + count * code.itemsize
    end = indices_start + -(-index_code.bit_count(size, count) // 8)
    if len(data) != end + _CHECKSUM.size:
        raise FormatError(f"its header declares {end + _CHECKSUM.size} bytes, got {len(data)}")
    if (zlib.crc32(data[:end]),) != _CHECKSUM.unpack_from(data, end):
        raise FormatError("its checksum is wrong")
    indices = index_code.decode(np.frombuffer(data[indices_start:end], np.uint8), size, count)
    codes, scales = data[codes_start:indices_start], data[scales_start:codes_start]
    return indices, Encoded(_native_copy(codes, code), _native_copy(scales, decoded)), shape


def _little_endian(array: NDArray[Any]) -> Any:
    return array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)


def _native_copy(data: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}").view(dtype)
