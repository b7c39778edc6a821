"""`Backend` on a GPU. Buffers are tensors, and a recorded step is a CUDA graph."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..gpu import dense
from ..gpu.context import Context
from ..gpu.quantized.product import Epilogue, multiply
from ..gpu.quantized.storage import Matrix
from ..gpu.tensor import Tensor
from ..gpu.transformer import rows
from ..gpu.transformer.attention import attend
from ..gpu.transformer.ring import Ring
from .array import QuantizedArray
from .gpu_quantized import matrix_of

_Matrix: TypeAlias = tuple[Tensor | Matrix, bool]


class GpuBackend:
    def __init__(self, context: Context) -> None:
        self._context = context

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
        with self._context as context:
            return context.zeros(shape, dtype)

    def write(self, buffer: Tensor, values: NDArray[Any]) -> None:
        with self._context as context:
            context.write(buffer, values)

    def read(self, buffer: Tensor) -> NDArray[Any]:
        with self._context as context:
            return context.read(buffer)

    def matrix(self, weight: NDArray[Any] | QuantizedArray, exact: bool) -> _Matrix:
        with self._context as context:
            if isinstance(weight, QuantizedArray):
                return matrix_of(context, weight), exact
            return context.tensor(weight), exact

    def ring(
        self, batch: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> Ring:
        with self._context as context:
            return Ring(context, batch, heads, head_size, length, np.dtype(dtype), tokens)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._context.record(step)

    def linear(self, x: Tensor, matrix: _Matrix, out: Tensor, *, add: bool = False) -> None:
        weight, exact = matrix
        with self._context as context:
            if isinstance(weight, Matrix) and context.fuses:
                return multiply(context, x, weight, out, Epilogue(add=add), is_exact=exact)
            product = context.empty(out.shape, out.dtype) if add else out
            if isinstance(weight, Matrix):
                multiply(context, x, weight, product, Epilogue(), is_exact=exact)
            else:
                exact = exact or dense.is_too_small_to_narrow(context, x.shape, len(weight))
                dense.multiply(context, x, weight.T, product, exact=exact)
            if add:
                rows.add(context, product, out)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> None:
        with self._context as context:
            rows.normalise(context, x, weight, bias, eps, out)

    def gate(self, x: Tensor, out: Tensor) -> None:
        with self._context as context:
            rows.gate(context, x, out)

    def attend(
        self,
        qkv: Tensor,
        ring: Ring,
        position: Tensor,
        rotation: Tensor | None,
        interleaved: bool,
        out: Tensor,
    ) -> None:
        width, tokens, size = qkv.shape[1], len(qkv) // ring.batch, ring.head_size
        keys = out.shape[1]
        values = keys + ring.heads * size
        with self._context as context:
            if rotation is not None:
                turns = rotation[:tokens]
                rows.rotate(context, qkv, width, values // size, turns, interleaved, qkv)
            ring.append(context, qkv[:, keys:], qkv[:, values:], width, tokens, position)
            attend(context, qkv, width, tokens, ring, position, size**-0.5, out)
