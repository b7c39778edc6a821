"""Reading a call's gradients, and grouping them so that small tensors share their passes."""

import collections
import fnmatch
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT_DTYPES, native
from ..device.choice import CPU, device_for
from ..device.host import LONGEST_SEGMENT, describe
from ..device.protocol import Device
from ..ops.arguments import operand
from .batch import Extents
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
_LISTS = list, tuple, collections.deque, collections.UserList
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


def label(name: str) -> str:
    return f"gradient {name!r}" if name else "the gradient"


def check_names(call: str, names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{call}: a name must be a str, got {type(name).__name__}")


def group_gradients(
    call: str, gradients: Mapping[str, Any], enabled: bool, whole: tuple[str, ...]
) -> tuple[Partition, list[Group], list[list[Any]], list[Device]]:
    """The tensors' partition, and each part's group, arrays and device.

    Small arrays on the host come out contiguous and in native byte order.
    """
    names, arrays, devices = tuple(gradients), tuple(gradients.values()), [CPU] * len(gradients)
    signature: object = describe(arrays) if device_for(call) is CPU else None
    if signature is None:
        devices = [device_for(call, value) for value in arrays]
        arrays = tuple(_as_tensor(call, name, value) for name, value in gradients.items())
        signature = tuple(
            (array.shape, array.dtype, device is CPU)
            for array, device in zip(arrays, devices, strict=True)
        )
    if not (plan := _kept_plan(names, signature, enabled, whole)):
        plan[:] = _plan(call, names, arrays, devices, enabled, whole)
    partition, groups = plan
    devices = [each[0] for each in partition.split(devices)]
    return partition, groups, partition.split(arrays), devices


def _as_tensor(call: str, name: str, value: Any) -> Any:
    is_list = isinstance(value, _LISTS)
    if is_list and _holds_arrays(value):
        raise TypeError(
            f"{call}: {label(name)} is a {type(value).__name__} of arrays; give a dict with a name"
            " for each, or stack them if they are one tensor"
        )
    array = operand(call, label(name), value)
    if is_list and array.dtype.kind == "i":  # as in [4, -3, 2]
        return np.asarray(array, np.float64)
    is_small = isinstance(array, np.ndarray) and array.size <= LONGEST_SEGMENT
    return np.asarray(array, native(array.dtype), order="C") if is_small else array


def _holds_arrays(items: Iterable[Any]) -> bool:
    return any(
        _holds_arrays(item)
        if isinstance(item, _LISTS)
        else hasattr(item, "shape") and not isinstance(item, np.generic)
        for item in items
    )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.lru_cache(_PLANS_KEPT)
def _kept_plan(*_key: object) -> list[Any]:
    """Where the result of `_plan` is kept. It is empty at first."""
    return []


def _plan(
    call: str,
    names: tuple[str, ...],
    arrays: tuple[Any, ...],
    devices: list[Device],
    enabled: bool,
    whole: tuple[str, ...],
) -> tuple[Partition, list[Group]]:
    check_names(call, names)
    keys: list[Any] = []
    for name, array, device in zip(names, arrays, devices, strict=True):
        if not (is_integer(dtype := native(array.dtype)) or dtype in FLOAT_DTYPES):
            allowed = "float16, bfloat16, float32, float64 or integers"
            raise TypeError(f"{call}: {label(name)} must be {allowed}, got {array.dtype}")
        exempt = is_integer(dtype) or _matches(name, whole)
        is_gradient = not (is_integer(dtype) or _matches(name, BATCH_NORM_STATISTICS))
        is_alone = device is not CPU or (enabled and not exempt and array.size > LONGEST_SEGMENT)
        keys.append((dtype, exempt, is_gradient, name if is_alone else None))
    partition, shapes = Partition(keys), [array.shape for array in arrays]
    members = zip(partition.split(names), partition.split(shapes), partition.keys, strict=True)
    return partition, [Group(tuple(n), Extents(s), *key[:3]) for n, s, key in members]
