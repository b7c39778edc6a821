"""How much of a gradient is sent."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from .._checks import flag, real_number


@dataclasses.dataclass(frozen=True)
class GradientCompressionConfig:
    """Whether gradients are compressed, and how hard.

    Parameters
    ----------
    enabled : bool
        If false, gradients pass through whole.
    top_k_fraction : float
        From 0 to 1. A tensor of n elements sends `min(n, max(1, ceil(n * top_k_fraction)))`.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.GradientCompressionConfig(enabled=True)
    GradientCompressionConfig(enabled=True, top_k_fraction=0.1)
    """

    enabled: bool = False
    top_k_fraction: float = 0.1

    def __post_init__(self) -> None:
        call = "GradientCompressionConfig"
        fraction = real_number(call, "top_k_fraction", self.top_k_fraction)
        if not 0 <= fraction <= 1:
            raise ValueError(f"{call}: top_k_fraction must be 0 to 1, got {fraction}")
        object.__setattr__(self, "enabled", flag(call, "enabled", self.enabled))
        object.__setattr__(self, "top_k_fraction", fraction)


def patterns(call: str, name: str, value: Any) -> tuple[str, ...]:
    """A sequence of strings, or one alone."""
    is_one = isinstance(value, str) or not isinstance(value, Iterable)
    items = (value,) if is_one else tuple(value)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{call}: {name} must be a sequence of str, got {value!r}")
    return items
