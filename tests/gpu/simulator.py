"""The calls that CuPy makes to CUDA's runtime and driver, answered by the PTX interpreter.

Streams are as lazy as CUDA allows: work runs only when something waits for it, so a missing wait
or a buffer that is reused too soon gives a wrong answer or a fault.
"""

import ctypes
import functools
import itertools
import sys
import threading
import time
from collections import deque

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.ptx import Machine
from tests.ptx.instruction import TYPES

from .interpose import interpose

CAPABILITIES = (8, 0), (9, 0), (7, 5)
_SHARED_BYTES, _DEFAULT_SHARED_BYTES = 163 << 10, 48 << 10
_OUT_OF_MEMORY, _NO_DEVICE, _NOT_READY = 2, 100, 600


class World:
    """The machine, and the log of what it was asked to do."""

    def __init__(self):
        self.machine, self.lock, self.log = Machine(), threading.RLock(), deque(maxlen=10_000)
        self.is_plugged_in, self.capacity, self.multiprocessors = False, 1 << 30, 2
        self.allocations, self.pinned = {}, {}  # by address
        self.contexts = set()  # the devices that have one
        self.busy = set()  # the streams that may have work

    def free_bytes(self):
        return self.capacity - sum([*self.allocations.values()])

    def is_pinned(self, address):
        return any(0 <= address - start < len(data) for start, data in [*self.pinned.items()])

    def is_on_device(self, address):
        return any(0 <= address - start < size for start, size in [*self.allocations.items()])

    def finish(self):
        """Run what nothing waited for, so that its faults count against the test that asked."""
        try:
            for stream in [*self.busy]:
                stream.mark()()
        finally:
            self.abandon()

    def abandon(self):
        while self.busy:
            stream = self.busy.pop()
            stream.done += len(stream.queue)
            stream.queue.clear()


class _Stream:
    def __init__(self, is_isolated, device):
        self.is_isolated, self.device = is_isolated, device
        self.queue, self.done, self.captured = deque(), 0, None

    def enqueue(self, work):
        if self.captured is not None:
            return self.captured.append(work)
        with world.lock:
            world.busy.add(self)
            for other in [*world.busy - {self}] if self is _LEGACY else [_LEGACY]:
                if other.queue and not (other.is_isolated or self.is_isolated):
                    self.queue.append(other.mark())
            self.queue.append(work)

    def mark(self):
        """A function that runs all that the stream now holds."""
        with world.lock:
            return functools.partial(self._run_until, self.done + len(self.queue))

    def _run_until(self, place):
        with world.lock:
            while self.done < place:
                self.done += 1
                self.queue.popleft()()


class _Event:
    def __init__(self, is_timed):
        self.is_timed, self.time, self.wait, self.is_done = is_timed, None, None, None


class _Function:
    def __init__(self, kernel):
        self.kernel, self.device, self.shared_bytes = kernel, getDevice(), _DEFAULT_SHARED_BYTES


class _Thread(threading.local):
    device = 0  # as the runtime remembers it
    context = 0  # the driver's: a device's number plus one, or none
    is_watched = False


world, _thread, _LEGACY = World(), _Thread(), _Stream(False, None)
_objects, _handles = {0: _LEGACY}, itertools.count(16)
_calls = {runtime: {}, driver: {}}


def install():
    assert "cupy" not in sys.modules, "CuPy has already bound its calls"
    for module, functions in _calls.items():
        interpose(module, functions)
    runtime.getDeviceCount = _count_if_plugged_in  # for Python's callers; pools ask as they die


def _replaces(module, *names):
    def register(function):
        _calls[module].update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


_runtime, _driver = _replaces(runtime), _replaces(driver)


def _handle(thing):
    _objects[handle := next(_handles)] = thing
    return handle


@_replaces(driver, "moduleUnload")
@_replaces(runtime, "streamDestroy", "eventDestroy", "graphDestroy", "graphExecDestroy")
def _destroy(handle):
    del _objects[handle]


# Devices


@_runtime
def getDeviceCount():
    return len(CAPABILITIES)


def _count_if_plugged_in():
    if not world.is_plugged_in:
        raise runtime.CUDARuntimeError(_NO_DEVICE)
    return len(CAPABILITIES)


@_runtime
def getDeviceProperties(device):
    major, minor = CAPABILITIES[device]
    return {
        "name": b"PTX interpreter",
        "major": major,
        "minor": minor,
        "multiProcessorCount": world.multiprocessors,
        "sharedMemPerBlockOptin": _SHARED_BYTES,
        "concurrentManagedAccess": 1,
    }


@_runtime
def getDevice():
    if not _thread.is_watched:
        _thread.is_watched = True
        _block_watcher().__enter__()
    return _thread.context - 1 if _thread.context else _thread.device


@_runtime
def setDevice(device):
    """Since CUDA 12, this makes a context."""
    world.contexts.add(device)
    _thread.device, _thread.context = device, device + 1


@_runtime
def _ensure_context():
    if not _thread.context:
        setDevice(_thread.device)


@_driver
def ctxGetCurrent():
    return _thread.context


@_driver
def ctxSetCurrent(context):
    _thread.context = context


# Memory


@functools.cache
def _block_watcher():
    """Only the bytes that a pool was asked for exist, from when it gives them until they return."""
    from cupy.cuda import MemoryHook, get_current_stream

    streams = {}

    class Watcher(MemoryHook):
        name = "simulator"

        def malloc_postprocess(self, *, size, mem_ptr, **_):
            if mem_ptr:
                streams[mem_ptr] = stream = _objects[get_current_stream().ptr]
                stream.enqueue(lambda: world.machine.map(mem_ptr, size))

        def free_preprocess(self, *, mem_ptr, mem_size, **_):
            streams.pop(mem_ptr).enqueue(lambda: world.machine.unmap(mem_ptr, mem_size))

    return Watcher()


@_runtime
def memGetInfo():
    _ensure_context()
    return max(world.free_bytes(), 0), world.capacity


@_runtime
def malloc(size):
    if size > world.free_bytes():
        raise runtime.CUDARuntimeError(_OUT_OF_MEMORY)
    return mallocManaged(size)


@_runtime
def mallocManaged(size):
    _ensure_context()
    world.log.append(("malloc", size))
    world.allocations[address := world.machine.reserve(size)] = size
    return address


@_runtime
def free(address):
    del world.allocations[address]


@_runtime
def hostAlloc(size, flags):
    data = np.zeros(size, np.uint8)
    world.pinned[data.ctypes.data] = data
    return data.ctypes.data


@_runtime
def freeHost(address):
    del world.pinned[address]


@_runtime
def memPrefetchAsync(address, size, device, stream):
    world.log.append(("prefetch", address, size, device))


@_runtime
def memcpyAsync(to, source, size, kind, handle):
    """The host's memory is read and written in stream order, as it may be even if pageable."""
    machine, stream = world.machine, _objects[handle]
    to_device, from_device = map(world.is_on_device, (to, source))
    if to_device and from_device:
        return stream.enqueue(lambda: machine.copy(to, source, size))
    assert stream.captured is None
    is_pinned = world.is_pinned(source if to_device else to)
    world.log.append(("upload" if to_device else "download", handle, size, is_pinned))
    if not to_device:
        stream.enqueue(lambda: ctypes.memmove(to, machine.read(source, size).tobytes(), size))
    elif kind == runtime.memcpyHostToDevice and not is_pinned:  # CuPy's `set` counts on staging
        stream.enqueue(functools.partial(machine.write, to, ctypes.string_at(source, size)))
    else:
        stream.enqueue(lambda: machine.write(to, ctypes.string_at(source, size)))


@_runtime
def memsetAsync(address, value, size, stream):
    _objects[stream].enqueue(lambda: world.machine.fill(address, value, size))


# Streams, events and graphs


@_runtime
def streamCreateWithPriority(flags, priority):
    _ensure_context()
    return _handle(_Stream(flags == runtime.streamNonBlocking, getDevice()))


@_runtime
def streamSynchronize(handle):
    stream = _objects[handle]
    assert stream.captured is None
    world.log.append(("wait", handle))
    stream.enqueue(lambda: None)
    stream.mark()()


@_runtime
def streamWaitEvent(stream, event):
    world.log.append(("follow", stream))
    _objects[stream].enqueue(_objects[event].wait)


@_runtime
def eventCreateWithFlags(flags):
    return _handle(_Event(not flags & runtime.eventDisableTiming))


@_runtime
def eventRecord(handle, stream):
    event, stream = _objects[handle], _objects[stream]
    stream.enqueue(lambda: setattr(event, "time", time.perf_counter()))
    place = stream.done + len(stream.queue)
    event.wait, event.is_done = stream.mark(), lambda: stream.done >= place


@_runtime
def eventQuery(event):
    return 0 if _objects[event].is_done() else _NOT_READY


@_runtime
def eventSynchronize(event):
    _objects[event].wait()


@_runtime
def eventElapsedTime(*handles):
    start, end = (_objects[handle] for handle in handles)
    assert start.is_timed
    assert end.is_timed
    return 1000 * (end.time - start.time)


@_runtime
def streamIsCapturing(stream):
    return _objects[stream].captured is not None


@_runtime
def streamBeginCapture(stream):
    _objects[stream].captured = []


@_runtime
def streamEndCapture(handle):
    works, _objects[handle].captured = _objects[handle].captured, None
    return _handle(works)


@_runtime
def graphInstantiate(graph):
    return _handle(_objects[graph])


def cuGraphGetNodes(graph):
    """As NVIDIA's own binding gives it: the status, no nodes, and their number."""
    return 0, [], len(_objects[graph])


@_runtime
def graphLaunch(graph, stream):
    world.log.append(("graph", len(_objects[graph])))
    for work in _objects[graph]:
        _objects[stream].enqueue(work)


# Kernels


@_driver
def moduleLoadData(image):
    return _handle(_Function(world.machine.load(image.decode())))  # the fixture leaves it as PTX


@_driver
def moduleGetFunction(module, name):
    assert name == _objects[module].kernel.name
    return module


@_driver
def funcSetAttribute(function, attribute, value):
    assert attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert value <= _SHARED_BYTES
    _objects[function].shared_bytes = value


@_driver
def launchKernel(handle, *rest):
    *extents, shared_bytes, stream, parameters, _ = rest
    function, kernel = _objects[handle], _objects[handle].kernel
    assert shared_bytes <= function.shared_bytes
    assert function.device == getDevice()
    assert _objects[stream].device in (None, function.device)
    places = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
    arguments = [
        np.frombuffer(ctypes.string_at(place, TYPES[kind].itemsize), TYPES[kind])[0]
        for place, kind in zip(places, kernel.parameters, strict=True)
    ]
    world.log.append(("launch", stream))
    grid, block = extents[:3], extents[3:]
    _objects[stream].enqueue(lambda: kernel.launch(grid, block, shared_bytes, arguments))
