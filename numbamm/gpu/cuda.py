"""The only module that calls CuPy, apart from the methods of the streams and pools it hands out."""

import contextlib
import functools
import importlib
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
Function: TypeAlias = Callable[[tuple[int, ...], Any], None]  # takes a grid and packed arguments

_INSTALL = 'pip install "numbamm[cuda13]", or "numbamm[cuda12]" for a CUDA 12 driver'
_OLDEST = 8, 0
_MOST_PARAMETERS = 64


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


def all_devices() -> list["CudaDevice"]:
    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(
            f"CUDA finds no GPU ({error}). Install an NVIDIA driver, and the extra that suits it:"
            f" {_INSTALL}"
        ) from None
    return [_device(cupy, number) for number in range(count)]


def open_device(number: int) -> "CudaDevice":
    devices = all_devices()
    if number >= len(devices):
        present = "; ".join(map(str, devices)) or "none"
        raise GpuUnavailableError(f"there is no GPU with device_id {number}. Present: {present}")
    if not devices[number].is_supported:
        raise GpuUnavailableError(f"GPU {devices[number]} is too old: numbamm needs 8.0 or later")
    return devices[number]


class CudaDevice:
    """One GPU. Most methods need it to be `selected`, and work on CuPy's current stream."""

    def __init__(self, cupy: Any, number: int) -> None:
        self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
        self._driver = cupy.cuda.driver
        self.current_stream: Callable[[], Stream] = cupy.cuda.get_current_stream
        self.array: Callable[..., Any] = cupy.ndarray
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

    def select(self) -> int | None:
        """Make this the thread's device, and give what `deselect` takes.

        They swap the driver's contexts: going back by `cudaSetDevice` would make one on GPU 0.
        """
        outer: int = self._driver.ctxGetCurrent()
        if outer == self._primary_context:
            return None
        is_other = outer or self._runtime.getDevice() != self.id
        self._driver.ctxSetCurrent(self._primary_context)
        return outer if is_other else None

    def deselect(self, outer: int | None) -> None:
        if outer is not None:
            self._driver.ctxSetCurrent(outer)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        outer = self.select()
        try:
            yield
        finally:
            self.deselect(outer)

    @functools.cached_property
    def _primary_context(self) -> int:
        with ThreadPoolExecutor(1) as thread:  # so that this one keeps its device
            thread.submit(self._runtime.setDevice, self.id).result()
            return int(thread.submit(self._driver.ctxGetCurrent).result())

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
        pointer = tensor.owner
        if tensor.address != pointer.ptr and tensor.size:
            pointer = pointer + (tensor.address - pointer.ptr)
        return self.array(tensor.shape, tensor.dtype, pointer, tensor.strides)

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

    def capture(self, work: Callable[[], object]) -> Any:
        """What `work` puts on the current stream, as a CuPy graph. None of it runs."""
        with self.using(stream := self.new_stream(isolated=True)):
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph

    def is_empty(self, graph: Any) -> bool:
        from cuda.bindings import driver  # CuPy has no call for this

        *_, nodes = driver.cuGraphGetNodes(graph.graph)
        return not nodes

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
        function, driver = module.get_function(ptx.entry), self._driver
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, attribute, ptx.shared_bytes)
        block = (kernel.program.threads, 1, 1, ptx.shared_bytes)
        current_stream = self.current_stream

        def launch(grid: tuple[int, ...], arguments: bytes) -> None:
            """CuPy's own call would convert each argument anew, at several times the cost."""
            _slots.bytes[: len(arguments)] = arguments
            driver.launchKernel(function.ptr, *grid, *block, current_stream().ptr, _slots.table, 0)

        return launch


class _Slots(threading.local):
    """Room for a launch's arguments, and the address of a table that points to each."""

    def __init__(self) -> None:
        values = np.zeros(_MOST_PARAMETERS, np.uint64)
        self._pointers = values.ctypes.data + 8 * np.arange(_MOST_PARAMETERS, dtype=np.uint64)
        self.bytes, self.table = values.data.cast("B"), self._pointers.ctypes.data


_slots = _Slots()
_device = functools.cache(CudaDevice)
