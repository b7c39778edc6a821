"""The part of CuPy that numbamm calls, over the PTX interpreter.

Streams are as lazy as CUDA allows: work runs only when something waits for it, so a missing wait
or a buffer that is reused too soon gives a wrong answer or a fault. test_stand_in.py holds the
signatures here to the real ones.
"""

import ctypes
import functools
import itertools
import math
import threading
import time
import weakref
from collections import deque
from types import ModuleType

import numpy as np

from numbamm.gpu.tensor import Tensor
from tests.ptx import Machine

_DEFAULT_SHARED_BYTES = 48 << 10
_UNIT = 512


class World:
    """The machine and the log of what it was asked to do."""

    def __init__(self):
        self.machine, self.lock = Machine(), threading.RLock()
        self.capabilities, self.capacity = [(8, 0), (9, 0), (7, 5)], 1 << 30
        self.pools, self.pinned = weakref.WeakSet(), weakref.WeakValueDictionary()
        self.streams, self.functions, self.log = {}, {}, deque(maxlen=10_000)

    def is_pinned(self, address):
        return any(0 <= address - start < len(data) for start, data in self.pinned.items())


class _Thread(threading.local):
    def __init__(self):
        self.devices, self.streams, self.stream = [0], [], None


world, _thread, _handles = World(), _Thread(), itertools.count()


class Device:
    def __init__(self, device=None):
        self.id = _thread.devices[-1] if device is None else device

    def __enter__(self):
        _thread.devices.append(self.id)
        return self

    def __exit__(self, *args):
        _thread.devices.pop()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._is_timed = not disable_timing

    def synchronize(self):
        self._stream.run_until(self._place)


def get_elapsed_time(start_event, end_event):
    assert start_event._is_timed
    assert end_event._is_timed
    return 1000 * (end_event._time - start_event._time)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self._is_isolated = next(_handles), non_blocking
        self._queue, self._done, self._captured = deque(), 0, None

    def __enter__(self):
        _thread.streams.append(self)
        return self.use()

    def __exit__(self, *args):
        assert _thread.streams.pop() is self
        _thread.stream = _thread.streams[-1] if _thread.streams else None

    def use(self):
        _thread.stream = self
        return self

    @property
    def done(self):
        return not self._queue

    def enqueue(self, work):
        if self._captured is not None:
            return self._captured.append(work)
        with world.lock:
            world.streams[self.ptr] = self
            for other in [NULL] if self.ptr else [s for s in [*world.streams.values()] if s.ptr]:
                if other._queue and not (other._is_isolated or self._is_isolated):
                    self._queue.append(other._event().synchronize)
            self._queue.append(work)

    def run_until(self, place):
        with world.lock:
            while self._done < place:
                self._done += 1
                self._queue.popleft()()

    def synchronize(self):
        assert self._captured is None
        world.log.append(("wait", self.ptr))
        self.record().synchronize()

    def record(self, event=None):
        event = event or Event()
        self.enqueue(lambda: setattr(event, "_time", time.perf_counter()))
        return self._event(event)

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def begin_capture(self, mode=None):
        assert self.ptr
        self._captured = []

    def end_capture(self):
        works, self._captured = self._captured, None
        return Graph(works)

    def _event(self, event=None):
        event = event or Event()
        event._stream, event._place = self, self._done + len(self._queue)
        return event


NULL = Stream()


def get_current_stream(device_id=-1):
    return _thread.stream or NULL


def finish():
    """Run what nothing waited for, so that its faults count against the test that asked for it."""
    streams, world.streams = [*world.streams.values()], {}
    try:
        for stream in streams:
            stream._event().synchronize()
    finally:
        for stream in streams:
            stream._done += len(stream._queue)
            stream._queue.clear()


class Graph:
    def __init__(self, works):
        self._works = works

    def launch(self, stream=None):
        world.log.append(("graph", len(self._works)))
        for work in self._works:
            get_current_stream().enqueue(work)


class _Block:
    """Once freed, it may be given out again on its stream: from there on, any use is a fault."""

    def __init__(self, pool, size, segment, start):
        self.ptr = world.machine.allocate(size) if size else 0
        self.device_id, self.is_managed = Device().id, pool._is_managed
        self._free = world.machine.free
        self._pool, self._segment, self._start = pool, segment, start
        self._stream = get_current_stream()

    def __del__(self):
        self._pool._used -= self._segment.taken.pop(self._start) - self._start
        if self.ptr:
            self._stream.enqueue(functools.partial(self._free, self.ptr))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def malloc_managed(size):
    raise NotImplementedError("only a pool's choice of allocator")


class _Segment:
    """What a pool took from the device at once. It serves one stream, and is split as needed."""

    def __init__(self, size):
        self.size, self.stream, self.taken = size, get_current_stream().ptr, {}

    def gaps(self):
        edges = [0, *itertools.chain(*sorted(self.taken.copy().items())), self.size]
        return [(end - start, start) for start, end in zip(edges[::2], edges[1::2], strict=True)]


class MemoryPool:
    """As in CuPy's, the best fit is split, and a segment that is partly in use can't be freed."""

    def __init__(self, allocator=None):
        self._is_managed, self._segments, self._used, self._limit = bool(allocator), [], 0, 0
        world.pools.add(self)

    def malloc(self, size):
        held = -(-size // _UNIT) * _UNIT
        with world.lock:
            segment, start = self._best_fit(held) if held else (_Segment(0), 0)
            segment.taken[start] = start + held
            self._used += held
            return MemoryPointer(_Block(self, size, segment, start), 0)

    def _best_fit(self, size):
        fits = [
            (length, segment, start)
            for segment in self._segments
            if segment.stream == get_current_stream().ptr and segment.size >= size
            for length, start in segment.gaps()
            if length >= size
        ]
        if fits:
            return min(fits, key=lambda fit: fit[0])[1:]
        if size > self._room():
            self.free_all_blocks()
        if size > self._room():
            raise MemoryError
        world.log.append(("malloc", size))
        self._segments.append(_Segment(size))
        return self._segments[-1], 0

    def _room(self):
        under_limit = (self._limit or math.inf) - self.total_bytes()
        return under_limit if self._is_managed else min(under_limit, memGetInfo()[0])

    def free_all_blocks(self, stream=None):
        self._segments = [segment for segment in self._segments if segment.taken]

    def set_limit(self, size=None, fraction=None):
        self._limit = size or 0

    def get_limit(self):
        return self._limit

    def used_bytes(self):
        return self._used

    def free_bytes(self):
        return self.total_bytes() - self._used

    def total_bytes(self):
        return sum(segment.size for segment in self._segments)


_default_pool = MemoryPool()


def get_default_memory_pool():
    return _default_pool


def alloc_pinned_memory(size):
    data = np.zeros(size, np.uint8)
    world.pinned[data.ctypes.data] = data
    return data


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self._tensor = tensor = Tensor(memptr, memptr.ptr, np.dtype(dtype), shape, strides)
        self.shape, self.dtype, self.strides = tensor.shape, tensor.dtype, tensor.strides
        self.ndim, self.size, self.nbytes = tensor.ndim, tensor.size, tensor.nbytes
        self.data, self.device = memptr, Device(memptr.device_id)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, key):
        return self._as(self._tensor[key])

    @property
    def T(self):
        return self._as(self._tensor.T)

    def transpose(self, *axes):
        return self._as(self._tensor.transpose(np.ravel(axes)))

    def reshape(self, *shape):
        return self._as(self._tensor.reshape(np.ravel(shape).tolist()))

    def set(self, arr, stream=None):
        assert (self._tensor.is_contiguous, arr.shape, arr.dtype) == (True, self.shape, self.dtype)
        data, address = arr.tobytes(), self.data.ptr
        get_current_stream().enqueue(lambda: world.machine.write(address, data))

    def get(self):
        get_current_stream().synchronize()
        if not self.size:
            return np.empty(self.shape, self.dtype)
        low, high = self._tensor._bounds()
        data = world.machine.read(low, high - low, checked=self._tensor.is_contiguous)
        return np.ndarray(self.shape, self.dtype, data, self.data.ptr - low, self.strides).copy()

    def _as(self, view):
        return ndarray(
            view.shape, view.dtype, self.data + (view.address - self.data.ptr), view.strides
        )


class Module:
    def load(self, cubin):
        self._kernel = world.machine.load(cubin.decode())  # the fixture leaves it as PTX

    def get_function(self, name):
        assert name == self._kernel.name
        return Function(self._kernel)


class Function:
    def __init__(self, kernel):
        self._kernel, self._device, self.ptr = kernel, Device().id, next(_handles)
        world.functions[self.ptr] = _DEFAULT_SHARED_BYTES

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        assert type(grid) is type(block) is tuple
        assert shared_mem <= world.functions[self.ptr]
        assert Device().id == self._device
        world.log.append(("launch", get_current_stream().ptr))
        get_current_stream().enqueue(lambda: self._kernel.launch(grid, block, shared_mem, args))


def funcSetAttribute(f, attribute, value):
    assert value <= getDeviceProperties(Device().id)["sharedMemPerBlockOptin"]
    world.functions[f] = value


def getDeviceCount():
    return len(world.capabilities)


def getDeviceProperties(device):
    major, minor = world.capabilities[device]
    return {
        "name": b"PTX interpreter",
        "major": major,
        "minor": minor,
        "multiProcessorCount": 2,
        "sharedMemPerBlockOptin": 163 << 10,
    }


def memGetInfo():
    return world.capacity - sum(pool.total_bytes() for pool in world.pools), world.capacity


def memcpyAsync(dst, src, size, kind, stream):
    """Pageable memory is read or written before this returns; pinned memory, in stream order."""
    machine, queue = world.machine, _stream_at(stream)
    to_device, from_device = (_is_on_device(address) for address in (dst, src))
    if to_device and from_device:
        return queue.enqueue(lambda: machine.copy(dst, src, size))
    assert queue._captured is None
    is_pinned = world.is_pinned(src if to_device else dst)
    world.log.append(("upload" if to_device else "download", stream, size, is_pinned))
    if to_device:
        early = None if is_pinned else ctypes.string_at(src, size)
        queue.enqueue(lambda: machine.write(dst, early or ctypes.string_at(src, size)))
    else:
        queue.enqueue(lambda: ctypes.memmove(dst, machine.read(src, size).tobytes(), size))
        if not is_pinned:
            queue.record().synchronize()


def memsetAsync(ptr, value, size, stream):
    _stream_at(stream).enqueue(lambda: world.machine.fill(ptr, value, size))


def _stream_at(pointer):
    assert pointer == get_current_stream().ptr
    return get_current_stream()


def _is_on_device(address):
    try:
        world.machine.read(address, 1, checked=False)
    except AssertionError:
        return False
    return True


def _namespace(*members, **others):
    module = ModuleType("stand_in")
    vars(module).update({member.__name__: member for member in members}, **others)
    return module


cupy = _namespace(
    ndarray,
    get_default_memory_pool,
    cuda=_namespace(
        *(Device, Event, MemoryPointer, MemoryPool, Module, Stream, Function, Graph),
        *(alloc_pinned_memory, get_current_stream, get_elapsed_time, malloc_managed),
        driver=_namespace(funcSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8),
        runtime=_namespace(
            *(getDeviceCount, getDeviceProperties, memGetInfo, memcpyAsync, memsetAsync),
            CUDARuntimeError=RuntimeError,
            memcpyDefault=4,
        ),
    ),
)
