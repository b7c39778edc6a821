"""What a device offers: memory, and operations that it prepares for given dtypes and shapes.

Preparing gives a `Plan`. An eager call runs its plan at once, and a model joins its plans into a
program that it replays. Neither checks anything: the caller has, and no size is 0 unless a method
allows it. Buffers are contiguous float32 of shape (rows, width) unless a method says otherwise.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._arrays import FLOAT32, Strided
from ..formats.matrix import Quantized

# An array in a device's memory. It has NumPy's `shape`, `dtype`, `strides`, `ndim`, `size`,
# `nbytes`, `reshape`, `swapaxes`, `view` and basic indexing.
Buffer: TypeAlias = Any
# Weights of shape (N, K): a `Quantized`, a float array as it lies, or what `Device.matrix` gives.
Matrix: TypeAlias = Any
# Takes a buffer, or None, for each argument. It knows their shapes, and uses only their addresses.
Plan: TypeAlias = Callable[..., None]
Activation: TypeAlias = Literal["none", "elu", "gelu", "gelu_tanh", "silu"]

MAX_HEAD_SIZE = 1 << 12
MAX_CACHE_LENGTH = 1 << 18


class Step(NamedTuple):
    """A plan and its arguments."""

    plan: Plan
    buffers: tuple[Buffer | None, ...]


class Rings(Protocol):
    """Circular buffers, each of one layer's keys and values for one sequence."""

    nbytes: int
    table: NDArray[np.int64]  # (count, 3): each one's address, slots and length

    def copy(self, positions: int) -> Self:
        """New rings that hold the same first `positions` positions, or what is left of them."""


class Device(Protocol):
    """Its methods and plans are for use inside `with device`, on any thread."""

    id: int | None  # a GPU's number

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    # Memory. An `array` is a buffer or a NumPy array, with any strides and byte order.

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = FLOAT32) -> Buffer: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, beside: Any = None) -> Buffer:
        """A buffer; or a NumPy array, if `beside` is one."""

    def put(self, array: Any, dtype: DTypeLike) -> Buffer:
        """A contiguous buffer of this dtype, perhaps the array itself. Overflow is quiet."""

    def contiguous(self, array: Any, dtype: DTypeLike) -> Any:
        """The same, but a NumPy array stays on the host."""

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Copy in an array of the same size and dtype, which the caller may then change."""

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """A copy on the host, once all earlier work is done."""

    def fill(self, out: Any, array: Any, *, add: bool = False) -> None:
        """`out[...] = array` or `out += array`, with broadcasting and any cast, for any arrays."""

    def deliver(self, array: Any, like: Any) -> Any:
        """A result for the user: a NumPy array if `like` is one, and otherwise the device's own."""

    def matrix(self, weight: NDArray[Any] | Quantized) -> Matrix:
        """Weights of shape (N, K), kept on the device in the form that `linear` reads fastest."""

    def stack(self, weights: NDArray[Any] | Quantized | Sequence[Any], count: int) -> Matrix:
        """The same for `experts`: (E, N, K) floats, E * N quantized rows, or E matrices."""

    def bias(self, array: Any, dtype: np.dtype[Any] = FLOAT32) -> Buffer:
        """A bias as products take it, for x of this dtype."""

    def rings(
        self, count: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> Rings:
        """Room for the last `length` positions, which are written up to `tokens` at a time.

        Each has `tokens - 1` spare slots, so that writing a chunk never overwrites what its first
        token attends to. `dtype` is float32, float16, bfloat16, or int8 with a scale for each head
        and position.
        """

    def program(self, steps: Sequence[Step]) -> Callable[[], None]:
        """What runs the steps in order: one call into the CPU's pool, or one CUDA graph.

        Their arguments are buffers, which it keeps alive. It needs no `with device`.
        """

    # Products. On a GPU their plans also take NumPy arrays, and weights that are on the host.

    def matmul(
        self, a: Strided, b: Strided, out: Strided, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        """(a, b, out): `out = scale * (a @ b)`, with the operands and the result cast to `dtype`.

        Each has two axes or more, though the arrays themselves may lack those of length 1. The
        leading ones broadcast to out's. The depth may be 0, and `out` overlaps nothing. On a
        GPU it has this dtype.
        """

    def linear(
        self,
        matrix: Matrix,
        rows: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        exact: bool = False,
        has_bias: bool = False,
        add: bool = False,
        hop: int | None = None,
    ) -> Plan:
        """(x, bias, out): `out = scale * (x @ matrix.T) + bias`, or `out +=` if `add`.

        x and out have this float dtype, and `exact` is as in `qmatmul`. With dense weights from
        `Device.matrix` it is float32, the scale is 1, and rows of x may begin `hop` elements apart
        and overlap, which makes this a convolution. A float array as it lies can't `add`.
        """

    def backward(
        self, matrix: Quantized, rows: int, dtype: np.dtype[Any], scale: float = 1.0
    ) -> Plan:
        """(g, out): `out = scale * (g @ matrix)`. Both have this float dtype, and g stays in it."""

    def experts(
        self,
        stack: Matrix,
        count: int,
        rows: int,
        share: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        exact: bool = False,
        has_bias: bool = False,
        used: NDArray[np.intp] | None = None,
    ) -> Plan:
        """(x, indices, bias, out): `out[i]` is `linear` of `x[i // share]` by expert `indices[i]`.

        `stack` is what `Device.stack` gives or takes, for `count` experts. `indices` is a buffer
        of int64 (rows,), and the bias (E, N). If `used` lists the experts that they name, in order,
        they are a NumPy array, and no other expert is loaded.
        """

    def dequantize(self, matrix: Quantized, dtype: np.dtype[Any]) -> Plan:
        """(out): all of the weights, in this float dtype."""

    def take(
        self,
        table: Quantized | Buffer,
        rows: int,
        dtype: np.dtype[Any] = FLOAT32,
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> Plan:
        """(indices, out): `out = scale * table[indices]`, or `out +=`, for int64 indices.

        The table is on the device: what `matrix` gives for a `Quantized`, or contiguous floats.
        """

    # Selection.

    def top_k(self, a: Strided, k: int, mode: str, sort: bool, *, nan_first: bool = False) -> Plan:
        """(a, values, indices), along the last axis. `a` may be a NumPy array, as the others then.

        The results are contiguous, of shape (..., k), in a's dtype and in int64.
        """

    def accumulate(
        self, size: int, dtype: np.dtype[Any], momentum: float, loss_scale: float
    ) -> Plan:
        """(gradient, residual, velocity, new_residual, new_velocity): error feedback, unfused.

        `new_velocity = gradient / loss_scale + momentum * velocity`, and `new_residual` is that
        plus `residual`. All are flat. The gradient has this dtype, and the others are float32, or
        float64 if it is. Without momentum there are no velocities.
        """

    def settle(self, count: int, dtype: np.dtype[Any]) -> Plan:
        """(residual, velocity, indices, unsent): at `count` int64 indices, clear any velocity, and
        leave only `unsent`, or zero if it is None, in the residual.
        """

    def sample(self, rows: int, vocabulary: int) -> Plan:
        """(logits, settings, tokens): draw an int64 token for each row.

        A row of `settings` is four float64: the temperature, where 0 takes the first of the largest
        logits; top-k, from 1 to `vocabulary`; top-p; and a uniform number in [0, 1). A row whose
        largest logit is NaN or infinite gives token 0, and its uniform number becomes NaN.
        """

    def route(self, rows: int, experts: int, k: int, normalise: bool) -> Plan:
        """(logits, indices, weights): the k largest of each row's softmax, the largest first.

        Ties go to the lower index, and indices are in range even for NaN. If `normalise`, a row's
        weights are divided by their sum.
        """

    # Rows.

    def norm(self, rows: int, width: int, eps: float, *, add: bool = False) -> Plan:
        """(x, weight, bias, out): RMSNorm or, if there is a bias, LayerNorm. `out` may be x."""

    def activate(self, count: int, function: Activation) -> Plan:
        """(x, out): a function of each element. `out` may be x."""

    def gate(self, rows: int, width: int, pitch: int, function: Activation) -> Plan:
        """(a, b, out): `function(a) * b`, where rows of a and of b are `pitch` elements apart."""

    def mix(self, rows: int, k: int, width: int) -> Plan:
        """(x, weights, out): `out[r] += sum(weights[r, i] * x[r * k + i] for i in range(k))`."""

    def rotate(self, rows: int, tokens: int, heads: int, head_size: int, interleaved: bool) -> Plan:
        """(x, rotation, out): RoPE. `rotation` is (tokens, 2, head_size), and repeats down x.

        Element `i` of a head becomes `x[i] * rotation[t, 0, i] + x[j] * rotation[t, 1, i]`, where
        `j` is `i ^ 1` if `interleaved`, and otherwise half a head away.
        """

    def attention(
        self,
        sequences: int,
        tokens: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: np.dtype[Any],
        *,
        pitches: tuple[int, int, int],
        scale: float,
        longest: int,
        eps: float = 0.0,
        interleaved: bool = False,
    ) -> Plan:
        """(q, k, v, q_gain, k_gain, rotation, rings, out): store keys and values, and attend.

        There are `sequences * tokens` rows, ordered by sequence, and `pitches` apart in q, k and v.
        Each head of q and k gets RMSNorm if there are gains, and then RoPE if there is a
        `rotation`, which has an entry for each row. Only then may q and k be overwritten.

        `rings` is int64 (sequences, 4): a row of `Rings.table`, and the position of the sequence's
        first token. The rings hold `dtype`, and none has a length above `longest`. A token sees
        the last `length` positions up to its own and no others, so going back to position 0 empties
        a ring. Neighbouring query heads share a head of k and v.
        """
