"""Bytes between the host and the device. When a call returns, the host's side is finished with."""

import threading
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .cuda import CudaDevice

Bytes: TypeAlias = NDArray[np.uint8]

_SMALL_BYTES = 1 << 16
STAGE_BYTES = 1 << 22


class Direct:
    """Straight from and to the array's own memory. Small uploads are staged, so as not to wait."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def upload(self, address: int, data: Bytes) -> None:
        if len(data) > _SMALL_BYTES:
            self._device.copy(address, data.ctypes.data, len(data))
            self._device.current_stream().synchronize()
        else:
            stage = _Stage(self._device, len(data))
            stage.data[:] = data
            stage.start_copy(address, stage.data.ctypes.data, len(data))

    def download(self, data: Bytes, address: int) -> None:
        self._device.copy(data.ctypes.data, address, len(data))
        self._device.current_stream().synchronize()


class _Stage:
    """A page-locked buffer."""

    def __init__(self, device: CudaDevice, count: int) -> None:
        self._busy_until: Any = None
        self._device, self.data = device, device.pinned_bytes(count)

    def start_copy(self, to: int, source: int, count: int) -> None:
        self._device.copy(to, source, count)
        self._busy_until = self._device.keep_while_in_use(self.data)

    def wait(self) -> None:
        if self._busy_until:
            self._busy_until.synchronize()


class Staged:
    """Through two page-locked buffers: the host works on one while the other is on the bus."""

    def __init__(self, device: CudaDevice) -> None:
        self._stages = [_Stage(device, STAGE_BYTES) for _ in range(2)]
        self._lock = threading.Lock()

    def upload(self, address: int, data: Bytes) -> None:
        with self._lock:
            for start in range(0, len(data), STAGE_BYTES):
                stage, piece = self._next_stage(), data[start : start + STAGE_BYTES]
                stage.data[: len(piece)] = piece
                stage.start_copy(address + start, stage.data.ctypes.data, len(piece))

    def download(self, data: Bytes, address: int) -> None:
        with self._lock:
            arriving = data[:0]
            for start in range(0, len(data) + STAGE_BYTES, STAGE_BYTES):
                stage, piece = self._next_stage(), data[start : start + STAGE_BYTES]
                if len(piece):
                    stage.start_copy(stage.data.ctypes.data, address + start, len(piece))
                earlier = self._stages[1]
                earlier.wait()
                arriving[:], arriving = earlier.data[: len(arriving)], piece

    def _next_stage(self) -> _Stage:
        self._stages.reverse()
        self._stages[0].wait()
        return self._stages[0]
