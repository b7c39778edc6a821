"""From a model's tensors to the weights that a `Decoder` runs on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import FLOAT32
from ..device.protocol import Buffer, Device, Matrix
from ..formats.matrix import Arena, Quantized, can_follow
from ..ops.array import QuantizedArray
from .decoder import Norm, Projection
from .weights import Weight


class Loader:
    """It copies what it is given, but for a float table on the CPU. `exact` is as in `qmatmul`."""

    def __init__(self, device: Device, exact: bool = False) -> None:
        self.device, self._exact, self._arena = device, exact, Arena()

    def buffer(self, values: NDArray[Any]) -> Buffer:
        with self.device as device:
            return device.put(np.array(values, FLOAT32), FLOAT32)

    def norm(self, weight: NDArray[Any], bias: NDArray[Any] | None, eps: float) -> Norm:
        return Norm(self.buffer(weight), None if bias is None else self.buffer(bias), eps)

    def projection(self, weight: Weight, bias: NDArray[Any] | None = None) -> Projection:
        return self.projections([weight], [bias])[0]

    def projections(
        self, weights: Sequence[Weight], biases: Sequence[NDArray[Any] | None] | None = None
    ) -> list[Projection]:
        """Projections of one input. Neighbours of one format are joined, to be one product."""
        groups: list[list[tuple[Any, NDArray[Any] | None]]] = []
        for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
            part = _plain(weight)
            if not (groups and _can_join(groups[-1][-1][0], part)):
                groups.append([])
            groups[-1].append((part, bias))
        return [self._joined(group) for group in groups]

    def experts(self, weights: Weight | Sequence[Weight]) -> Projection:
        """For an `Mlp` with a router: an array of shape (E, N, K), or E matrices."""
        if isinstance(weights, Sequence):
            stack: Any = [self._kept(_plain(weight)) for weight in weights]
        else:
            stack = self._kept(_plain(weights))
        with self.device as device:
            return Projection(device.stack(stack, len(weights)), len(weights[0]), None, self._exact)

    def table(self, weight: Weight) -> Matrix:
        """For `Device.take`. The matrix of a quantized `Projection` serves as one too."""
        table = self._kept(_plain(weight))
        with self.device as device:
            if isinstance(table, Quantized):
                return device.matrix(table)
            return device.put(table, table.dtype)

    def _joined(self, group: list[tuple[Any, NDArray[Any] | None]]) -> Projection:
        parts = [part for part, _ in group]
        if isinstance(parts[0], Quantized):
            weight: Any = self._arena.join(parts)
        else:
            weight = np.concatenate(parts) if len(parts) > 1 else parts[0]
        with self.device as device:
            bias = None
            if any(given is not None for _, given in group):
                filled = [np.zeros(part.shape[0]) if b is None else b for part, b in group]
                bias = device.bias(np.concatenate(filled, dtype=np.float64))
            return Projection(device.matrix(weight), weight.shape[0], bias, self._exact)

    def _kept(self, weight: Any) -> Any:
        return self._arena.join([weight]) if isinstance(weight, Quantized) else weight


def _plain(weight: Weight) -> NDArray[Any] | Quantized:
    if isinstance(weight, QuantizedArray):
        return weight._matrix
    dtype = FLOAT32 if weight.dtype.itemsize == 8 else weight.dtype.newbyteorder("=")
    return weight.astype(dtype, copy=False)


def _can_join(before: Any, after: Any) -> bool:
    if isinstance(before, Quantized) and isinstance(after, Quantized):
        return can_follow(before, after)
    return type(before) is type(after) and before.dtype == after.dtype
