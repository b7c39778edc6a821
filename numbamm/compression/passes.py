"""A step's passes over a dense gradient, on the host or on a GPU. Both give the same bits.

`select` gives the top k of the gradient plus its memory; if any of those is not finite, nor is one
of these. `prepare_commit` then does all that can fail, and gives what changes the memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.selection.keys import key_rule
from ..cpu.selection.rows import from_words, select_rows
from ..cpu.selection.sources import Carry
from ..cpu.selection.sparse import commit
from ..gpu.context import Context
from ..gpu.copying import packed
from ..gpu.selection import axes, feedback
from ..gpu.tensor import Tensor
from ..ops.arguments import native
from .state import Memory


class HostPasses:
    def __init__(self, gradient: Any, memory: Memory, momentum: float) -> None:
        self._flat = np.ascontiguousarray(gradient, native(gradient.dtype)).reshape(-1)
        self._carry = Carry(memory.residual, memory.velocity, momentum)

    def whole(self) -> NDArray[Any]:
        return self._flat.copy()

    def select(self, k: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
        dtype = (self._flat if self._carry.residual is None else self._carry.residual).dtype
        rule = key_rule(dtype, "magnitude", nan_first=True)
        words, indices = select_rows(self._flat, k, rule, False, self._carry)
        self._indices = indices.reshape(-1)
        return self._indices, from_words(words, dtype).reshape(-1)

    def prepare_commit(self, unsent: NDArray[Any] | None) -> Callable[[], None]:
        return lambda: commit(self._flat, self._carry, self._indices, unsent)


class GpuPasses:
    def __init__(
        self, context: Context, gradient: NDArray[Any] | Tensor, memory: Memory, momentum: float
    ) -> None:
        self._context = context
        self._carry = feedback.Carry(memory.residual, memory.velocity, momentum)
        with context:
            self._flat = packed(context, context.tensor(gradient)).reshape((gradient.size,))

    def whole(self) -> NDArray[Any]:
        with self._context as context:
            return context.read(self._flat)

    def select(self, k: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
        with self._context as context:
            sums = self._flat
            if self._carry.residual is not None:
                sums = feedback.totals(context, self._flat, self._carry)
            values, self._indices = axes.select_along(
                context, sums, k, None, "magnitude", False, nan_first=True
            )
            return context.read(self._indices), context.read(values)

    def prepare_commit(self, unsent: NDArray[Any] | None) -> Callable[[], None]:
        with self._context as context:
            left = None if unsent is None else context.tensor(unsent)

        def apply() -> None:
            with context:
                feedback.commit(context, self._flat, self._carry, self._indices, left)

        return apply
