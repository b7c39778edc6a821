"""mistralrs-quant's `MatMul`."""

import math
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._checks import real_number
from ..device.choice import is_device_array
from ..ops.arguments import as_array
from ..ops.matmul import matmul
from .linear import QMatMul
from .protocols import QuantMethod, check_layer


class MatMul:
    """The five products of mistralrs-quant's `MatMul`. It has no state.

    The dense ones follow `numbamm.matmul`: they broadcast, and never lower float32 to float16.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> mm, x = nmm.MatMul(), np.ones((1, 64), np.float32)
    >>> mm.matmul(x, x.T), mm.matmul_affine_div(x, x.T, 8), mm.matmul_affine_mul(x, x.T, 8)
    (array([[64.]], dtype=float32), array([[8.]], dtype=float32), array([[512.]], dtype=float32))
    >>> weight = nmm.quantize(x, "q4_0")
    >>> mm.qmatmul(x, nmm.QMatMul(weight)), mm.qmethod_matmul(x, nmm.Linear(weight, [1.0]))
    (array([[64.]], dtype=float32), array([[65.]], dtype=float32))
    """

    def matmul(self, a: ArrayLike, b: ArrayLike, *, dtype: DTypeLike | None = None) -> Any:
        """`a @ b`."""
        return matmul(a, b, dtype=dtype)

    def matmul_affine_div(
        self, a: ArrayLike, b: ArrayLike, scale: float, *, dtype: DTypeLike | None = None
    ) -> Any:
        """`(a @ b) / scale`. The sums are multiplied by `1 / scale` before they are rounded.

        Raises
        ------
        ValueError
            If `scale` is zero, or so near it that its reciprocal overflows float64.
        """
        call = "MatMul.matmul_affine_div"
        divisor = real_number(call, "scale", scale)
        if divisor == 0 or math.isinf(1 / divisor):
            raise ValueError(
                f"{call}: scale must not be zero, nor so small that 1 / scale overflows,"
                f" got {divisor}"
            )
        return matmul(a, b, dtype=dtype, scale=1 / divisor)

    def matmul_affine_mul(
        self, a: ArrayLike, b: ArrayLike, scale: float, *, dtype: DTypeLike | None = None
    ) -> Any:
        """`(a @ b) * scale`. The sums are scaled before they are rounded."""
        factor = real_number("MatMul.matmul_affine_mul", "scale", scale)
        return matmul(a, b, dtype=dtype, scale=factor)

    def qmatmul(self, x: ArrayLike, matmul: QMatMul) -> NDArray[Any]:
        """`matmul.forward(x)`."""
        if not isinstance(matmul, QMatMul):
            raise TypeError(
                f"MatMul.qmatmul: matmul must be a QMatMul, got {type(matmul).__name__};"
                " wrap a weight in QMatMul, or pass another layer to qmethod_matmul"
            )
        return matmul.forward(x)

    def qmethod_matmul(self, x: ArrayLike, matmul: QuantMethod) -> NDArray[Any]:
        """`matmul.forward(x)` for any `QuantMethod`, so it includes the layer's bias."""
        check_layer("MatMul.qmethod_matmul", "matmul", matmul)
        rows: Any = x if is_device_array(x) else as_array("MatMul.qmethod_matmul", "x", x)
        return matmul.forward(rows)

    def __repr__(self) -> str:
        return "MatMul()"
