"""Which calls within a user's `parallel=True` function may raise one of our errors."""

import contextlib
import sys
from typing import Any

from numba import types
from numba.extending import is_jitted

from ...device.host import raise_errors_from_prange
from ..array import dequantize
from ..matmul import matmul
from ..qmatmul import qmatmul
from ..top_k import top_k


def _may_fail(kind: Any) -> bool:
    """From the Numba type of a call's function, or of one of its operands."""
    if isinstance(kind, types.Dispatcher):  # an `objmode` block has one too
        return is_jitted(kind.dispatcher) and _names_ours(kind.dispatcher.py_func)
    if isinstance(kind, types.Function):
        return _is_ours(kind.typing_key)
    return "QuantizedArray" in kind.name  # a container's name has those of its items


def _is_ours(value: Any) -> bool:
    ours = sys.modules["numbamm"], qmatmul, matmul, top_k, dequantize
    return any(value is known for known in ours)


def _names_ours(function: Any, seen: frozenset[Any] = frozenset()) -> bool:
    """Whether a function, or an `@njit` function that it calls, names numbamm or its functions."""
    values = [*map(function.__globals__.get, function.__code__.co_names)]
    with contextlib.suppress(ValueError):  # a variable that has no value yet
        values += (cell.cell_contents for cell in function.__closure__ or ())
    callees = {value.py_func for value in values if is_jitted(value)} - seen
    return any(map(_is_ours, values)) or any(_names_ours(f, seen | callees) for f in callees)


raise_errors_from_prange(_may_fail)
