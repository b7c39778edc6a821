"""`matmul`. The `numpy` cases are its yardstick, in float32 where OpenBLAS lacks the dtype."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import numbamm as nmm

LIBRARIES = ["numbamm", "numpy"]
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8"]


class _Product:
    timeout = 300

    def prepare(
        self, library: str, dtype: str, a: tuple[int, ...], b: tuple[int, ...], form: str = "A B"
    ) -> None:
        if library == "numpy" and dtype != "float64":
            dtype = "float32"
        x = _operand(a[::-1], dtype).T if "A.T" in form else _operand(a, dtype)
        y = _operand(b[::-1], dtype).T if "B.T" in form else _operand(b, dtype)
        multiply = np.matmul if library == "numpy" else nmm.matmul
        self.run = partial(multiply, x, y, dtype=np.int32 if dtype == "int8" else None)
        self.run()

    def time_matmul(self, *_: object) -> None:
        self.run()


class Square(_Product):
    params = LIBRARIES, DTYPES, [256, 777, 2048], ["A B", "A B.T", "A.T B"]
    param_names = "library", "dtype", "size", "form"

    def setup(self, library: str, dtype: str, size: int, form: str) -> None:
        self.prepare(library, dtype, (size, size), (size, size), form)


class Large(_Product):
    params = LIBRARIES, DTYPES
    param_names = "library", "dtype"

    def setup(self, library: str, dtype: str) -> None:
        self.prepare(library, dtype, (4096, 4096), (4096, 4096), "A B.T")

    def peakmem_matmul(self, *_: object) -> None:
        self.run()


class Skinny(_Product):
    params = LIBRARIES, DTYPES, [1, 2, 16, 64], ["A B", "A B.T"]
    param_names = "library", "dtype", "rows", "form"

    def setup(self, library: str, dtype: str, rows: int, form: str) -> None:
        self.prepare(library, dtype, (rows, 4096), (4096, 8192), form)


class Small(_Product):
    params = LIBRARIES, [(8, 8), (10_000, 16, 16)]
    param_names = "library", "shape"

    def setup(self, library: str, shape: tuple[int, ...]) -> None:
        self.prepare(library, "float32", shape, shape)


class Backward:
    params = ["q4_0", "q4_k", "q8_0"], [8, 64, 256]
    param_names = "format", "rows"
    timeout = 300

    def setup(self, format: str, rows: int) -> None:
        self.q = nmm.quantize(_operand((64, 4096), "float32"), format)[np.arange(4096) % 64]
        self.g = _operand((rows, 4096), "float32")
        try:
            self.time_backward()
        except TypeError:
            raise NotImplementedError("this commit has no g @ q, so asv skips it") from None

    def time_backward(self, *_: object) -> None:
        nmm.matmul(self.g, self.q)

    def peakmem_backward(self, *_: object) -> None:
        self.time_backward()


def _operand(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    codes = np.random.default_rng(0).integers(-2, 3, shape, np.int8)
    return codes.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
