"""`QMatMul` and `Linear`."""

from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._checks import flag
from ..device.choice import device_for, on_host
from ..ops.arguments import as_indices, float_dtype, operand, real_operand
from ..ops.array import QuantizedArray
from ..ops.gather import check_routes, project_experts
from ..ops.qmatmul import project, qmatmul
from ..ops.quantize import quantize
from .delta import add_delta
from .stats import InputStats
from .weights import Weight, as_floats, beside, rows_of, to_floats


class _Layer:
    """What both layers do with their weights. Only `Linear` ever has a bias or statistics."""

    _bias: NDArray[Any] | None = None
    _stats: InputStats | None = None

    def __init__(self, weight: ArrayLike | QuantizedArray, *, exact: bool = False) -> None:
        call = type(self).__name__
        if not isinstance(weight, QuantizedArray):
            weight = as_floats(call, "weight", weight)
        if weight.ndim not in (2, 3):
            raise ValueError(
                f"{call}: weight must have shape (N, K) or (E, N, K), got {weight.shape}"
            )
        self._weight: Weight = weight
        self._exact = flag(call, "exact", exact)

    @property
    def weight(self) -> Weight:
        """The array or `QuantizedArray` itself, not a copy."""
        return self._weight

    def forward(self, x: ArrayLike) -> NDArray[Any]:
        """Multiply by the transposed weights, and add any bias. Calling the layer does the same.

        Parameters
        ----------
        x : float array of shape (..., K)

        Returns
        -------
        ndarray of shape (..., N), with `x`'s dtype
        """
        call, weight = self._name("forward"), self._weight
        if weight.ndim != 2:
            raise ValueError(
                f"{call}: the weight must have shape (N, K), got {weight.shape};"
                " for experts, call gather_forward"
            )
        x = as_floats(call, "x", x)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"{call}: x must have shape (..., {weight.shape[1]}) for a weight of shape"
                f" {weight.shape}, got {x.shape}"
            )
        if isinstance(weight, QuantizedArray):
            result = qmatmul(x, weight, bias=self._bias, exact=self._exact)
        else:
            device, rows = device_for(call, x, weight, self._bias), operand(call, "x", x)
            result = project(device, rows, *self._operands(call), exact=self._exact)
        if (stats := self._stats) is not None:
            stats.add(on_host(x))
        return result

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        return self.forward(x)

    def gather_forward(self, x: ArrayLike, indices: ArrayLike) -> NDArray[Any]:
        """`gather_qmatmul`, for dense or quantized experts of shape (E, N, K).

        Parameters
        ----------
        x : float array of shape (T, K), (T, 1, K) or (T, S, K)
        indices : integer array of shape (T, S)

        Returns
        -------
        ndarray of shape (T, S, N), with `x`'s dtype
        """
        call, weight = self._name("gather_forward"), self._weight
        if weight.ndim != 3:
            raise ValueError(f"{call}: the weight must have shape (E, N, K), got {weight.shape}")

        x = as_floats(call, "x", x)
        chosen = check_routes(call, x.shape, indices, weight.shape)
        device, (stack, bias) = device_for(call, x, weight, self._bias), self._operands(call)
        stack = weight if isinstance(weight, QuantizedArray) else stack
        result = project_experts(
            device, operand(call, "x", x), chosen, stack, weight.shape, bias, exact=self._exact
        )
        if (stats := self._stats) is not None:
            rows = on_host(x) if x.ndim > chosen.ndim else on_host(x)[..., None, :]
            rows = np.broadcast_to(rows, (*chosen.shape, x.shape[-1]))
            for expert in np.unique(chosen).tolist():
                stats.add(rows[chosen == expert], expert)
        return result

    def embedding(self, ids: ArrayLike, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Rows of the weights, without any bias. Only those rows are decoded.

        Parameters
        ----------
        ids : integer array of any shape
            From 0 to N - 1.
        dtype : float16, bfloat16, float32 or float64

        Returns
        -------
        ndarray of shape (*ids.shape, K)
        """
        call, weight = self._name("embedding"), self._weight
        if weight.ndim != 2:
            raise ValueError(f"{call}: the weight must have shape (N, K), got {weight.shape}")
        chosen = float_dtype(call, dtype)
        return rows_of(weight, as_indices(call, "ids", on_host(ids), len(weight)), chosen)

    def dequantize(self, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """A new array of the weights, in float16, bfloat16, float32 or float64."""
        return to_floats(self._weight, float_dtype(self._name("dequantize"), dtype))

    def __repr__(self) -> str:
        weight = self._weight
        kind = (
            f"format={weight.format!r}"
            if isinstance(weight, QuantizedArray)
            else f"dtype={weight.dtype}"
        )
        options = ", bias=True" * (self._bias is not None) + ", exact=True" * self._exact
        return f"{type(self).__name__}(shape={weight.shape}, {kind}{options})"

    def _operands(self, call: str) -> tuple[Any, Any]:
        """The weights and the bias, as devices take them."""
        weight = self._weight
        bias = None if self._bias is None else operand(call, "bias", self._bias)
        if isinstance(weight, QuantizedArray):
            return weight._matrix, bias
        return operand(call, "weight", weight), bias

    def _name(self, method: str) -> str:
        return f"{type(self).__name__}.{method}"


class QMatMul(_Layer):
    """A weight to multiply by, quantized or dense, with no bias.

    Parameters
    ----------
    weight : QuantizedArray or float array of shape (N, K), or (E, N, K) for experts
        It is not copied.
    exact : bool
        As in `qmatmul`. Dense weights round `x` only under `GpuConfig.use_half_precision`.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> table = nmm.QMatMul(nmm.quantize([[-8.0, 0.0], [4.0, -8.0]], "q4_0"))
    >>> table.forward(np.ones(2, np.float32))
    array([-8., -4.], dtype=float32)
    >>> table.embedding([1])
    array([[ 4., -8.]], dtype=float32)
    """


class Linear(_Layer):
    """`x @ weight.T + bias`: a `QuantMethod` with every optional ability.

    Parameters
    ----------
    weight : QuantizedArray or float array of shape (N, K), or (E, N, K) for experts
    bias : array of shape (N,), or (E, N) for experts, optional
        Neither is copied, and neither is ever written to.
    exact : bool
        As in `qmatmul`. Dense weights round `x` only under `GpuConfig.use_half_precision`.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> layer = nmm.Linear(np.ones((2, 64), np.float16), bias=[0.0, 1.0])
    >>> layer.begin_track_stats()
    >>> layer.forward(np.ones(64, np.float32))
    array([64., 65.], dtype=float32)
    >>> layer.quantize_in_place("q4_0", importance=layer.end_track_stats())
    >>> layer
    Linear(shape=(2, 64), format='q4_0', bias=True)
    >>> layer.with_delta(np.ones((2, 64))).forward(np.ones(64, np.float32))
    array([128., 129.], dtype=float32)
    """

    def __init__(
        self,
        weight: ArrayLike | QuantizedArray,
        bias: ArrayLike | None = None,
        *,
        exact: bool = False,
    ) -> None:
        super().__init__(weight, exact=exact)
        if bias is not None:
            checked = real_operand(type(self).__name__, "bias", bias, self._weight.shape[:-1])
            self._bias = checked if isinstance(checked, np.ndarray) else cast(Any, bias)

    @property
    def bias(self) -> NDArray[Any] | None:
        return self._bias

    def quantize_in_place(
        self,
        format: str,
        *,
        importance: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        bits: int | None = None,
        group_size: int | None = None,
    ) -> None:
        """Replace the weights by `quantize`'s result for them. After an error, they are as before.

        Weights that are already quantized are decoded first, so the two errors add up.
        """
        old = self._weight
        floats = on_host(self.dequantize() if isinstance(old, QuantizedArray) else old)
        new = quantize(
            floats,
            format,
            importance=importance,
            covariance=covariance,
            bits=bits,
            group_size=group_size,
        )
        self._weight = beside(old, new)

    def with_delta(
        self,
        delta: ArrayLike,
        *,
        format: str | None = None,
        importance: ArrayLike | None = None,
        bits: int | None = None,
        group_size: int | None = None,
    ) -> "Linear":
        """A new layer with weights `weight + delta` and the same bias.

        Parameters
        ----------
        delta : float array of the weight's shape
        format : str, optional
            The format of the sum, or "float32" to keep all of `delta`. By default it is stored as
            the weight is. Groups become the nearest that `quantize` makes, and a format that it
            can't make needs another named here.
        importance, bits, group_size : optional
            As in `quantize`.

        Raises
        ------
        ValueError
            No format was named, and the weight's own is too coarse to hold `delta`.
        """
        call, weight = self._name("with_delta"), self._weight
        delta = as_floats(call, "delta", on_host(delta))
        if delta.shape != weight.shape:
            raise ValueError(f"{call}: delta must have shape {weight.shape}, got {delta.shape}")
        total = add_delta(call, weight, delta, format, importance, bits, group_size)
        return Linear(beside(weight, total), self._bias, exact=self._exact)

    def begin_track_stats(self, *, covariance: bool = False) -> None:
        """Start measuring the inputs of `forward` and `gather_forward`, from any thread.

        Parameters
        ----------
        covariance : bool
            Whether to measure `quantize`'s `covariance`, and not its `importance`. That takes
            8 K^2 bytes for each matrix.
        """
        covariance = flag(self._name("begin_track_stats"), "covariance", covariance)
        if self._stats is not None:
            raise ValueError(
                f"{self._name('begin_track_stats')}: already tracking; call end_track_stats first"
            )
        self._stats = InputStats(self._weight.shape, covariance)

    def end_track_stats(self) -> NDArray[np.float64]:
        """Stop measuring, and give `quantize`'s `importance` or `covariance`.

        Returns
        -------
        float64 array of shape (K,), or (E, K) for experts
            The mean square of each input column. A matrix that saw no input gets zeros, which
            `quantize` takes as equal importance. A covariance is the mean of `x.T @ x`, and has
            one more axis of length K.
        """
        stats, self._stats = self._stats, None
        if stats is None:
            raise ValueError(
                f"{self._name('end_track_stats')}: not tracking; call begin_track_stats first"
            )
        return stats.mean_squares()
