"""Host arrays through the device, a batch of rows at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from .._arrays import native
from .context import Context
from .tensor import Tensor

Step: TypeAlias = Callable[[Tensor, Tensor], None]


class _Batch(NamedTuple):
    rows: slice
    result: Tensor
    done: Any  # an event


def map_rows(context: Context, step: Step, x: Any, out: Any) -> None:
    """Fill `out` by `step(rows of x, rows of out)`, on contiguous tensors.

    Both are such tensors already, or both are on the host. They don't overlap.
    """
    if isinstance(x, Tensor):
        return step(x, out)
    config, rows = context.config, min(context.config.batch_size, len(x))
    if config.dynamic_batching and rows > 1:
        row_bytes = sum(math.prod(array.shape[1:]) * array.itemsize for array in (x, out))
        in_flight = 2 if context.copy_stream else 1
        rows = max(1, min(rows, context.free_bytes() // max(in_flight * row_bytes, 1)))
    pipeline = _Pipeline(context, step, x, out)
    while pipeline.finished < len(x):
        try:
            pipeline.run(rows)
        except MemoryError:
            if rows == 1 or not config.dynamic_batching:
                raise
            rows //= 2


class _Pipeline:
    """While one batch is computed, the last one's result and the next one's rows are copied."""

    def __init__(self, context: Context, step: Step, x: NDArray[Any], out: NDArray[Any]) -> None:
        self._context, self._step, self._x, self._out = context, step, x, out
        self.finished = 0

    def run(self, rows: int) -> None:
        context, starts = self._context, range(self.finished, len(self._x), rows)
        computing = context.cuda.current_stream()
        copying = context.copy_stream if len(starts) > 1 else None
        buffers = [
            [
                context.empty((rows, *array.shape[1:]), native(array.dtype))
                for array in (self._x, self._out)
            ]
            for _ in range(2 if copying else 1)
        ]
        if copying:
            context.follow(copying, computing)  # the buffers' last owners may still be running
        waiting: list[_Batch] = []
        for number, start in enumerate(starts):
            chosen = slice(start, min(start + rows, len(self._x)))
            x, result = (buffer[: chosen.stop - start] for buffer in buffers[number % len(buffers)])
            with context.cuda.using(copying):
                context.write(x, self._x[chosen])
            if copying:
                context.follow(computing, copying)
            self._step(x, result)
            waiting.append(_Batch(chosen, result, copying and context.cuda.mark(computing)))
            if len(waiting) == len(buffers):
                self._collect(waiting.pop(0), copying)
        for batch in waiting:
            self._collect(batch, copying)

    def _collect(self, batch: _Batch, copying: Any) -> None:
        with self._context.cuda.using(copying):
            if copying:
                copying.wait_event(batch.done)
            self._context.read(batch.result, self._out[batch.rows])
        self.finished = batch.rows.stop
