"""From tensors to launches."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from ..._integers import ceildiv, round_up
from ..config import TensorDataType
from ..context import Context
from ..copying import packed
from ..tensor import Axis, Tensor, merged_axes, with_axes
from . import vectors
from .choice import FEW_ROWS, Method, best, options
from .narrowing import narrowed
from .tile import Types

_NARROWABLE = {FLOAT32, FLOAT16, BFLOAT16}
_PART_UNIT = 128  # parts of the depth start at multiples of this, which keeps loads aligned
_LONGEST = (1 << 31) - (1 << 12)  # kernels count in int32, and look a few stages ahead


class Epilogue(NamedTuple):
    scale: float = 1.0
    bias: Tensor | None = None
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    routes: Tensor | None = None  # if given, each matrix of `a` is a tile, and `b` has the experts


def multiply(
    context: Context,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    exact: bool = False,
) -> None:
    """`out = scale * (a @ b) + bias`, for stacks of matrices that broadcast to `out`'s.

    Any real dtypes and strides will do, but `out` overlaps nothing. Unless `exact`, float32 is
    narrowed if the config says so.
    """
    if not out.size:
        return
    if max(*out.shape[-2:], a.shape[-1]) > _LONGEST:
        raise ValueError(f"matmul: on the GPU, a side has at most {_LONGEST} elements")
    if b.ndim == 2 < a.ndim == out.ndim and a.shape[:-1] == out.shape[:-1]:
        rows = merged_axes((a, out), out.ndim - 1)
        if len(rows) == 1 and rows[0].length <= _LONGEST:  # one tall matrix reads `b` only once
            a, out = with_axes((a, out), out.ndim - 1, rows)
    a, b = (lines.broadcast_to((*out.shape[:-2], *lines.shape[-2:])) for lines in (a, b.mT))
    if bias is None and out.shape[-1] < min(out.shape[-2], FEW_ROWS + 1):
        a, b, out = b, a, out.mT
    axes = merged_axes((a, b, out), out.ndim - 2)
    padding = [Axis(1, (0, 0, 0))] * (2 - len(axes))
    a, b, out = with_axes((a, b, out), out.ndim - 2, padding + axes)
    epilogue = Epilogue(scale, None if bias is None else packed(context, bias))
    multiply_lines(context, a, b, out, epilogue, exact)


def multiply_lines(
    context: Context, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, exact: bool
) -> None:
    """`a @ b.mT`, for stacks of two axes or more."""
    dtypes = {a.dtype, b.dtype}
    narrows = FLOAT32 in dtypes and dtypes | {out.dtype} <= _NARROWABLE and a.shape[-1]
    if narrows and context.config.use_half_precision and not exact:
        half = FLOAT16 if context.config.tensor_cores.data_type is TensorDataType.FP16 else BFLOAT16
        for index in np.ndindex(out.shape[: -2 if epilogue.routes is None else 0]):
            given, weights, result = (x[index][(None,) * len(index[:2])] for x in (a, b, out))
            (left, down), (right, across) = (_narrowed(context, x, half) for x in (given, weights))
            scaled = epilogue._replace(row_scales=down, column_scales=across)
            _multiply(context, left, right, result, scaled)
    else:
        for index in np.ndindex(out.shape[:-4]):
            _multiply(context, a[index], b[index], out[index], epilogue)


def is_too_small_to_narrow(context: Context, a_shape: Sequence[int], columns: int) -> bool:
    """Ask this of a whole product, before it is cut into batches."""
    cores = context.config.tensor_cores
    return cores.auto_mixed_precision and min(*a_shape[-2:], columns) < cores.min_matrix_size


def _narrowed(context: Context, stack: Tensor, dtype: np.dtype[Any]) -> tuple[Tensor, Tensor]:
    _, count, lines, depth = stack.shape
    whole = stack[0, 0] if count == 1 else packed(context, stack).reshape((count * lines, depth))
    halves, scales = narrowed(context, whole, dtype)
    return halves.strided(stack.shape, (0, lines * halves.strides[0], *halves.strides)), scales


def _multiply(context: Context, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """For lines in stacks of two axes."""
    types, depth = _types(a.dtype, b.dtype, out, epilogue), a.shape[-1]
    a, b, methods = options(context, types, a, b)

    def run(method: Method) -> None:
        room = method.resident * context.cuda.multiprocessors // method.tiles(out)
        parts = max(1, min(room, depth // method.least_depth))
        if parts == 1 and (context.fuses or epilogue == Epilogue()):
            return _launch(context, method, types, a, b, out[None], epilogue, depth)
        part_depth = round_up(max(1, ceildiv(depth, parts)), _PART_UNIT)
        sums = context.scratch((max(1, ceildiv(depth, part_depth)), *out.shape), types.sums)
        plain = Types.all_of(types.sums)._replace(a=a.dtype, b=b.dtype)
        _launch(context, method, plain, a, b, sums, Epilogue(), part_depth)
        _add_parts(context, sums, out, epilogue)

    run(best(context, methods, types, out, depth, run))


def _add_parts(context: Context, sums: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    method = Method(vectors.add_parts, 1, vectors.FINISH_COLUMNS, 1, 1)
    rows = sums[..., 0].transpose((1, 2, 3, 0))
    types = _types(sums.dtype, sums.dtype, out, epilogue)._replace(sums=sums.dtype)
    _launch(context, method, types, rows, rows, out[None], epilogue, len(sums))


def _launch(
    context: Context,
    method: Method,
    types: Types,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    part_depth: int,
) -> None:
    """`out` has a first axis for the parts of the depth."""
    parts, _, inner_matrices, rows, columns = out.shape
    scale, *terms = epilogue
    part_step, *out_steps = out.steps
    context.launch(
        method.kernel(types),
        (method.tiles(out) // parts, parts),
        *(a, b, out, *terms, scale),
        *(rows, columns, a.shape[-1], part_depth, inner_matrices),
        *(*a.steps, *b.steps, *out_steps, part_step),
    )


def _types(a: np.dtype[Any], b: np.dtype[Any], out: Tensor, epilogue: Epilogue) -> Types:
    bias = out.dtype if epilogue.bias is None else epilogue.bias.dtype
    sums = _sum_dtype(a, b, out.dtype)
    return Types(a, b, sums, out.dtype, bias, epilogue.row_scales is not None)


@functools.cache
def _sum_dtype(a: np.dtype[Any], b: np.dtype[Any], out: np.dtype[Any]) -> np.dtype[Any]:
    if out.kind in "biu":
        return np.dtype(np.int64 if out.itemsize == 8 else np.int32)
    return FLOAT64 if FLOAT64 in (a, b, out) else FLOAT32
