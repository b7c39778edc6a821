"""A low-rank adapter on any layer."""

from typing import Any

from numpy.typing import ArrayLike, NDArray

from .._checks import real_number
from ..device.choice import on_host
from ..ops.matmul import matmul
from .linear import Linear, QMatMul
from .protocols import QuantMethod, SupportsDelta, check_layer
from .weights import as_floats, dense_product, rounded_sum, working_dtype


class LoraLinear:
    """`base.forward(x) + scale * x @ a.T @ b.T`: a layer with a LoRA adapter.

    The base is never changed, so many adapters can share it.

    Parameters
    ----------
    base : QuantMethod
        It may be another `LoraLinear`.
    a : float array of shape (R, K)
    b : float array of shape (N, R)
        PEFT's `lora_A.weight` and `lora_B.weight`. They are not copied.
    scale : float
        Usually `lora_alpha / R`.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> lora = nmm.nn.LoraLinear(nmm.Linear(np.eye(2)), [[1.0, 1.0]], [[2.0], [0.0]], scale=0.5)
    >>> lora.forward([1.0, 2.0])
    array([4., 2.])
    >>> lora.merge().weight
    array([[2., 1.],
           [0., 1.]])
    """

    def __init__(
        self, base: QuantMethod, a: ArrayLike, b: ArrayLike, *, scale: float = 1.0
    ) -> None:
        check_layer("LoraLinear", "base", base)
        a, b = as_floats("LoraLinear", "a", a), as_floats("LoraLinear", "b", b)
        if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise ValueError(
                "LoraLinear: a and b must have shapes (R, K) and (N, R),"
                f" got {a.shape} and {b.shape}"
            )
        self._base, self._a, self._b = base, a, b
        self._scale = real_number("LoraLinear", "scale", scale)
        self._shape: tuple[int, ...] = len(b), a.shape[1]
        if (shape := _known_shape(base)) not in (None, self._shape):
            raise ValueError(
                f"LoraLinear: a {a.shape} and b {b.shape} adapt a weight of shape {self._shape},"
                f" but the base's has shape {shape}"
            )

    @property
    def base(self) -> QuantMethod:
        """The layer without this adapter."""
        return self._base

    def forward(self, x: ArrayLike) -> NDArray[Any]:
        """Run unmerged, from shape (..., K) to (..., N). Calling the layer does the same."""
        call, (width, columns) = "LoraLinear.forward", self._shape
        x = as_floats(call, "x", x)
        if x.shape[-1:] != (columns,):
            raise ValueError(f"{call}: x must have shape (..., {columns}), got {x.shape}")
        plain = as_floats(call, "the base's result", self._base.forward(x))
        if plain.shape != (shape := (*x.shape[:-1], width)):
            raise ValueError(
                f"{call}: the base's result must have shape {shape}, got {plain.shape}"
            )
        dtype = working_dtype(x, self._a, self._b)
        change = dense_product(dense_product(x, self._a, dtype), self._b, dtype, self._scale)
        return rounded_sum(change, plain, x.dtype)

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        return self.forward(x)

    def delta(self) -> NDArray[Any]:
        """`scale * b @ a`, in float32, or in float64 if either of them is."""
        dtype = working_dtype(self._a, self._b)
        product: NDArray[Any] = matmul(self._b, self._a, dtype=dtype, scale=self._scale)
        return product

    def merge(self, **options: Any) -> Any:
        """A new layer with the adapter added to its weights: `base.with_delta(delta(), **options)`.

        Stacked adapters are all merged, with one rounding. If the base's own format or dtype would
        round the adapter away, this is a ValueError; `format="float32"` keeps all of it.
        """
        base, delta = self._base, on_host(self.delta())
        while isinstance(base, LoraLinear):
            delta = delta + on_host(base.delta())
            base = base._base
        if not isinstance(base, SupportsDelta):
            raise TypeError(
                "LoraLinear.merge: the base must have with_delta(delta), as Linear does,"
                f" got {type(base).__name__}"
            )
        return base.with_delta(delta, **options)

    def __repr__(self) -> str:
        return f"LoraLinear({self._base!r}, rank={len(self._a)}, scale={self._scale})"


def _known_shape(layer: QuantMethod) -> tuple[int, ...] | None:
    """A user's own layer shows its shape only when it runs."""
    if isinstance(layer, LoraLinear):
        return layer._shape
    return layer.weight.shape if isinstance(layer, Linear | QMatMul) else None
