"""A dict of packets as one message. docs/gradient-formats.md specifies its bytes."""

import functools
import itertools
import json
import math
import operator
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._integers import ceildiv
from . import wire
from .batch import Batch, Extents, Shape
from .groups import check_names
from .packet import CompressedGradient
from .partition import Partition
from .runs import batch_of, packet_dict, runs_of, runs_over
from .values import INT8_BLOCK, block_edges

_MAGIC, _VERSION = b"NMGD", 1
_HEADER = struct.Struct("<4sBQ")
_LONGEST_SHARED = 255
_TABLES_KEPT = 8  # a model sends the same table at every step
_FREE_TEXT, _TEXT_PER_BYTE = 1 << 20, 64  # how far a table may inflate


class _Section(NamedTuple):
    """Tensors whose values are stored together."""

    decoded: np.dtype[Any]
    code: np.dtype[Any]
    extents: Extents
    counts: NDArray[np.int64]
    length: int  # in bytes


def gradients_to_bytes(packets: Mapping[str, CompressedGradient]) -> bytes:
    """A dict of packets as one versioned, checksummed message.

    It is far shorter than the packets' own bytes when there are many small tensors.

    Parameters
    ----------
    packets : dict of CompressedGradient
        As `GradientCompressor.compress` gives for a dict.

    Examples
    --------
    >>> import numbamm as nmm
    >>> packet = nmm.CompressedGradient([1], [0.5], (3,))
    >>> nmm.gradients_to_bytes({"bias": packet})[:4]
    b'NMGD'
    """
    call = "gradients_to_bytes"
    if not isinstance(packets, Mapping):
        raise TypeError(f"{call}: packets must be a dict, got {type(packets).__name__}")
    runs = runs_of(call, packets)
    numbers = {batch: n for n, batch in enumerate(dict.fromkeys(run.batch for run in runs))}
    table, sections = _write_table(
        tuple(packets),
        tuple(
            (wire.dtype_ids(b.encoded), b.indices is None, b.firsts.tobytes(), b.extents.shapes)
            for b in numbers
        ),
        tuple((numbers[batch], first, stop) for batch, first, stop in runs),
    )
    batches = map(batch_of, sections.split(runs))
    bodies = [part for b in batches for part in wire.body(b.indices, b.encoded, b.extents.size)]
    return wire.sealed([_HEADER.pack(_MAGIC, _VERSION, len(table)), table, *bodies])


def gradients_from_bytes(data: Any, max_size: int | None = None) -> dict[str, CompressedGradient]:
    """Read what `gradients_to_bytes` wrote.

    Parameters
    ----------
    data : bytes-like
    max_size : int, optional
        The most elements that the dense tensors may have in all. A few bytes can declare huge
        shapes, so the default is 2^15 for each byte of `data`, or 2^22 if that is more, and 2^31
        for any one tensor.

    Returns
    -------
    dict of CompressedGradient
        In the order in which it was written.

    Raises
    ------
    FormatError
        If the bytes are damaged, cut short, of another version or past `max_size`.

    Examples
    --------
    >>> import numbamm as nmm
    >>> data = nmm.gradients_to_bytes({"bias": nmm.CompressedGradient([1], [0.5], (3,))})
    >>> nmm.gradients_from_bytes(data)["bias"].to_dense()
    array([0. , 0.5, 0. ])
    """
    return wire.parse("gradients_from_bytes", _read, data, max_size)


@functools.lru_cache(_TABLES_KEPT)
def _write_table(
    names: tuple[str, ...],
    batches: tuple[tuple[tuple[int, int], bool, bytes, tuple[Shape, ...]], ...],
    runs: tuple[tuple[int, int, int], ...],
) -> tuple[bytes, Partition]:
    """The table, and the runs' partition into sections. A run gives its batch by number.

    A batch is its dtypes, whether it is whole, where its tensors' values start, and their shapes.
    """
    check_names("gradients_to_bytes", names)
    sections, columns = Partition([batches[run[0]][:2] for run in runs]), []
    for number, first, stop in runs:
        ids, is_whole, firsts, shapes = batches[number]
        section = sections.keys.index((ids, is_whole))
        counts = np.diff(np.frombuffer(firsts, np.int64)[first : stop + 1]).tolist()
        columns += [(section, *ids, *each) for each in zip(counts, shapes[first:stop], strict=True)]
    if sum(math.prod(column[-1]) for column in columns) > wire.MAX_ELEMENTS:
        raise ValueError("gradients_to_bytes: the packets stand for more than 2^59 elements in all")
    rows = []
    for previous, name, rest in zip(("", *names), names, columns, strict=False):
        shared = sum(itertools.takewhile(bool, map(operator.eq, previous[:_LONGEST_SHARED], name)))
        rows.append([shared, name[shared:], *rest])
    text = json.dumps(rows, separators=(",", ":")).encode()
    least = ceildiv(len(text) - _FREE_TEXT, _TEXT_PER_BYTE)
    return zlib.compress(text).ljust(least, b"\0"), sections


def _read(data: memoryview, max_size: int | None) -> dict[str, CompressedGradient]:
    (table_length,) = wire.read_header(data, _HEADER, _MAGIC, _VERSION, "a message")
    wire.check_seal(data)
    start = _HEADER.size + table_length
    names, partition, sections = _read_table(bytes(data[_HEADER.size : start]))
    length = start + sum(section.length for section in sections) + wire.CHECKSUM.size
    if length != len(data):
        raise FormatError(f"its table declares {length} bytes, got {len(data)}")
    size = sum(section.extents.size for section in sections)
    largest = max((int(section.extents.sizes.max()) for section in sections), default=0)
    wire.check_size(size, largest, length, max_size)
    batches = [_read_section(data[start : (start := start + s.length)], s) for s in sections]
    return packet_dict(names, runs_over(partition, batches))


def _read_section(data: memoryview, section: _Section) -> Batch:
    decoded, code, extents, counts, _ = section
    edges = block_edges(decoded, code, counts)
    batch = wire.read_body(data, decoded, code, extents, int(counts.sum()), edges)
    if (np.diff(batch.firsts) != counts).any():
        raise FormatError("its indices disagree with its table")
    return batch


@functools.lru_cache(_TABLES_KEPT)
def _read_table(table: bytes) -> tuple[dict[str, None], Partition, list[_Section]]:
    try:
        text = zlib.decompressobj().decompress(table, _FREE_TEXT + _TEXT_PER_BYTE * len(table))
        rows = json.loads(text)
    except (zlib.error, ValueError, RecursionError):
        rows = None
    if not isinstance(rows, list) or not all(map(_is_row, rows)):
        raise FormatError("its table is damaged")
    names: dict[str, None] = {}
    name = ""
    for shared, rest, *_ in rows:
        names[name := name[:shared] + rest] = None
    if len(names) < len(rows):
        raise FormatError("its table repeats a name")
    partition = Partition([tuple(row[2:5]) for row in rows])
    return names, partition, [_section(group) for group in partition.split(rows)]


def _is_row(row: Any) -> bool:
    if not isinstance(row, list) or [*map(type, row)] != [int, str, int, int, int, int, list]:
        return False
    return 0 <= row[0] <= _LONGEST_SHARED and {*map(type, row[-1])} <= {int}


def _section(rows: list[Any]) -> _Section:
    decoded, code = wire.dtypes_of(*rows[0][3:5])
    counts, shapes = [row[-2] for row in rows], [tuple(row[-1]) for row in rows]
    size = sum(wire.checked_size(*tensor, decoded) for tensor in zip(shapes, counts, strict=True))
    if size > wire.MAX_ELEMENTS:
        raise FormatError("its tensors are larger than any array")
    blocks = sum(ceildiv(count, INT8_BLOCK) for count in counts)
    length = wire.body_length(decoded, code, size, sum(counts), blocks)
    return _Section(decoded, code, Extents(shapes), np.array(counts, np.int64), length)
