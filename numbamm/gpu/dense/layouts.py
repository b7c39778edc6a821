"""Operands as stacks of lines, of shape (..., lines, depth), and what their strides allow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._integers import round_up
from ..context import Context
from ..copying import ALIGNMENT, copy
from ..tensor import Tensor


def is_along_depth(lines: Tensor) -> bool:
    """Whether the depth is the denser axis in memory."""
    line_step, depth_step = map(abs, lines.steps[-2:])
    return (
        depth_step <= line_step if line_step and depth_step else depth_step <= 1 and line_step != 1
    )


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each run of the last axis is contiguous and starts where the widest loads may."""
    *outer, last = tensor.steps
    offsets = tensor.address, *(step * tensor.dtype.itemsize for step in outer)
    return (last == 1 or tensor.shape[-1] == 1) and not any(n % ALIGNMENT for n in offsets)


def empty_like_lines(
    context: Context, shape: Sequence[int], dtype: np.dtype[Any], along_depth: bool
) -> Tensor:
    *outer, length = shape if along_depth else (*shape[:-2], shape[-1], shape[-2])
    padded = context.scratch((*outer, round_up(length, ALIGNMENT // dtype.itemsize)), dtype)
    return padded[..., :length] if along_depth else padded[..., :length].mT


def aligned(context: Context, lines: Tensor, along_depth: bool) -> Tensor:
    """The lines, or a copy of them, with aligned runs along the depth or else across it."""
    if has_aligned_rows(lines if along_depth else lines.mT):
        return lines
    once = lines[tuple(slice(None if step else 1) for step in lines.steps[:-2])]
    out = empty_like_lines(context, once.shape, lines.dtype, along_depth)
    copy(context, once, out)
    return out.broadcast_to(lines.shape)
