"""Tensors on the CPU as arrays, and back, with no copy. bfloat16 crosses as its bits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._arrays import BFLOAT16

FLOAT_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().resolve_neg()
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: NDArray[Any] = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    return array.view(BFLOAT16) if is_bfloat16 else array


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
