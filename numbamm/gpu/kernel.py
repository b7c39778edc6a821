"""Kernels: declared for each set of constants, and compiled on first use."""

import functools
import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .simt import Pointer
from .tensor import Tensor

Constants: TypeAlias = tuple[Any, ...]


class Program(NamedTuple):
    """What each thread does. The annotations of `body` declare the kernel's parameters."""

    body: Callable[..., None]
    threads: int  # in a block
    resident: int = 1  # blocks that must fit a multiprocessor's registers together


class Parameter(NamedTuple):
    is_pointer: bool
    dtype: np.dtype[Any]


class Kernel:
    def __init__(self, name: str, program: Program, instructions: tuple[str, ...] = ()) -> None:
        self.name, self.program, self.instructions = name, program, instructions
        kinds = (p.annotation for p in inspect.signature(program.body).parameters.values())
        self.parameters = [
            Parameter(kind.__origin__ is Pointer, np.dtype(kind.__metadata__[0])) for kind in kinds
        ]
        codes = ("Q" if is_pointer else dtype.char for is_pointer, dtype in self.parameters)
        self._format = struct.Struct("".join(f"{code}0q" for code in codes))

    def pack(self, arguments: Sequence[Any]) -> bytes:
        """The arguments in their parameters' dtypes, each at a multiple of 8 bytes."""
        values = [a.address if type(a) is Tensor else 0 if a is None else a for a in arguments]
        try:
            return self._format.pack(*values)
        except (struct.error, OverflowError):
            return self._format.pack(
                *starmap(self._converted, zip(self.parameters, values, strict=True))
            )

    def _converted(self, parameter: Parameter, value: Any) -> Any:
        if parameter.is_pointer:
            return value
        try:
            with np.errstate(over="ignore"):
                return parameter.dtype.type(value if parameter.dtype.kind == "f" else int(value))
        except OverflowError:
            raise ValueError(f"a size of {value} is too large for {self}") from None

    def __repr__(self) -> str:
        return self.name


class Family:
    """The kernels that one function builds. Call it with their constants to get one."""

    def __init__(self, build: Callable[..., Program], examples: dict[Constants, str]) -> None:
        self._build, self._examples = build, examples
        self._name = f"{build.__module__.removeprefix(f'{__package__}.')}.{build.__name__}"
        self._specialise = functools.cache(self._make)

    def __call__(self, *constants: Any) -> Kernel:
        return self._specialise(*constants)

    def examples(self) -> Iterator[Kernel]:
        return (self(*constants) for constants in self._examples)

    def _make(self, *constants: Any) -> Kernel:
        name = f"{self._name}({', '.join(map(repr, constants))})"
        instructions = tuple(self._examples.get(constants, "").split())
        return Kernel(name, self._build(*constants), instructions)


FAMILIES: list[Family] = []


def kernel(examples: dict[Constants, str]) -> Callable[[Callable[..., Program]], Family]:
    """Declare a family of kernels. The reprs of its constants name each in the disk cache.

    `examples` has the constants that tests assemble, each with the machine instructions that
    its speed depends on, such as "HMMA LDSM".
    """

    def declare(build: Callable[..., Program]) -> Family:
        FAMILIES.append(Family(build, examples))
        return FAMILIES[-1]

    return declare
