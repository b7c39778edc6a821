"""`Gpu`: a device with its settings, memory and streams."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import REAL_DTYPES, native
from .._errors import GpuUnavailableError
from ..device import choice
from ..device.choice import GpuConfig, MemoryStats, all_devices
from ..device.protocol import Device
from .arguments import as_dtype, operand
from .array import QuantizedArray


def gpu_available() -> bool:
    """Whether there is a GPU that numbamm can use, with the packages for it.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.gpu_available() in (True, False)
    True
    """
    try:
        return any(device.is_supported for device in all_devices())
    except GpuUnavailableError:
        return False


class Gpu:
    """A GPU. Inside `with gpu:`, this thread's calls run on it, even for host arrays.

    A result lives where the call's first array does: a NumPy array gives a NumPy array, and a
    CuPy array a CuPy array. The block can be entered again, and arrays outlive it.

    Parameters
    ----------
    config : GpuConfig, optional

    Raises
    ------
    GpuUnavailableError
        If the device, its driver or a package is missing. The message says what to install.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> x = np.ones((2, 8), np.float16)
    >>> with nmm.Gpu(nmm.GpuConfig(memory_pool_size=1 << 20)) as gpu:  # doctest: +SKIP
    ...     y = nmm.matmul(gpu.asarray(x), x.T)
    >>> y.get()  # doctest: +SKIP
    array([[8., 8.],
           [8., 8.]], dtype=float16)
    """

    __module__ = "numbamm"

    def __init__(self, config: GpuConfig | None = None) -> None:
        if not isinstance(config, GpuConfig | None):
            raise TypeError(f"Gpu: config must be a GpuConfig, got {type(config).__name__}")
        self._device = choice.open_gpu(config or GpuConfig())

    @property
    def config(self) -> GpuConfig:
        return self._device.config

    def __enter__(self) -> Self:
        choice.open_block(self._device)
        return self

    def __exit__(self, *_error: object) -> None:
        choice.close_block()

    def asarray(self, a: Any, dtype: DTypeLike | None = None) -> Any:
        """An array as a CuPy array, or a `QuantizedArray` as one that is held on this GPU.

        What is there already, in the right dtype, is not copied.
        """
        with self:
            device = choice.device_for("asarray", a)
            if isinstance(a, QuantizedArray):
                if dtype is not None:
                    raise TypeError("asarray: a QuantizedArray takes no dtype; use dequantize")
                return a._to(device)
            array = operand("asarray", "a", a)
            wanted = native(array.dtype if dtype is None else as_dtype("asarray", "dtype", dtype))
            for kind in array.dtype, wanted:
                if native(kind) not in REAL_DTYPES:
                    raise TypeError(f"asarray: the GPU takes real numbers and bools, got {kind}")
            if array.dtype == wanted and not isinstance(array, np.ndarray):
                return a
            buffer = device.put(array, wanted)
            return device.deliver(buffer, buffer)

    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        """A function that repeats the kernels of `step`, without the cost of calling them.

        `step` is called once, and its kernels are listed instead of run. Anything but numbamm's
        calls that leave their results on the device is a ValueError. Each replay reads the same
        device arrays and writes the same results; numbers and host arrays are copied now. From
        `GraphOptimizationLevel.EXTENDED` up, a replay is one CUDA graph.
        """
        if not callable(step):
            raise TypeError(f"record: step must be callable, got {type(step).__name__}")
        with self:
            device = self._device
            replay = device.record(lambda: device.refusing_others(step))

        def replay_in_order() -> None:
            replay()
            device.publish()

        return replay_in_order

    def synchronize(self) -> None:
        """Wait until the device has done all that this `Gpu` was asked to."""
        with self._device as device:
            device.cuda.current_stream().synchronize()

    def memory_stats(self) -> MemoryStats:
        """The pool's bytes, as a named tuple of `used`, `reserved`, `peak` and `limit`."""
        with self._device as device:
            device.pool.after_call()
            return device.pool.stats()

    def __repr__(self) -> str:
        return f"<Gpu {self._device.cuda}>"


def device_of(call: str, gpu: Any) -> Device:
    """For a model's `gpu` argument."""
    if not isinstance(gpu, Gpu | None):
        raise TypeError(f"{call}: gpu must be a Gpu or None, got {type(gpu).__name__}")
    return choice.CPU if gpu is None else gpu._device


def describe_gpus() -> str:
    try:
        devices = all_devices()
    except GpuUnavailableError as error:
        return f"none: {error}"
    return "; ".join(f"{d}{'' if d.is_supported else ', too old'}" for d in devices) or "none"
