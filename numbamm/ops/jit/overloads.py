"""Letting Numba's overloads have annotations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def annotated(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Hide them from Numba, which wants the same on an overload and on its implementation."""

    @functools.wraps(typer)
    def choose(*types: Any, **more: Any) -> Any:
        implementation = typer(*types, **more)
        if implementation:
            implementation.__annotations__ = {}
        return implementation

    typer.__annotations__ = {}
    choose.__signature__ = inspect.signature(typer)  # type: ignore[attr-defined]
    return choose
