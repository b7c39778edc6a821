"""Sharing torch's threads."""

from collections.abc import Callable
from typing import Any

import torch

from ..device.host import OpenMp

_openmp = OpenMp(torch._C.__file__)


def on_torchs_threads(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with _openmp.team(torch.get_num_threads()):
        return function(*arguments, **options)
