"""Which rows of x go to which expert."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arguments import as_array, as_float_array, native

_Rows: TypeAlias = slice | NDArray[np.intp]


def as_indices(call: str, name: str, value: ArrayLike, count: int) -> NDArray[np.intp]:
    """Integers below `count`. A negative one usually marks padding, so it must not wrap around."""
    indices = as_array(call, name, value)
    if indices.size:  # an empty list has no dtype of its own
        if indices.dtype.kind not in "iu":
            raise TypeError(f"{call}: {name} must hold integers, got {indices.dtype}")
        outside = (indices < 0) | (indices >= count)
        if np.count_nonzero(outside):
            place = np.unravel_index(outside.argmax(), indices.shape)
            where = f"[{', '.join(map(str, place))}]" if place else ""
            raise ValueError(
                f"{call}: {name}{where} is {indices[place]}, but must be at least 0"
                f" and less than {count}"
            )
    return indices.astype(np.intp, copy=False)


def check_routes(
    call: str, x: tuple[int, ...], indices: ArrayLike, weights: tuple[int, ...]
) -> tuple[NDArray[np.intp], int]:
    """For these shapes of x and the weights: the indices, and how many slots share a row of x."""
    experts, _, columns = weights
    indices = as_indices(call, "indices", indices, experts)
    if not indices.ndim:
        raise ValueError(f"{call}: indices must have shape (..., S), got a scalar")
    tokens, slots = indices.shape[:-1], indices.shape[-1]
    allowed = (*tokens, columns), (*tokens, 1, columns), (*tokens, slots, columns)
    if x not in allowed:
        raise ValueError(
            f"{call}: x must have shape {' or '.join(map(str, dict.fromkeys(allowed)))} for"
            f" weights of shape {weights} and indices of shape {indices.shape}, got {x}"
        )
    return indices, 1 if x == allowed[-1] else slots


class Routes:
    """The slots of `indices`, grouped by expert, for weights of shape (E, N, K)."""

    def __init__(
        self, call: str, x: ArrayLike, indices: ArrayLike, weights: tuple[int, ...]
    ) -> None:
        _, width, columns = weights
        x = as_float_array(call, "x", x)
        indices, self._slots_per_row = check_routes(call, x.shape, indices, weights)
        self.shape, self.dtype = (*indices.shape, width), native(x.dtype)  # of the result
        self.rows = x.reshape(math.prod(x.shape[:-1]), columns)
        # For one token a sort in NumPy takes longer, and for many the products dwarf this.
        self._slots: dict[int, list[int]] = {}
        for slot, expert in enumerate(indices.ravel().tolist()):
            self._slots.setdefault(expert, []).append(slot)

    def __iter__(self) -> Iterator[tuple[int, _Rows, NDArray[Any]]]:
        """Each expert in use, the flat slots that chose it, and their rows of x."""
        for expert, chosen in self._slots.items():
            if len(chosen) == 1:
                slot, row = chosen[0], chosen[0] // self._slots_per_row
                yield expert, slice(slot, slot + 1), self.rows[row : row + 1]
            else:
                slots = np.array(chosen, np.intp)
                yield expert, slots, self.rows[slots // self._slots_per_row]

    def apply(
        self, multiply: Callable[[int, NDArray[Any]], NDArray[Any]], out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Put `multiply(expert, rows)` in each expert's slots. `out` must be C-contiguous."""
        result = np.empty(self.shape, self.dtype) if out is None else out
        flat = np.asarray(result).reshape(math.prod(self.shape[:-1]), self.shape[-1])
        for expert, slots, rows in self:
            flat[slots] = multiply(expert, rows)
        return result
