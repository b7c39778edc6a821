"""From a maker's codes and scales to a `QuantizedArray`, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.families import FAMILIES, WHOLE_SPANS, variant
from ...formats.layout import Layout
from ...formats.storage import Rows, RowSource, Storage
from ...formats.streams import read_stream, write_blocks
from ...ops.array import QuantizedArray
from ..files import printable
from .layers import INTEGERS, Layer

_STEP_WEIGHTS = 1 << 19

Numbers: TypeAlias = Callable[[Rows], Mapping[str, NDArray[Any]]]  # as `write_blocks` takes them


class Codes(NamedTuple):
    """A weight's unsigned codes, a byte each."""

    shape: tuple[int, ...]
    read: Callable[[Rows], NDArray[np.uint8]]
    source: NDArray[Any]
    is_in_order: bool = True  # whether the source's first axis advances with the rows
    order: NDArray[np.intp] | None = None  # of the columns, to bring each group together


def row_numbers(rows: Rows) -> NDArray[np.intp]:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def as_slice(rows: NDArray[np.intp]) -> Rows:
    """Neighbouring rows as a slice, which is quicker to read."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else rows


def as_rows(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(-1, array.shape[-1])


def stream_codes(words: NDArray[Any], bits: int, columns: int | None = None) -> Codes:
    """Each row is a string of bits that starts with the lowest."""
    count, matrix = columns or words.shape[-1] * 8 * words.itemsize // bits, as_rows(words)
    return Codes((*words.shape[:-1], count), lambda r: read_stream(matrix[r], bits, count), matrix)


def transposed_codes(values: NDArray[Any]) -> Codes:
    """A byte each, stored as (E, K, N)."""
    data, (experts, columns, rows) = values.view(np.uint8), values.shape

    def read(wanted: Rows) -> NDArray[np.uint8]:
        expert, row = np.divmod(row_numbers(wanted), rows)
        return np.asarray(data[expert, :, row])

    return Codes((experts, rows, columns), read, data, is_in_order=False)


def signed_codes(values: NDArray[Any]) -> Codes:
    """int8 values, counted from -128."""
    matrix = as_rows(values).view(np.uint8)
    return Codes(values.shape, lambda rows: matrix[rows] ^ np.uint8(128), matrix)


def layout_for(layer: Layer, name: str, size: int, columns: int, **parameters: Any) -> Layout:
    """The variant with the longest span that never crosses from one group into the next."""
    is_whole_row = size >= columns and size not in WHOLE_SPANS
    span, spans = math.gcd(0 if is_whole_row else size, 128), FAMILIES[name].choices["span"]
    if span not in spans:
        raise layer.refusal(f"{name} needs groups of a multiple of {spans[0]}, got {size}")
    return variant(name, span=span, **parameters)


def span_starts(layout: Layout, columns: int) -> NDArray[np.intp]:
    """Each span's first column. Those in the padding repeat the last."""
    starts = np.arange(0, layout.blocks_in(columns) * layout.block_size, layout.scale_span)
    return np.minimum(starts, columns - 1)


def match_group_size(layer: Layer, offered: Iterable[int | None], columns: int, groups: int) -> int:
    """Which of a config's sizes cuts a row into so many groups. None is a whole row."""
    sizes = {size or columns for size in offered}
    fitting = {size for size in sizes if ceildiv(columns, size) == groups}
    if len({min(size, columns) for size in fitting}) != 1:
        raise layer.refusal(
            f"its scales are for {groups} groups in {columns} columns, which must fit just one of"
            f" the config's values of group_size, {printable(sorted(sizes))}"
        )
    return min(fitting)


def sort_groups(layer: Layer, suffix: str, columns: int) -> tuple[int, NDArray[np.intp] | None]:
    """From each column's group: the groups' size and, under act-order, the columns' order."""
    groups = layer.array(suffix, INTEGERS, (columns,))
    size, order = int(np.count_nonzero(groups == 0)), np.argsort(groups, kind="stable")
    if not size or (groups[order] != np.arange(columns) // size).any():
        raise layer.refusal(f"{suffix[1:]} must number groups of equal size from 0")
    return size, None if (np.diff(order) == 1).all() else order


def repacked(
    layout: Layout, codes: Codes, numbers: Numbers, size: int, sources: Iterable[NDArray[Any]]
) -> QuantizedArray:
    """`size` is the maker's group size, and `sources` are the arrays that `numbers` reads."""
    columns = codes.shape[-1]
    count, step = layout.blocks_in(columns), ceildiv(_STEP_WEIGHTS, max(columns, layout.block_size))

    def read(rows: Rows) -> NDArray[np.uint8]:
        wanted = row_numbers(rows)
        blocks = np.empty((len(wanted), count * layout.block_bytes), np.uint8)
        for top in range(0, len(wanted), step):
            part = as_slice(wanted[top : top + step])
            values = codes.read(part)
            if codes.order is not None:
                values = values.take(codes.order, axis=1, mode="wrap")
            blocks[top : top + step] = write_blocks(layout, values, numbers(part))
        return blocks

    arrays = (codes.source, *sources)
    in_order, scattered = arrays[: codes.is_in_order], arrays[codes.is_in_order :]
    source = RowSource(math.prod(codes.shape[:-1]), count, read, in_order, scattered)
    source.release(0, 0, scattered=True)  # those that the checks have read
    return QuantizedArray._over(Storage(layout, source, size, codes.order), codes.shape)


def tiled(
    layout: Layout, codes: Codes, tile: tuple[int, int], **numbers: NDArray[Any]
) -> QuantizedArray:
    """Each of `numbers` is (..., tiles down, tiles across), for tiles of (height, width)."""
    (*_, rows, columns), (height, width) = codes.shape, tile
    across = span_starts(layout, columns) // width
    tables = {field: as_rows(values) for field, values in numbers.items()}

    def read(wanted: Rows) -> dict[str, NDArray[Any]]:
        matrix, row = np.divmod(row_numbers(wanted), rows)
        down = matrix * ceildiv(rows, height) + row // height
        return {field: table[down].take(across, axis=1) for field, table in tables.items()}

    return repacked(layout, codes, read, min(width, columns), numbers.values())


def integers(
    layer: Layer,
    name: str,
    bits: int,
    codes: Codes,
    tile: tuple[int, int],
    scales: NDArray[Any],
    zeros: NDArray[np.uint8] | None,
) -> QuantizedArray:
    """`scale * (code - zero)`. Without `zeros`, each is the middle code."""
    if zeros is not None and (zeros == 1 << bits - 1).all():
        zeros = None
    kind = {"bits": bits, "scale": str(scales.dtype), "symmetric": zeros is None}
    layout = layout_for(layer, name, tile[1], codes.shape[-1], **kind)
    return tiled(layout, codes, tile, d=scales, **({} if zeros is None else {"z": zeros}))


def match_tile(
    layer: Layer, scales: NDArray[Any], shape: Sequence[int], offered: Iterable[tuple[int, int]]
) -> tuple[tuple[int, int], NDArray[Any]]:
    """Which tile the scales are for, of those offered, a row or a matrix; and them, for `tiled`."""
    *leading, rows, columns = shape
    if scales.size == 1:
        scales = np.broadcast_to(scales.reshape(()), (*leading, 1, 1))
    padded = scales.shape + (1,) * (len(shape) - scales.ndim)
    fitting = {
        (min(height, rows), min(width, columns))
        for height, width in [*offered, (1, columns), (rows, columns)]
        if padded == (*leading, ceildiv(rows, height), ceildiv(columns, width))
    }
    if len(fitting) != 1:
        raise layer.refusal(
            f"scales of shape {scales.shape} fit {len(fitting)} of the config's schemes for a"
            f" weight of shape {tuple(shape)}, and must fit one"
        )
    return fitting.pop(), scales.reshape(padded)
