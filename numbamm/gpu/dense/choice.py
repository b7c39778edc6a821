"""Which kernels can compute a product, and which of them should."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16
from ..._integers import ceildiv
from .. import compiler
from ..config import GraphOptimizationLevel
from ..context import Context
from ..copying import ALIGNMENT
from ..kernel import Kernel
from ..simt import WARP
from ..tensor import Tensor
from . import plain_cores, tensor_cores, vectors
from .layouts import aligned, has_aligned_rows, is_along_depth
from .tile import Types

FEW_ROWS = 4
_BYTES = {np.dtype(np.int8), np.dtype(np.uint8)}
_LONG_DEPTH = 128  # below this a block's threads would have too little to share
_EDGE_COST = 48  # of loading a line, in products of two
_CACHED_SIDE = 32  # up to this, the order of loads is not worth another compilation
_TIMINGS = 3


class Method(NamedTuple):
    kernel: Callable[[Types], Kernel]
    rows: int  # of a tile
    columns: int
    resident: int  # blocks that keep a multiprocessor busy
    least_depth: int  # that is worth a block of its own

    def tiles(self, out: Tensor) -> int:
        *matrices, rows, columns = out.shape
        return math.prod(matrices) * ceildiv(rows, self.rows) * ceildiv(columns, self.columns)


Options: TypeAlias = tuple[Tensor, Tensor, list[Method]]


def options(context: Context, types: Types, a: Tensor, b: Tensor) -> Options:
    """The operands, copied if the kernels need that, and the methods that suit them."""
    rows, depth = a.shape[-2:]
    is_bytes = {types.a, types.b} <= _BYTES and types.sums == np.int32
    is_halves = types.a == types.b in (FLOAT16, BFLOAT16) and types.sums == np.float32
    on_tensor_cores = context.config.tensor_cores.enabled and (is_bytes or is_halves)
    if rows <= FEW_ROWS * (1 if on_tensor_cores else 4) and depth >= _LONG_DEPTH:
        return _for_few_rows(context, a, b)
    if on_tensor_cores:
        return _for_tensor_cores(context, a, b, can_transpose=is_halves)
    is_small = max(*a.shape[-2:], b.shape[-2]) <= _CACHED_SIDE
    layouts = (True, False) if is_small else (is_along_depth(a), is_along_depth(b))
    shapes = [shape for shape in plain_cores.SHAPES if shape.runs == 1 or types.sums.itemsize == 4]
    return a, b, [Method(_with(plain_cores.multiply, s, *layouts), *s[:2], 2, 256) for s in shapes]


def _for_few_rows(context: Context, a: Tensor, b: Tensor) -> Options:
    rows, lanes = min(1 << (a.shape[-2] - 1).bit_length(), FEW_ROWS), ALIGNMENT // b.dtype.itemsize
    if b.steps[-1] == 1:
        kernel = _with(vectors.dots, rows, lanes if has_aligned_rows(b) else 1)
        a = aligned(context, a, True) if has_aligned_rows(b) or a.steps[-1] != 1 else a
        return a, b, [Method(kernel, rows, vectors.DOT_COLUMNS, 8, 4096)]
    lanes = min(lanes, 8) if has_aligned_rows(b.mT) and not b.shape[-2] % lanes else 1
    return a, b, [Method(_with(vectors.sweeps, rows, lanes), rows, WARP * lanes, 4, 256)]


def _for_tensor_cores(context: Context, a: Tensor, b: Tensor, *, can_transpose: bool) -> Options:
    a_along, b_along = (is_along_depth(lines) or not can_transpose for lines in (a, b))
    rows, columns, _ = context.config.tensor_cores.tile_size
    methods = [
        Method(_with(tensor_cores.multiply, shape, a_along, b_along), *shape[:2], 1, 512)
        for shape in tensor_cores.SHAPES
        if shape.shared_bytes <= context.cuda.shared_bytes
        and not (shape.rows % max(rows, 1 if a_along else 64) or shape.columns % columns)
    ]
    return aligned(context, a, a_along), aligned(context, b, b_along), methods


def _with(family: Callable[..., Kernel], *constants: object) -> Callable[[Types], Kernel]:
    return lambda types: family(types, *constants)


_tuned: dict[str, int] = {}


def best(
    context: Context,
    methods: Sequence[Method],
    types: Types,
    out: Tensor,
    depth: int,
    run: Callable[[Method], None],
) -> Method:
    """The quickest method: by timing `run` if the config asks for that, or else by a model."""

    def modelled(method: Method) -> int:
        waves = ceildiv(method.tiles(out), context.cuda.multiprocessors)
        return waves * (method.rows * method.columns + _EDGE_COST * (method.rows + method.columns))

    def timed(method: Method) -> float:
        once = functools.partial(run, method)
        once()  # compiles it
        return min(context.cuda.seconds(once) for _ in range(_TIMINGS))

    if len(methods) > 1 and context.config.graph_optimization >= GraphOptimizationLevel.MAXIMUM:
        sizes = [(n - 1).bit_length() for n in (math.prod(out.shape[:-2]), *out.shape[-2:], depth)]
        name = f"tile {sizes} {context.cuda.name} {[method.kernel(types) for method in methods]}"
        if name not in _tuned and not context.is_recording:
            _tuned[name] = compiler.cached(
                name, lambda: bytes([np.argmin([*map(timed, methods)])])
            )[0]
        if name in _tuned:
            return methods[_tuned[name]]
    return min(methods, key=modelled)
