"""The checks of `arguments`, for an array that may lie on a GPU and stays there."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..gpu.context import Context
from ..gpu.copying import contiguous
from ..gpu.device import is_device_array
from ..gpu.tensor import Tensor
from .arguments import as_float_array, as_real_array
from .placement import Array, blocks, context_for, operand, refuse_in_recording

_ON_HOST = frozenset({np.ndarray, type(None)})


def find_context(call: str, *values: Any, resident: Any = None) -> Context | None:
    """`context_for`, but quick where all is plainly on the host. `resident` has a `_device_id`."""
    on_host = resident is None or resident._device_id is None
    if on_host and not blocks and _ON_HOST.issuperset(map(type, values)):
        return None
    return context_for(call, resident, *values)


def float_operand(call: str, name: str, value: Any) -> Array:
    if type(value) is np.ndarray or not (isinstance(value, Tensor) or is_device_array(value)):
        return as_float_array(call, name, value)
    as_float_array(call, name, np.empty(0, value.dtype))
    return operand(call, name, value)


def real_operand(call: str, name: str, value: Any) -> Array:
    if type(value) is np.ndarray or not (isinstance(value, Tensor) or is_device_array(value)):
        return as_real_array(call, name, value)
    as_real_array(call, name, np.empty(0, value.dtype))
    return operand(call, name, value)


def on_device(context: Context, array: Array, dtype: DTypeLike) -> Tensor:
    """Contiguous and of this dtype. It may be the array itself."""
    if isinstance(array, Tensor):
        return contiguous(context, array, dtype)
    with np.errstate(all="ignore"):  # as in the kernels, overflow is a quiet infinity
        return context.tensor(array.astype(dtype, copy=False))


def on_host(value: Any) -> Any:
    """A copy of a device array, and anything else as it is."""
    if not is_device_array(value):
        return value
    refuse_in_recording("read a device array, such as indices, on the host")
    return value.get()
