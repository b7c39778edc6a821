"""Integer arithmetic that works alike on Python's integers, on arrays and within kernels."""

from typing import Any, TypeVar

_Integer = TypeVar("_Integer", bound=Any)


def ceildiv(a: _Integer, b: Any) -> _Integer:
    """`a / b`, rounded up."""
    quotient: _Integer = (a + (b - 1)) // b
    return quotient


def round_up(a: _Integer, multiple: Any) -> _Integer:
    """The least multiple of `multiple` that is at least `a`."""
    rounded: _Integer = ceildiv(a, multiple) * multiple
    return rounded
