"""What a layer must do, and what it may. A class needs only the methods, not these as bases."""

from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray


@runtime_checkable
class QuantMethod(Protocol):
    """A linear layer, however it stores its weights: anything with `forward(x)`.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> class Doubling:
    ...     def forward(self, x):
    ...         return 2 * x
    >>> nmm.MatMul().qmethod_matmul(np.ones(2), Doubling())
    array([2., 2.])
    """

    def forward(self, x: NDArray[Any], /) -> NDArray[Any]:
        """`x @ w.T + bias`, from shape (..., K) to (..., N)."""


@runtime_checkable
class SupportsGather(QuantMethod, Protocol):
    """A layer that can hold a mixture of experts.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.Linear([[[1.0]]]), nmm.nn.SupportsGather)
    True
    """

    def gather_forward(self, x: NDArray[Any], indices: NDArray[Any], /) -> NDArray[Any]:
        """Each token times the experts that `indices` names, shaped as in `gather_qmatmul`."""


@runtime_checkable
class SupportsEmbedding(QuantMethod, Protocol):
    """A layer whose rows can be looked up.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.QMatMul([[1.0]]), nmm.nn.SupportsEmbedding)
    True
    """

    def embedding(self, ids: NDArray[Any], /) -> NDArray[Any]:
        """`w[ids]` in floats."""


@runtime_checkable
class SupportsDequantize(QuantMethod, Protocol):
    """A layer that can give its weights as floats.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.QMatMul([[1.0]]), nmm.nn.SupportsDequantize)
    True
    """

    def dequantize(self) -> NDArray[Any]:
        """A new array of the weights."""


@runtime_checkable
class SupportsQuantize(QuantMethod, Protocol):
    """A layer that can change its own format.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.QMatMul([[1.0]]), nmm.nn.SupportsQuantize)
    False
    """

    def quantize_in_place(self, format: str, /, *, importance: NDArray[Any] | None = None) -> None:
        """Replace the weights by their quantized form."""


@runtime_checkable
class SupportsDelta(QuantMethod, Protocol):
    """A layer that an adapter can be merged into.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.Linear([[1.0]]), nmm.nn.SupportsDelta)
    True
    """

    def with_delta(self, delta: NDArray[Any], /) -> QuantMethod:
        """A new layer with weights `w + delta`."""


@runtime_checkable
class SupportsStats(QuantMethod, Protocol):
    """A layer that can measure its inputs, for `quantize`'s `importance`.

    Examples
    --------
    >>> import numbamm as nmm
    >>> isinstance(nmm.Linear([[1.0]]), nmm.nn.SupportsStats)
    True
    """

    def begin_track_stats(self) -> None:
        """Start measuring."""

    def end_track_stats(self) -> NDArray[Any]:
        """Stop, and give the mean square of each input column."""


def check_layer(call: str, name: str, layer: object) -> None:
    # isinstance with a protocol takes longer than a small product.
    if isinstance(layer, type) or not callable(getattr(layer, "forward", None)):
        raise TypeError(
            f"{call}: {name} must be a QuantMethod, an object with forward(x) such as"
            f" Linear(weight), got {type(layer).__name__}"
        )
