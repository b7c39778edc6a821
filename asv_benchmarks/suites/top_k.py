"""Time and peak memory of `top_k`."""

import numbamm as nmm

from .selection_inputs import GRADIENTS, ORDERS, gaussian


class OneArray:
    params = tuple(GRADIENTS), (0.001, 0.01, 0.1)
    param_names = "data", "fraction"

    def setup(self, data: str, fraction: float) -> None:
        self.values = GRADIENTS[data](1 << 25)
        self.k = int(self.values.size * fraction)
        nmm.top_k(self.values[:2], 1)

    def time_by_magnitude(self, *_: object) -> None:
        nmm.top_k(self.values, self.k, mode="magnitude", sorted=False)

    def peakmem_by_magnitude(self, *_: object) -> None:
        nmm.top_k(self.values, self.k, mode="magnitude", sorted=False)


class Logits:
    params = (1, 64), ("float32", "bfloat16")
    param_names = "rows", "dtype"

    def setup(self, rows: int, dtype: str) -> None:
        self.logits = gaussian(rows * 32000).reshape(rows, -1).astype(dtype)
        nmm.top_k(self.logits, 50)

    def time_sorted(self, *_: object) -> None:
        nmm.top_k(self.logits, 50)


class Orders:
    params = tuple(ORDERS), (1, 1000, 500_000)
    param_names = "order", "k"

    def setup(self, order: str, k: int) -> None:
        self.values = ORDERS[order](10**6)
        nmm.top_k(self.values, k)

    def time_sorted(self, _order: str, k: int) -> None:
        nmm.top_k(self.values, k)
