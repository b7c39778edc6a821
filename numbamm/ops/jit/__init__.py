"""`qmatmul`, `matmul`, `top_k` and `dequantize` within users' `@njit` functions."""

from . import functions as functions
from . import prange as prange
