"""A step's passes over dense tensors, on any device. All devices give the same bits."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.choice import CPU
from ..device.host import LONGEST_SEGMENT, select_segments
from ..device.protocol import Buffer, Device
from .groups import Group


class Feedback(NamedTuple):
    """The flat buffers that a gradient is added to."""

    residual: Buffer | None = None
    velocity: Buffer | None = None


def on_host(device: Device, arrays: Sequence[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat copy of arrays, end to end."""
    if device is not CPU:
        with device:
            arrays = [
                a if isinstance(a, np.ndarray) else device.read(device.put(a, dtype))
                for a in arrays
            ]
    return np.concatenate(arrays, axis=None, dtype=dtype)


def select(
    device: Device,
    group: Group,
    gradients: Sequence[Any],
    firsts: NDArray[np.int64],
    old: Feedback,
    momentum: float,
    loss_scale: float,
) -> tuple[NDArray[np.int64], NDArray[Any], Feedback]:
    """The indices and values of each tensor's top k, and the feedback with the gradients added.

    If any element is not finite, nor is one of the values. With no residual they are still scaled.
    """
    size, count = group.extents.size, int(firsts[-1])
    with device:
        new = Feedback(*(None if a is None else device.empty((size,), a.dtype) for a in old))
        if device is CPU and (len(gradients) > 1 or size <= LONGEST_SEGMENT):
            arrays = [*map(np.ascontiguousarray, gradients, itertools.repeat(group.dtype))]
            starts = group.extents.starts
            return *select_segments(arrays, starts, firsts, old + new, momentum, loss_scale), new
        flat = device.put(gradients[0], group.dtype).reshape((size,))
        if new.residual is not None:
            device.accumulate(size, group.dtype, momentum, loss_scale)(flat, *old, *new)
            flat = new.residual
        values, indices = (device.empty((count,), dtype) for dtype in (flat.dtype, np.int64))
        layout = flat.dtype, flat.shape, flat.strides
        device.top_k(layout, count, "magnitude", False, nan_first=True)(flat, values, indices)
        return device.read(indices), device.read(values), new


def settle(
    device: Device, feedback: Feedback, indices: NDArray[np.int64], unsent: NDArray[Any] | None
) -> None:
    """At `indices`, clear the velocity, and leave only `unsent`, or zero, in the residual."""
    assert feedback.residual is not None
    with device:
        dtype = feedback.residual.dtype
        left = None if unsent is None else device.put(unsent, dtype)
        device.settle(indices.size, dtype)(*feedback, device.put(indices, np.int64), left)
