"""The operations against which a model's step is written, once for every device."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .array import QuantizedArray
from .cpu_backend import CpuBackend
from .gpu import Gpu
from .gpu_backend import GpuBackend

# Each backend has its own types for these. Models only pass them on.
Buffer: TypeAlias = Any
Matrix: TypeAlias = Any
Ring: TypeAlias = Any


class Backend(Protocol):
    """Operations on buffers that are allocated beforehand, so that a step can be replayed.

    Activations are contiguous float32 of shape (rows, width), with `batch * tokens` rows ordered
    by sequence. An output is never an input too. The model has checked every shape.
    Conversations on several threads share a backend and its matrices, and nothing else.
    """

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer: ...

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Copy in an array of the same shape and dtype, which the caller may then change."""

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """A copy on the host, once all earlier work is done."""

    def matrix(self, weight: NDArray[Any] | QuantizedArray, exact: bool) -> Matrix:
        """Weights of shape (N, K), ready for `linear`. `exact` is as in `qmatmul`."""

    def ring(
        self, batch: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> Ring:
        """Room for the keys and values of the last `length` positions, written `tokens` at a time.

        `dtype` is float32, float16, bfloat16, or int8 with a scale for each head and position.
        """

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Something that does what `step` does, with less overhead. Recording changes no buffer.

        `step` calls only the methods below, with the same arguments every time.
        """

    def linear(self, x: Buffer, matrix: Matrix, out: Buffer, *, add: bool = False) -> None:
        """`out = x @ matrix.T`, or `out += x @ matrix.T`."""

    def norm(self, x: Buffer, weight: Buffer, bias: Buffer | None, eps: float, out: Buffer) -> None:
        """RMSNorm of each row or, if there is a bias, LayerNorm. Both have shape (width,)."""

    def gate(self, x: Buffer, out: Buffer) -> None:
        """`silu(first half) * second half` of each row."""

    def attend(
        self,
        qkv: Buffer,
        ring: Ring,
        position: Buffer,
        rotation: Buffer | None,
        interleaved: bool,
        out: Buffer,
    ) -> None:
        """Rotate queries and keys, put keys and values in the ring, and attend over it.

        A row of `qkv` is the heads of Q, then of K, then of V; it may be overwritten. Neighbouring
        query heads share a head of the ring. `position` is int64 of shape (1,), that of the first
        token. A token sees the last `length` positions up to its own, with scores scaled by
        `head_size ** -0.5`, and no others: going back to position 0 empties the ring.

        `rotation` has shape (tokens, 2, head_size). Element `i` of a head becomes
        `x[i] * rotation[t, 0, i] + x[j] * rotation[t, 1, i]`, where `j` is `i ^ 1` if
        `interleaved`, and otherwise half a head away.
        """


def backend_for(call: str, gpu: Any) -> Backend:
    """The backend of a `Gpu`, or the CPU's for None."""
    if gpu is None:
        return CpuBackend()
    if not isinstance(gpu, Gpu):
        raise TypeError(f"{call}: gpu must be a Gpu or None, got {type(gpu).__name__}")
    return GpuBackend(gpu._context)
