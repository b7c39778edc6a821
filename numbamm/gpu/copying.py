"""Copies between tensors of any strides and real dtypes."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import FLOAT16, FLOAT32, REAL_DTYPES
from .._integers import ceildiv
from . import simt
from .context import Context
from .kernel import Program, kernel
from .simt import Int32, Int64, Int64s, Pointer, Value
from .tensor import Array, Axis, Tensor, merged_axes, with_axes

ALIGNMENT = 16  # of the widest load
_THREADS, _EACH = 256, 4
_AXES, _MOST_ELEMENTS = 3, 1 << 30  # of one launch
_UInt32 = Annotated[Value, np.uint32]


def contiguous(context: Context, tensor: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """The tensor, or a copy if it isn't contiguous, aligned and of this dtype."""
    dtype = tensor.dtype if dtype is None else np.dtype(dtype)
    if tensor.is_contiguous and tensor.dtype == dtype and not tensor.address % ALIGNMENT:
        return tensor
    out = context.empty(tensor.shape, dtype)
    copy(context, tensor, out)
    return out


def packed(context: Context, tensor: Tensor) -> Tensor:
    """Contiguous, at any alignment."""
    return tensor if tensor.is_contiguous else contiguous(context, tensor)


def copy(context: Context, source: Tensor, out: Tensor, *, add: bool = False) -> None:
    """Convert as C does, and store or add. The tensors have one shape, and don't overlap."""
    if not out.size:
        return
    if source.dtype == out.dtype and not add:
        if source.is_contiguous and out.is_contiguous:
            return context.copy_bytes(source, out)
        source, out = (tensor.view(f"u{out.dtype.itemsize}") for tensor in (source, out))
    order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
    pair = source.transpose(order), out.transpose(order)
    axes = merged_axes(pair, out.ndim)
    source, out = with_axes(pair, out.ndim, [Axis(1, (0, 0))] * (_AXES - len(axes)) + axes)
    if len(axes) > _AXES or out.size > _MOST_ELEMENTS:
        lengths = [(length, axis) for axis, length in enumerate(out.shape)]
        length, axis = min(lengths) if len(axes) > _AXES else max(lengths)
        for part in slice(length // 2), slice(length // 2, None):
            key = (*[slice(None)] * axis, part)
            copy(context, source[key], out[key], add=add)
        return
    layout = out.size, *out.shape[1:], *source.steps, *out.steps
    blocks = ceildiv(out.size, _THREADS * _EACH)
    context.launch(_copy(source.dtype, out.dtype, add), blocks, source, out, *layout)


def fill(context: Context, out: Array, array: Any, *, add: bool = False) -> None:
    """`out[...] = array` or `out += array`, with broadcasting and any cast."""
    if isinstance(out, Tensor):
        if out.dtype not in REAL_DTYPES:
            raise TypeError(f"on the GPU, out must be real, got {out.dtype}")
        source = context.tensor(array if isinstance(array, Tensor) else np.asarray(array))
        return copy(context, source.broadcast_to(out.shape), out, add=add)
    if isinstance(array, Tensor):
        is_direct = array.shape == out.shape and not add
        array = context.read(packed(context, array), out if is_direct else None)
    if array is not out:
        with np.errstate(all="ignore"):
            np.copyto(out, out + array if add else array, casting="unsafe")


def take_rows(
    context: Context, matrix: Tensor, out: Tensor, indices: Tensor, scale: float, add: bool
) -> None:
    """`out = scale * matrix[indices]`, or `out +=`, for int64 indices that are in range."""
    arguments = matrix, indices, out, scale, add, matrix.shape[1], *matrix.steps
    context.launch(_take_rows(matrix.dtype, out.dtype), indices.size, *arguments)


def in_memory(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that kernels load and store: a bool is a byte."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


@kernel({(FLOAT32, FLOAT16, False): "F2F"})
def _copy(old: np.dtype[Any], new: np.dtype[Any], add: bool) -> Program:
    """Each thread moves a few elements, numbered in C order over three axes of any strides."""
    source_dtype, out_dtype = in_memory(old), in_memory(new)

    def body(
        source: Annotated[Pointer, source_dtype],
        out: Annotated[Pointer, out_dtype],
        size: _UInt32,
        rows: _UInt32,
        columns: _UInt32,
        source_page: Int64,
        source_row: Int64,
        source_column: Int64,
        out_page: Int64,
        out_row: Int64,
        out_column: Int64,
    ) -> None:
        first = (simt.block_index() * (_THREADS * _EACH) + simt.thread_index()).to(np.uint32)
        moves = []
        for index in (first + step * _THREADS for step in range(_EACH)):
            line = index // columns
            page, row, column = (
                i.to(np.int64) for i in (line // rows, line % rows, index % columns)
            )
            element = source + page * source_page + row * source_row + column * source_column
            place = out + page * out_page + row * out_row + column * out_column
            moves.append((index < size, place, element.load_if(index < size)))
        for is_inside, place, value in moves:
            with simt.when(is_inside):
                if add:
                    value = place.load() + value.to(simt.register_dtype(new))
                place.store(value != 0 if new.kind == "b" else value)

    return Program(body, _THREADS)


@kernel({(FLOAT16, FLOAT32): ""})
def _take_rows(old: np.dtype[Any], new: np.dtype[Any]) -> Program:
    """A block copies one row of a matrix of any strides to contiguous `out`."""
    wide = simt.register_dtype(new)

    def body(
        matrix: Annotated[Pointer, old],
        rows: Int64s,
        out: Annotated[Pointer, new],
        scale: Annotated[Value, wide],
        add: Int32,
        width: Int64,
        row_step: Int64,
        column_step: Int64,
    ) -> None:
        row = matrix + rows[simt.block_index()] * row_step
        place = simt.block_index().to(np.int64) * width
        for column in simt.loop(width, start=simt.thread_index().to(np.int64), step=_THREADS):
            value = row[column * column_step].to(wide) * scale
            out[place + column] = simt.where(
                add != 0, value + (out + place + column).load_if(add != 0), value
            )

    return Program(body, _THREADS)
