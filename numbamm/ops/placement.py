"""Which device a call runs on, and how its arrays get there and back."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..gpu.config import GpuConfig
from ..gpu.context import Context
from ..gpu.copying import copy, packed
from ..gpu.device import adopt, is_device_array
from ..gpu.tensor import Tensor
from .arguments import FLOAT_DTYPES, as_array, check_out

Array: TypeAlias = NDArray[Any] | Tensor

DEVICE_DTYPES = FLOAT_DTYPES | {*map(np.dtype, "?bBhHiIqQ")}

# The open `with Gpu` blocks of each thread that has any. The CPU's path only asks if it is empty.
blocks: dict[int, list[Context]] = {}


def open_block(context: Context) -> None:
    context.__enter__()
    blocks.setdefault(threading.get_ident(), []).append(context)


def close_block() -> None:
    thread = threading.get_ident()
    context = blocks[thread].pop()
    if not blocks[thread]:
        del blocks[thread]
    context.__exit__()


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Set this thread's blocks aside, for work that belongs to the CPU wherever it is called."""
    thread = threading.get_ident()
    aside = blocks.pop(thread, None)
    try:
        yield
    finally:
        if aside:
            blocks[thread] = aside


def context_for(call: str, *operands: Any) -> Context | None:
    """This thread's block, or else the defaults on the operands' device, or None for the CPU."""
    devices = {device_of(value) for value in operands if value is not None} - {None}
    context = blocks[thread][-1] if (thread := threading.get_ident()) in blocks else None
    if context:
        devices.add(context.device.id)
    if len(devices) > 1:
        raise ValueError(
            f"{call}: the arrays, and the Gpu if one is in use, must share one device, got GPUs"
            f" {' and '.join(sorted(map(str, devices)))}"
        )
    return context or (_default_context(*devices) if devices else None)


def refuse_in_recording(what: str) -> None:
    """For what a replay would skip, or do with stale values."""
    if any(context.is_recording for context in blocks.get(threading.get_ident(), ())):
        raise ValueError(f"a recorded step can't {what}")


def device_of(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return int(value.owner.device_id) if value.size else None
    if is_device_array(value):
        return int(value.data.device_id) if value.size else int(value.device.id)
    return getattr(value, "_device_id", None)


def operand(call: str, name: str, value: Any) -> Array:
    """An array where it lies."""
    if isinstance(value, Tensor):
        return value
    if not is_device_array(value):
        return as_array(call, name, value)
    tensor = adopt(value)
    if any(offset % tensor.dtype.itemsize for offset in (tensor.address, *tensor.strides)):
        raise ValueError(f"{call}: {name} is not aligned to its {tensor.dtype} elements; copy it")
    return tensor


def output(call: str, out: Any, shape: tuple[int, ...]) -> Array:
    if not (isinstance(out, Tensor) or is_device_array(out)):
        check_out(call, out, shape)
    elif out.shape != shape:
        raise ValueError(f"{call}: out must have shape {shape}, got {out.shape}")
    return operand(call, "out", out)


def export(context: Context, tensor: Tensor) -> Any:
    return context.device.export(tensor)


def deliver(context: Context, tensor: Tensor, like: Any) -> Any:
    """A result as a CuPy array if `like` is on the device, and otherwise as a NumPy array."""
    if isinstance(like, Tensor) or is_device_array(like):
        return export(context, tensor)
    return context.read(packed(context, tensor))


def fill(context: Context, out: Array, tensor: Tensor) -> None:
    if isinstance(out, np.ndarray):
        context.read(packed(context, tensor), out)
    else:
        copy(context, tensor, out)


@functools.cache
def _default_context(device: int) -> Context:
    return Context(GpuConfig(device_id=device), borrows=True)
