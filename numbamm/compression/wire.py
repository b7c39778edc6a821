"""A packet's bytes, parts of which other messages share. docs/gradient-formats.md has them."""

import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arrays import BFLOAT16
from .._checks import integer_within
from .._errors import FormatError
from .._integers import ceildiv
from . import indices as index_code
from .batch import MAX_DIMENSIONS, Batch, Extents, Shape
from .values import INT8_BLOCK, Encoded, block_edges, has_scales, is_integer

_Result = TypeVar("_Result")
MAX_ELEMENTS = 1 << 59  # so that float64 bytes can be counted in an int64
CHECKSUM = struct.Struct("<I")
_MAGIC, _VERSION = b"NMGC", 1
_HEADER = struct.Struct("<4sBBBBQ")
_FLOAT_CODES = dict(enumerate(map(np.dtype, ("f4", "f8", "f2", BFLOAT16, "i1")), 1))
_INTEGERS = dict(
    enumerate(map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")), 16)
)
_FLOAT_IDS, _INTEGER_IDS = ({v: k for k, v in ids.items()} for ids in (_FLOAT_CODES, _INTEGERS))

# Without `max_size`, a tensor may keep as little as 1 element in 100,000, or be small.
_ELEMENTS_PER_BYTE, _ALWAYS_ALLOWED, _LARGEST_BY_DEFAULT = 1 << 15, 1 << 22, 1 << 31


def is_possible_shape(shape: Shape) -> bool:
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        return False
    return math.prod(filter(None, shape)) <= MAX_ELEMENTS


def parse(
    call: str, reader: Callable[[memoryview, int | None], _Result], data: Any, max_size: Any
) -> _Result:
    """Check a public call's arguments, and give them to `reader`."""
    max_size = None if max_size is None else integer_within(call, "max_size", max_size, 0)
    try:
        view = memoryview(data)
    except (TypeError, ValueError):  # the latter from an array whose dtype has no buffer format
        raise TypeError(f"{call}: data must be bytes-like, got {type(data).__name__}") from None
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    try:
        return reader(view, max_size)
    except FormatError as error:
        raise FormatError(f"{call}: {error}") from None


def check_size(size: int, largest: int, length: int, max_size: int | None) -> None:
    """For `length` bytes that stand for `size` elements, `largest` of them in one tensor."""
    if max_size is not None:
        if size > max_size:
            raise FormatError(f"its {size} elements are more than max_size, {max_size}")
    elif size > max(_ALWAYS_ALLOWED, _ELEMENTS_PER_BYTE * length) or largest > _LARGEST_BY_DEFAULT:
        raise FormatError(
            f"its {length} bytes stand for {size} elements, more than are allowed by default;"
            " if you expect so many, give max_size"
        )


def write(batch: Batch) -> bytes:
    """The packet of a batch of one tensor."""
    (shape,) = batch.extents.shapes
    ids = dtype_ids(batch.encoded)
    header = _HEADER.pack(_MAGIC, _VERSION, *ids, len(shape), batch.values.size)
    lengths = struct.pack(f"<{len(shape)}Q", *shape)
    return sealed([header, lengths, *body(batch.indices, batch.encoded, batch.extents.size)])


def read(data: memoryview, max_size: int | None) -> Batch:
    """Nothing is allocated until the length and the checksum agree with the header."""
    *ids, dimensions, count = read_header(data, _HEADER, _MAGIC, _VERSION, "a packet")
    decoded, code = dtypes_of(*ids)
    start = _HEADER.size + 8 * dimensions
    if len(data) < start:
        raise FormatError(f"{len(data)} bytes are too few for a shape of {dimensions} dimensions")
    shape = struct.unpack_from(f"<{dimensions}Q", data, _HEADER.size)
    size = checked_size(shape, count, decoded)
    stop = start + body_length(decoded, code, size, count, ceildiv(count, INT8_BLOCK))
    if len(data) != stop + CHECKSUM.size:
        raise FormatError(f"its header declares {stop + CHECKSUM.size} bytes, got {len(data)}")
    check_seal(data)
    check_size(size, size, len(data), max_size)
    edges = block_edges(decoded, code, np.array([count]))
    return read_body(data[start:stop], decoded, code, Extents([shape]), count, edges)


def read_header(
    data: memoryview, header: struct.Struct, magic: bytes, version: int, what: str
) -> list[int]:
    """The fields after the magic number and the version."""
    if len(data) < header.size + CHECKSUM.size:
        raise FormatError(f"{len(data)} bytes are too few for {what}")
    its_magic, its_version, *fields = header.unpack_from(data)
    if its_magic != magic:
        raise FormatError(f"{what} starts with {magic!r}, got {its_magic!r}")
    if its_version != version:
        raise FormatError(f"it has version {its_version}, and only {version} can be read")
    return fields


def dtype_ids(encoded: Encoded) -> tuple[int, int]:
    """The numbers of the decoded dtype and of the codes'."""
    ids = _INTEGER_IDS if is_integer(encoded.scales.dtype) else _FLOAT_IDS
    return ids[encoded.scales.dtype], ids[encoded.codes.dtype]


def dtypes_of(decoded_id: int, code_id: int) -> tuple[np.dtype[Any], np.dtype[Any]]:
    if decoded_id == code_id and code_id in _INTEGERS:
        return _INTEGERS[code_id], _INTEGERS[code_id]
    if decoded_id not in (1, 2) or code_id not in _FLOAT_CODES:
        raise FormatError(f"its dtypes, numbered {decoded_id} and {code_id}, are unknown")
    decoded, code = _FLOAT_CODES[decoded_id], _FLOAT_CODES[code_id]
    if code.itemsize > decoded.itemsize:
        raise FormatError(f"its {code} values don't fit its dtype, {decoded}")
    return decoded, code


def checked_size(shape: Shape, count: int, decoded: np.dtype[Any]) -> int:
    if not is_possible_shape(shape):
        raise FormatError("its shape is larger than any array's")
    size = math.prod(shape)
    if not (size if is_integer(decoded) else 0) <= count <= size:
        raise FormatError(f"it declares {count} {decoded} values for {size} elements")
    return size


def sealed(parts: Sequence[Any]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, CHECKSUM.pack(checksum)])


def check_seal(data: memoryview) -> None:
    if (zlib.crc32(data[: -CHECKSUM.size]),) != CHECKSUM.unpack(data[-CHECKSUM.size :]):
        raise FormatError("its checksum is wrong")


def body(indices: NDArray[np.int64] | None, encoded: Encoded, size: int) -> list[Any]:
    """The buffers of the scales, the codes and the indices."""
    bits = b"" if indices is None else index_code.encode(indices, size)
    return [_little_endian(encoded.scales), _little_endian(encoded.codes), bits]


def body_length(
    decoded: np.dtype[Any], code: np.dtype[Any], size: int, count: int, blocks: int
) -> int:
    scales = blocks * decoded.itemsize if has_scales(decoded, code) else 0
    return scales + count * code.itemsize + ceildiv(index_code.bit_count(size, count), 8)


def read_body(
    data: memoryview,
    decoded: np.dtype[Any],
    code: np.dtype[Any],
    extents: Extents,
    count: int,
    edges: NDArray[np.int64],
) -> Batch:
    """`data` must be as long as `body_length` says."""
    codes_start = (edges.size - 1) * decoded.itemsize
    indices_start = codes_start + count * code.itemsize
    indices = index_code.decode(np.frombuffer(data[indices_start:], np.uint8), extents.size, count)
    codes = _native_copy(data[codes_start:indices_start], code)
    if code == np.bool_ and codes.view(np.uint8).max(initial=0) > 1:
        raise FormatError("it holds a bool that is neither 0 nor 1")
    batch = Batch(
        extents, indices, Encoded(codes, _native_copy(data[:codes_start], decoded), edges)
    )
    if not batch.is_finite():
        raise FormatError("it holds a value that is not finite")
    return batch


def _little_endian(array: NDArray[Any]) -> Any:
    return array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)


def _native_copy(data: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}").view(dtype)
