"""The only module that calls CuPy, apart from the methods of the streams and pools it hands out."""

import contextlib
import functools
import importlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import GpuUnavailableError
from . import compiler
from .kernel import Kernel
from .tensor import Tensor

Stream: TypeAlias = Any
Function: TypeAlias = Callable[..., None]  # takes the grid, the block and the arguments

_INSTALL = 'pip install "numbamm[cuda13]", or "numbamm[cuda12]" for a CUDA 12 driver'
_OLDEST = 8, 0


def import_cupy() -> Any:
    try:
        metadata.version("numba-cuda")
        return importlib.import_module("cupy")
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise GpuUnavailableError(
            f"the GPU needs CuPy and numba-cuda: {_INSTALL} ({cause})"
        ) from None
    except OSError as error:  # it makes a folder in the user's home when it is imported
        raise GpuUnavailableError(f"CuPy can't start ({error}): set CUPY_CACHE_DIR") from None


def is_device_array(value: Any) -> bool:
    """If CuPy isn't loaded, nothing is one of its arrays."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def adopt(array: Any) -> Tensor:
    return Tensor(array.data, array.data.ptr, array.dtype, array.shape, array.strides)


def all_devices() -> list["Device"]:
    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(
            f"CUDA finds no GPU ({error}). Install an NVIDIA driver, and the extra that suits it:"
            f" {_INSTALL}"
        ) from None
    return [_device(cupy, number) for number in range(count)]


def open_device(number: int) -> "Device":
    devices = all_devices()
    if number >= len(devices):
        present = "; ".join(map(str, devices)) or "none"
        raise GpuUnavailableError(f"there is no GPU with device_id {number}. Present: {present}")
    if not devices[number].is_supported:
        raise GpuUnavailableError(f"GPU {devices[number]} is too old: numbamm needs 8.0 or later")
    return devices[number]


class Device:
    """One GPU. Most methods need it to be `selected`, and work on CuPy's current stream."""

    def __init__(self, cupy: Any, number: int) -> None:
        self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
        properties = self._runtime.getDeviceProperties(number)
        self.id = number
        self.name: str = properties["name"].decode()
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self._can_prefetch = bool(properties["concurrentManagedAccess"])
        self.is_supported = self.capability >= _OLDEST
        self._in_use, self._lock = deque[tuple[Any, object]](), threading.Lock()
        self.function = functools.cache(self._load)

    def __str__(self) -> str:
        return "{}: {} (compute capability {}.{})".format(self.id, self.name, *self.capability)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the thread's device for a while.

        It swaps the driver's contexts: returning by `cudaSetDevice` would make one on GPU 0.
        """
        driver = self._cuda.driver
        outer = driver.ctxGetCurrent()
        is_other = self._runtime.getDevice() != self.id
        if is_other:
            driver.ctxSetCurrent(self._primary_context)
        try:
            yield
        finally:
            if is_other:
                driver.ctxSetCurrent(outer)

    @functools.cached_property
    def _primary_context(self) -> int:
        with ThreadPoolExecutor(1) as thread:  # so that this one keeps its device
            thread.submit(self._runtime.setDevice, self.id).result()
            return int(thread.submit(self._cuda.driver.ctxGetCurrent).result())

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def new_pool(self, *, managed: bool) -> Any:
        return self._cuda.MemoryPool(self._malloc_managed if managed else None)

    def _malloc_managed(self, count: int) -> Any:
        """Its pages are moved here at once, or else the first kernel would fault on each."""
        pointer = self._cuda.malloc_managed(count)
        if self._can_prefetch:
            pointer.mem.prefetch(self.current_stream())
        return pointer

    def malloc(self, count: int) -> Any:
        """From the allocator that CuPy's user chose."""
        return self._cuda.alloc(count)

    def default_pool(self) -> Any:
        return self._cupy.get_default_memory_pool()

    def pinned_bytes(self, count: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._cuda.alloc_pinned_memory(count), np.uint8, count)

    def export(self, tensor: Tensor) -> Any:
        pointer = tensor.owner + (tensor.address - tensor.owner.ptr if tensor.size else 0)
        return self._cupy.ndarray(tensor.shape, tensor.dtype, pointer, tensor.strides)

    def current_stream(self) -> Stream:
        return self._cuda.get_current_stream()

    def new_stream(self, *, isolated: bool) -> Stream:
        """Unless it is isolated, CUDA keeps it in order with the default stream."""
        return self._cuda.Stream(non_blocking=isolated)

    @contextlib.contextmanager
    def using(self, stream: Stream | None) -> Iterator[None]:
        """Make a stream, if there is one, the current one for a while."""
        if stream is None:
            yield
            return
        outer = self.current_stream()
        try:
            with stream:
                yield
        finally:
            outer.use()  # CuPy returns to the last `with`, and forgets a stream chosen by `use`

    def mark(self, stream: Stream) -> Any:
        """An event that happens once all that a stream now holds is done."""
        return stream.record(self._cuda.Event(disable_timing=True))

    def keep_while_in_use(self, buffer: object) -> Any:
        """Hold a host buffer until the stream's work so far is done. Gives an event for that."""
        event = self.mark(self.current_stream())
        with self._lock:
            while self._in_use and self._in_use[0][0].done:
                self._in_use.popleft()
            self._in_use.append((event, buffer))
        return event

    def copy(self, to: int, source: int, count: int) -> None:
        """Between any two addresses, of the host or the device."""
        kind = self._runtime.memcpyDefault
        self._runtime.memcpyAsync(to, source, count, kind, self.current_stream().ptr)

    def clear(self, address: int, count: int) -> None:
        self._runtime.memsetAsync(address, 0, count, self.current_stream().ptr)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """What `work` launches, as a graph. It must not allocate, load a kernel or wait."""
        with self.using(stream := self.new_stream(isolated=True)):
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        launch: Callable[[], None] = graph.launch
        return launch

    def seconds(self, work: Callable[[], None]) -> float:
        """How long the device takes over what `work` launches."""
        stream = self.current_stream()
        start = stream.record()
        work()
        end = stream.record()
        end.synchronize()
        return float(self._cuda.get_elapsed_time(start, end)) / 1000

    def _load(self, kernel: Kernel) -> Function:
        ptx, module = compiler.to_ptx(kernel, self.capability), self._cuda.Module()
        module.load(compiler.to_cubin(kernel, self.capability))
        function, driver = module.get_function(ptx.entry), self._cuda.driver
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, attribute, ptx.shared_bytes)
        return functools.partial(function, shared_mem=ptx.shared_bytes)


_device = functools.cache(Device)
