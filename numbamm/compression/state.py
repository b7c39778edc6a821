"""What a compressor remembers of each tensor, and its stored form."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..gpu.context import Context
from ..ops.arguments import as_array, native
from .wire import is_possible_shape

_VERSION = 1
_ARRAYS = "residual", "velocity"
_CALL = "GradientCompressor.load_state_dict"


@dataclasses.dataclass
class Memory:
    shape: tuple[int, ...]
    steps: int = 0
    residual: Any = None  # contiguous and of `shape`, as is the velocity
    velocity: Any = None
    context: Context | None = None  # whose `Tensor`s they are, or None for NumPy's arrays

    def __post_init__(self) -> None:
        # Kernels write to these, and unpickling may lend read-only memory, as Ray and joblib do.
        for field in _ARRAYS:
            if isinstance(array := getattr(self, field), np.ndarray):
                setattr(self, field, np.require(array, requirements=["C", "W"]))

    def on(self, context: Context | None) -> "Memory":
        """Itself if it is there already, and otherwise a copy on that GPU or on the host."""
        if context is self.context:
            return self
        arrays: tuple[Any, ...] = self.residual, self.velocity
        if self.context is not None:
            with self.context:
                arrays = tuple(None if a is None else self.context.read(a) for a in arrays)
        if context is not None:
            with context:
                arrays = tuple(None if a is None else context.tensor(a) for a in arrays)
        return Memory(self.shape, self.steps, arrays[0], arrays[1], context)

    def __reduce__(self) -> tuple[Any, ...]:
        host = self.on(None)
        return Memory, (self.shape, self.steps, host.residual, host.velocity)


def save(memories: Mapping[str, Memory]) -> dict[str, NDArray[Any]]:
    state = {"version": np.array([_VERSION], np.int64)}
    for name, memory in memories.items():
        state[f"shape/{name}"] = np.array([len(memory.shape), *memory.shape], np.int64)
        state[f"steps/{name}"] = np.array([memory.steps], np.int64)
        host = memory.on(None)
        for field in _ARRAYS:
            if (array := getattr(host, field)) is not None:
                state[f"{field}/{name}"] = array.copy() if host is memory else array
    return state


def load(state: Mapping[str, Any], fields: tuple[str, ...]) -> dict[str, Memory]:
    """`fields` are the arrays that this compressor keeps for each tensor."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{_CALL}: state must be a mapping, got {type(state).__name__}")
    if "version" not in state:
        raise FormatError(f"{_CALL}: this is not a compressor's state: it has no 'version'")
    if (version := _integers(state, "version")) != [_VERSION]:
        raise FormatError(f"{_CALL}: the state has version {version}; only {_VERSION} can be read")
    names = dict.fromkeys(str(key).partition("/")[2] for key in state if "/" in str(key))
    expected = {f"{field}/{name}" for name in names for field in ("shape", "steps", *fields)}
    for problem, keys in ("lacks", expected - set(state)), ("has", set(state) - expected):
        if keys := keys - {"version"}:
            raise FormatError(
                f"{_CALL}: the state {problem} {min(keys, key=str)!r}: it is damaged, or was "
                "saved with other settings of enabled, error_feedback or momentum"
            )
    return {name: _memory(state, name, fields) for name in names}


def _memory(state: Mapping[str, Any], name: str, fields: tuple[str, ...]) -> Memory:
    stored, steps = _integers(state, f"shape/{name}"), _integers(state, f"steps/{name}")
    shape = tuple(stored[1:])
    if stored[:1] != [len(shape)] or not is_possible_shape(shape):
        raise FormatError(f"{_CALL}: the shape of {name!r} is damaged")
    if len(steps) != 1 or not 0 <= steps[0] < 1 << 62:
        raise FormatError(f"{_CALL}: the step count of {name!r} is damaged")
    arrays = {field: _floats(state, f"{field}/{name}", shape) for field in fields}
    if len({array.dtype for array in arrays.values()}) > 1:
        raise FormatError(f"{_CALL}: the residual and velocity of {name!r} differ in dtype")
    return Memory(shape, steps[0], arrays.get("residual"), arrays.get("velocity"))


def _integers(state: Mapping[str, Any], key: str) -> list[int]:
    array = as_array(_CALL, repr(key), state[key])
    if array.dtype.kind not in "iu" or array.ndim != 1 or array.size > 128:
        raise FormatError(f"{_CALL}: {key!r} must be a few integers, got {_describe(array)}")
    return [*map(int, array)]


def _floats(state: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> NDArray[Any]:
    array = as_array(_CALL, repr(key), state[key])
    if native(array.dtype) not in (np.float32, np.float64) or array.shape != shape:
        allowed = f"float32 or float64 of shape {shape}"
        raise FormatError(f"{_CALL}: {key!r} must be {allowed}, got {_describe(array)}")
    if not np.isfinite(array).all():
        raise FormatError(f"{_CALL}: {key!r} holds a value that is not finite")
    return np.array(array, native(array.dtype), order="C")


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} of shape {array.shape}"
