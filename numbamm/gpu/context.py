"""All that kernels' drivers need of a GPU: memory, transfers and launches, under one config."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._arrays import FLOAT32, native
from .config import GpuConfig, GraphOptimizationLevel, MemoryStrategy
from .cuda import Stream, open_device
from .kernel import Kernel
from .pool import Pool
from .tensor import Tensor
from .transfers import Direct, Staged

_LONGEST_GRID, _WIDEST_GRID = (1 << 31) - 1, 65535  # on its first axis, and on the others


class _Work(NamedTuple):
    """Something to put on the current stream, and the tensors that it touches."""

    enqueue: functools.partial[None]
    touches: Sequence[Any]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.outers: list[tuple[int | None, Stream, Stream]] = []  # for each open `with`
        self.set_aside: Stream = None  # the real stream, while a decoy is current
        self.recording: list[_Work] | None = None
        # The temporaries that a program's steps share, and how many the current step has taken.
        self.scratch: list[Any] | None = None
        self.taken = 0


class Context:
    """Its methods are for use inside `with context`, which selects the device and the stream."""

    def __init__(self, config: GpuConfig, *, borrows: bool = False) -> None:
        """One that `borrows` works on CuPy's current stream, with CuPy's current allocator."""
        self.config, self.cuda = config, open_device(config.device_id)
        self.id: int | None = self.cuda.id
        self.fuses = config.graph_optimization >= GraphOptimizationLevel.BASIC
        self._thread = _ThreadState()
        with self.cuda.selected():
            has_streams = config.enable_async and not borrows
            self._stream = self.cuda.new_stream(isolated=False) if has_streams else None
            self.copy_stream = self.cuda.new_stream(isolated=True) if has_streams else None
            is_pinned = config.memory_strategy is MemoryStrategy.PINNED
            self._transfers = Staged(self.cuda) if is_pinned else Direct(self.cuda)
            with self.cuda.using(self._stream):  # a pool's free blocks belong to a stream
                self.pool = Pool(self.cuda, config, borrows=borrows)
        weakref.finalize(self, self.pool.release).atexit = False

    def __enter__(self) -> Self:
        cuda, thread = self.cuda, self._thread
        selected, stream = cuda.select(), thread.set_aside or self._stream
        outer = cuda.current_stream()
        if stream is None or outer is stream:
            thread.outers.append((selected, None, outer))
            return self
        try:
            self._hand_over(outer, outer, stream)
            stream.__enter__()
        except BaseException:
            cuda.deselect(selected)
            raise
        thread.outers.append((selected, stream, outer))
        return self

    def __exit__(self, *_error: object) -> None:
        selected, stream, outer = self._thread.outers.pop()
        try:
            if stream is not None:
                stream.__exit__()
                outer.use()  # CuPy returns to the last `with`, and forgets a stream chosen by `use`
                self._hand_over(outer, stream, outer)
            elif not self.config.enable_async:
                outer.synchronize()
            self.pool.after_call()
        finally:
            self.cuda.deselect(selected)

    def _hand_over(self, outer: Stream, leader: Stream, follower: Stream) -> None:
        if outer.ptr and not self._thread.set_aside:  # CUDA orders the default stream by itself
            self.follow(follower, leader)

    def publish(self) -> None:
        """Outside `with`: have streams that follow the default one, as other Gpus' do, follow ours.

        That holds up the whole device, so it is only for work on arrays that the user has.
        """
        with self.cuda.selected():
            if self._stream is not None and not (outer := self.cuda.current_stream()).ptr:
                self.follow(outer, self._stream)

    @property
    def is_recording(self) -> bool:
        return self._thread.recording is not None

    def follow(self, stream: Stream, leader: Stream) -> None:
        """Have a stream's later work wait for all that another now holds."""
        stream.wait_event(self.cuda.mark(leader))

    def free_bytes(self) -> int:
        return self.pool.free_bytes()

    def empty(self, shape: Sequence[int] | int, dtype: DTypeLike) -> Tensor:
        shape, dtype = [shape] if isinstance(shape, int) else shape, np.dtype(dtype)
        memory = self.pool.allocate(math.prod(shape) * dtype.itemsize)
        return Tensor(memory, memory.ptr, dtype, shape)

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """`empty`, for what kernels write and have finished with by the end of a plan."""
        blocks, place = self._thread.scratch, self._thread.taken
        if blocks is None:
            return self.empty(shape, dtype)
        self._thread.taken += 1
        if (
            place == len(blocks)
            or blocks[place].nbytes < math.prod(shape) * np.dtype(dtype).itemsize
        ):
            blocks[place : place + 1] = [self.empty(shape, dtype)]
        return Tensor(blocks[place].owner, blocks[place].address, np.dtype(dtype), shape)

    def recycle_scratch(self) -> None:
        """While recording: let the next plan have the temporaries of the earlier ones."""
        self._thread.scratch, self._thread.taken = self._thread.scratch or [], 0

    def zeros(self, shape: Sequence[int] | int, dtype: DTypeLike = FLOAT32) -> Tensor:
        tensor = self.empty(shape, dtype)
        if tensor.size:
            self._do(functools.partial(self.cuda.clear, tensor.address, tensor.nbytes), [tensor])
        return tensor

    def copy_bytes(self, source: Tensor, out: Tensor) -> None:
        work = functools.partial(self.cuda.copy, out.address, source.address, out.nbytes)
        self._do(work, [source, out])

    def tensor(self, array: NDArray[Any] | Tensor) -> Tensor:
        """A tensor as it is, or a contiguous copy of a host array."""
        if isinstance(array, Tensor):
            return array
        tensor = self.empty(array.shape, native(array.dtype))
        self.write(tensor, array)
        return tensor

    def write(self, tensor: Tensor, array: NDArray[Any]) -> None:
        """Fill a contiguous tensor. This is done at once, and is no part of any recording."""
        assert tensor.is_contiguous
        assert tensor.size == array.size
        if tensor.size:
            data = np.ascontiguousarray(array, tensor.dtype)
            self._transfers.upload(tensor.address, data.reshape(-1).view(np.uint8))

    def read(self, tensor: Tensor, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """A contiguous tensor's values, once all earlier work is done."""
        assert tensor.is_contiguous
        if self.is_recording:
            raise ValueError("a recorded step can't give a result to the host: use device arrays")
        fits = out is not None and out.flags.c_contiguous and out.dtype == tensor.dtype
        array = out if out is not None and fits else np.empty(tensor.shape, tensor.dtype)
        if tensor.size:
            self._transfers.download(np.asarray(array).reshape(-1).view(np.uint8), tensor.address)
        if out is not None and not fits:
            np.copyto(out, array, casting="unsafe")
        return array if out is None else out

    def launch(self, kernel: Kernel, grid: Sequence[int] | int, *arguments: Any) -> None:
        """A pointer is a tensor, an address or None. CuPy checks nothing, so this does."""
        blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 in blocks:
            return
        if blocks[0] > _LONGEST_GRID or blocks[1] > _WIDEST_GRID or blocks[2] > _WIDEST_GRID:
            raise ValueError(
                f"the arrays are too large for {kernel}: it would need {blocks} blocks"
            )
        launch, packed = self.cuda.function(kernel), kernel.pack(arguments)
        if self._thread.recording is None:
            launch(blocks, packed)
        else:
            self._do(functools.partial(launch, blocks, packed), arguments)

    def list_work(self, step: Callable[[], object]) -> list[_Work]:
        """What `step` would have the device do. None of it is done."""
        outer, works = self._thread.recording, list[_Work]()
        self._thread.recording = works
        try:
            step()
        finally:
            self._thread.recording, self._thread.scratch = outer, None
        return works

    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        """A function that has the device do what `step` would."""
        with self:
            works = self.list_work(step)

            def one_by_one() -> None:
                for work in works:
                    work.enqueue()

            as_graph = self.config.graph_optimization >= GraphOptimizationLevel.EXTENDED
            at_once = self.cuda.capture(one_by_one).launch if as_graph and works else one_by_one

        def replay() -> None:
            with self:
                self._do(functools.partial(one_by_one if self.is_recording else at_once), works)

        return replay

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Do work at once, even while a step is being recorded."""
        recording, self._thread.recording = self._thread.recording, None
        try:
            yield
        finally:
            self._thread.recording = recording

    def refusing_others(self, step: Callable[[], object]) -> None:
        """Run a user's step while recording. Anyone else's work is caught on a decoy stream."""
        outer = self._thread.set_aside
        self._thread.set_aside = self.cuda.current_stream()
        try:
            is_clean = self.cuda.is_empty(self.cuda.capture(step))
        finally:
            self._thread.set_aside = outer
        if not is_clean:
            raise ValueError(
                "a recorded step can't make CuPy's calls: a replay would leave them out"
            )

    def _do(self, enqueue: functools.partial[None], touches: Sequence[Any]) -> None:
        if self._thread.recording is None:
            enqueue()
        else:
            self._thread.recording.append(_Work(enqueue, touches))
