"""Kernels: declared for each set of constants, and compiled on first use."""

import functools
import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, starmap
from typing import Any, NamedTuple, TypeAlias, get_args, get_type_hints

import numpy as np

from .simt import Pointer, Value
from .tensor import Tensor

Constants: TypeAlias = tuple[Any, ...]
_SINGLE = Pointer, Value


class Program(NamedTuple):
    """What each thread does. The annotations of `body` declare the kernel's parameters.

    A named tuple stands for its fields, which a launch passes one by one. Where their dtypes are
    functions of one dtype, `Annotated[Group, dtype]` gives it.
    """

    body: Callable[..., None]
    threads: int  # in a block
    resident: int = 1  # blocks that must fit a multiprocessor's registers together


class Parameter(NamedTuple):
    is_pointer: bool
    dtype: np.dtype[Any]


class Kernel:
    def __init__(self, name: str, program: Program, instructions: tuple[str, ...] = ()) -> None:
        self.name, self.program, self.instructions = name, program, instructions
        self._kinds = [p.annotation for p in inspect.signature(program.body).parameters.values()]
        self.parameters = [parameter for kind in self._kinds for parameter in _declared(kind)]
        codes = ("Q" if is_pointer else dtype.char for is_pointer, dtype in self.parameters)
        self._format = struct.Struct("".join(f"{code}0q" for code in codes))

    def emit(self, *values: Pointer | Value) -> None:
        """Run the program's body, on a value for each parameter."""
        rest = iter(values)
        classes = (getattr(kind, "__origin__", kind) for kind in self._kinds)
        self.program.body(
            *(next(rest) if c in _SINGLE else c(*islice(rest, len(c._fields))) for c in classes)
        )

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


def _declared(kind: Any, group_dtype: Any = None) -> list[Parameter]:
    base, dtype = get_args(kind) or (kind, None)
    if base not in _SINGLE:
        fields = get_type_hints(base, include_extras=True).values()
        return [parameter for field in fields for parameter in _declared(field, dtype)]
    dtype = dtype(group_dtype) if inspect.isfunction(dtype) else dtype
    return [Parameter(base is Pointer, np.dtype(dtype))]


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
