"""Reading a call's gradients, and grouping them so that small tensors share their passes."""

import fnmatch
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT_DTYPES, native
from ..device.choice import CPU, device_for
from ..device.host import LONGEST_SEGMENT
from ..device.protocol import Device
from ..ops.arguments import operand
from .batch import Extents, Shape
from .partition import Partition
from .values import is_integer, working_dtype

# As torch, Keras, Flax and Paddle name them.
BATCH_NORM_STATISTICS = (
    "*running_mean",
    "*running_var",
    "*moving_mean*",
    "*moving_variance*",
    "*batch_stats*",
    "*._mean",
    "*._variance",
)
_PLANS_KEPT = 16  # a model has the same tensors at every step


class Group(NamedTuple):
    """Tensors that are laid end to end. One that is large, or on a GPU, is alone."""

    names: tuple[str, ...]
    extents: Extents
    dtype: np.dtype[Any]
    exempt: bool  # from compression, by its name or for being integers
    is_gradient: bool  # so that a loss scale is in it

    def is_like(self, other: "Group | None") -> bool:
        """Whether one memory serves both."""
        return other is self or (
            other is not None
            and (other.names, other.extents.shapes) == (self.names, self.extents.shapes)
            and working_dtype(other.dtype) == working_dtype(self.dtype)
        )


class Rules(NamedTuple):
    """The settings that decide the groups."""

    enabled: bool
    whole: tuple[str, ...]


class Operands(NamedTuple):
    partition: Partition  # of the call's tensors into the groups
    groups: list[Group]
    arrays: list[list[Any]]  # each group's
    devices: list[Device]


def label(name: str) -> str:
    return f"gradient {name!r}" if name else "the gradient"


def read_operands(call: str, gradients: Mapping[str, Any], rules: Rules) -> Operands:
    names, arrays = tuple(gradients), list(gradients.values())
    if set(map(type, arrays)) == {np.ndarray} and device_for(call) is CPU:
        devices = []
    else:
        devices = [device_for(call, value) for value in arrays]
        arrays = [_as_tensor(call, name, value) for name, value in gradients.items()]
    on_gpu = frozenset(place for place, device in enumerate(devices) if device is not CPU)
    shapes, dtypes = [array.shape for array in arrays], [array.dtype for array in arrays]
    partition, groups = _plan(call, names, tuple(shapes), tuple(dtypes), on_gpu, rules)
    devices = [each[0] for each in partition.split(devices)] if on_gpu else [CPU] * len(groups)
    return Operands(partition, groups, partition.split(arrays), devices)


def _as_tensor(call: str, name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return operand(call, label(name), value)
    if _holds_arrays(value):
        raise TypeError(
            f"{call}: {label(name)} is a {type(value).__name__} of arrays; give a dict with a name"
            " for each, or stack them if they are one tensor"
        )
    array = operand(call, label(name), value)
    return np.asarray(array, np.float64) if array.dtype.kind == "i" else array  # as in [4, -3, 2]


def _holds_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        _holds_arrays(item)
        if isinstance(item, list | tuple)
        else hasattr(item, "shape") and not isinstance(item, np.generic)
        for item in items
    )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.lru_cache(_PLANS_KEPT)
def _plan(
    call: str,
    names: tuple[str, ...],
    shapes: tuple[Shape, ...],
    dtypes: tuple[np.dtype[Any], ...],
    on_gpu: frozenset[int],
    rules: Rules,
) -> tuple[Partition, list[Group]]:
    keys: list[Any] = []
    for place, (name, shape, dtype) in enumerate(zip(names, shapes, dtypes, strict=True)):
        if not (is_integer(dtype) or native(dtype) in FLOAT_DTYPES):
            allowed = "float16, bfloat16, float32, float64 or integers"
            raise TypeError(f"{call}: {label(name)} must be {allowed}, got {dtype}")
        exempt = is_integer(dtype) or _matches(name, rules.whole)
        is_gradient = not (is_integer(dtype) or _matches(name, BATCH_NORM_STATISTICS))
        is_large = rules.enabled and not exempt and math.prod(shape) > LONGEST_SEGMENT
        keys.append(
            (native(dtype), exempt, is_gradient, place if is_large or place in on_gpu else None)
        )
    partition = Partition(keys)
    members = zip(partition.split(names), partition.split(shapes), partition.keys, strict=True)
    return partition, [Group(tuple(n), Extents(s), *key[:3]) for n, s, key in members]
