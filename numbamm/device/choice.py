"""Which device a call runs on. The GPU's kernels are imported only once one is asked for."""

import functools
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cpu.device import CpuDevice
from ..gpu.config import GpuConfig, MemoryStats
from ..gpu.tensor import Tensor, adopt, is_device_array
from .protocol import Device

if TYPE_CHECKING:
    from ..gpu.cuda import CudaDevice
    from ..gpu.device import GpuDevice

__all__ = ["GpuConfig", "MemoryStats", "is_device_array"]

CPU: Device = CpuDevice()
# The open `with Gpu` blocks of each thread that has any. The CPU's path only asks if it is empty.
blocks: dict[int, list["GpuDevice"]] = {}
_ON_HOST = frozenset({np.ndarray, type(None)})


def device_for(call: str, *operands: Any, resident: Any = None) -> Device:
    """This thread's `with Gpu` block, or else where the operands lie.

    `resident` is one of our own objects, with a `_device_id`.
    """
    if not blocks and (resident is None or resident._device_id is None):
        for value in operands:
            if type(value) not in _ON_HOST:
                break
        else:
            return CPU
    numbers = {gpu_of(value) for value in (resident, *operands)} - {None}
    device = blocks[thread][-1] if (thread := threading.get_ident()) in blocks else None
    if device:
        numbers.add(device.id)
    if len(numbers) > 1:
        raise ValueError(
            f"{call}: the arrays, and the Gpu if one is in use, must share one device, got GPUs"
            f" {' and '.join(sorted(map(str, numbers)))}"
        )
    return device or (_default_gpu(*numbers) if numbers else CPU)


def all_devices() -> list["CudaDevice"]:
    from ..gpu import cuda

    return cuda.all_devices()


def open_gpu(config: GpuConfig, *, borrows: bool = False) -> "GpuDevice":
    from ..gpu.device import GpuDevice

    return GpuDevice(config, borrows=borrows)


def open_block(device: "GpuDevice") -> None:
    device.__enter__()
    blocks.setdefault(threading.get_ident(), []).append(device)


def close_block() -> None:
    thread = threading.get_ident()
    device = blocks[thread].pop()
    if not blocks[thread]:
        del blocks[thread]
    device.__exit__()
    device.publish()


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that holds a value, or None."""
    if isinstance(value, Tensor):
        return int(value.owner.device_id) if value.size else None
    if is_device_array(value):
        return int(value.data.device_id) if value.size else int(value.device.id)
    return getattr(value, "_device_id", None)


def as_buffer(value: Any) -> Tensor | None:
    """An array in a GPU's memory as a buffer, and None for anything else."""
    if isinstance(value, Tensor):
        return value
    return adopt(value) if is_device_array(value) else None


def can_fill(out: Any, *inputs: Any) -> bool:
    """Whether `out` lies where the first input does, and overlaps none of them."""
    if isinstance(out, Tensor):
        overlaps = any(isinstance(x, Tensor) and out.may_overlap(x) for x in inputs)
        return isinstance(inputs[0], Tensor) and not overlaps
    overlaps = any(isinstance(x, np.ndarray) and np.may_share_memory(out, x) for x in inputs)
    return isinstance(inputs[0], np.ndarray) and not overlaps


def on_host(value: Any) -> Any:
    """A copy of a user's device array, and anything else as it is."""
    if not is_device_array(value):
        return value
    refuse_in_recording("read a device array, such as indices, on the host")
    return value.get()


def refuse_in_recording(what: str) -> None:
    """For what a replay of `Gpu.record` would skip, or do with stale values."""
    if any(device.is_recording for device in blocks.get(threading.get_ident(), ())):
        raise ValueError(f"a recorded step can't {what}")


@functools.cache
def _default_gpu(number: int) -> Device:
    return open_gpu(GpuConfig(device_id=number), borrows=True)
