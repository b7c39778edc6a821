"""What a call costs from `@njit` code, beside the same call from Python, on the least work."""

from typing import Any

from ..suites.jit import repeaters
from .timing import print_table, race

_CALLS = 2000


def _row(name: str, repeat: Any, arguments: tuple[Any, ...]) -> list[str]:
    repeat(3, *arguments)
    times = race(
        {
            "compiled": lambda: repeat(_CALLS, *arguments),
            "python": lambda: [repeat.call(*arguments) for _ in range(_CALLS)],
        }
    )
    return [f"`{name}`", *(f"{1e6 * seconds / _CALLS:.2f}" for seconds in times.values())]


def report() -> None:
    print_table(["call", "from `@njit`, µs", "from Python, µs"], (_row(*r) for r in repeaters()))
