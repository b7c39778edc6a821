"""What a compressor remembers of each tensor, and its stored form."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import native
from .._errors import FormatError
from ..device.choice import CPU
from ..device.protocol import Device
from ..ops.arguments import as_array
from .batch import Shape
from .groups import Group, label
from .values import working_dtype
from .wire import is_possible_shape

_VERSION = 1
_ARRAYS = "residual", "velocity"
_CALL = "GradientCompressor.load_state_dict"


class Memory(NamedTuple):
    """One tensor's, or a group's. A step makes a new one, so a step that fails leaves no trace."""

    shape: Shape  # of a group: its size
    steps: Any = 0  # of a group: an array, with a count for each tensor
    residual: Any = None  # contiguous, as is the velocity
    velocity: Any = None
    device: Device | None = None  # whose buffers they are, or None for NumPy's arrays
    group: Group | None = None

    def on(self, device: Device) -> "Memory":
        """Itself if it is there already, and otherwise a copy."""
        if device is (source := self.device or CPU):
            return self
        with source:
            arrays = [None if a is None else source.read(a) for a in (self.residual, self.velocity)]
        with device:
            residual, velocity = (None if a is None else device.put(a, a.dtype) for a in arrays)
        return self._replace(residual=residual, velocity=velocity, device=device)

    def split(self) -> dict[str, "Memory"]:
        """A copy on the host of the memory of each tensor of a group."""
        assert self.group is not None
        host, extents = self.on(CPU), self.group.extents
        arrays: list[Any] = [
            [tensor.copy() for tensor in extents.split(array)]
            for array in (host.residual, host.velocity)
            if array is not None
        ]
        memories = map(Memory, extents.shapes, self.steps.tolist(), *arrays)
        return dict(zip(self.group.names, memories, strict=True))


# A group's memory is under its first name, so a step replaces one entry. The others give that name.
Memories: TypeAlias = dict[str, Memory | str]


def recall(call: str, memories: Memories, group: Group, fields: tuple[str, ...]) -> Memory:
    """A group's memory. If the group is new, its tensors' memories move to it, in `memories`."""
    memory = memories.get(first := group.names[0])
    if isinstance(memory, Memory) and group.is_like(memory.group):
        return memory
    dtype, parts = working_dtype(group.dtype), []
    for name, shape in zip(group.names, group.extents.shapes, strict=True):
        zeros: Any = (np.zeros(shape, dtype) for _ in fields)
        part = _own(memories, name) if name in memories else Memory(shape, 0, *zeros)
        subject = f"{call}: {label(name)}"
        if part.shape != shape:
            raise ValueError(f"{subject} has shape {shape}, but it had {part.shape} before")
        if fields and part.residual.dtype != dtype:
            raise TypeError(f"{subject} is {dtype}, but its residual is {part.residual.dtype}")
        parts.append(part)
    arrays: dict[str, Any] = {
        field: np.concatenate([getattr(part, field) for part in parts], axis=None)
        for field in fields
    }
    steps = np.array([part.steps for part in parts], np.int64)
    memory = Memory((group.extents.size,), steps, group=group, **arrays)
    memories |= dict.fromkeys(group.names, first) | {first: memory}
    return memory


def _own(memories: Memories, name: str) -> Memory:
    """One tensor's memory. Any group that it is in is split up, in `memories`."""
    memory = memories[name]
    if isinstance(memory, Memory) and memory.group is None:
        return memory
    if isinstance(memory, str):
        _own(memories, memory)
    else:
        memories |= memory.split()
    return _own(memories, name)


def separate(memories: Memories) -> dict[str, Memory]:
    """A copy on the host of each tensor's own memory."""
    tensors: dict[str, Memory] = {}
    for name, memory in memories.items():
        if isinstance(memory, Memory):
            tensors |= {name: copy.deepcopy(memory)} if memory.group is None else memory.split()
    return tensors


def save(memories: Memories) -> dict[str, NDArray[Any]]:
    state = {"version": np.array([_VERSION], np.int64)}
    for name, memory in separate(memories).items():
        state[f"shape/{name}"] = np.array([len(memory.shape), *memory.shape], np.int64)
        state[f"steps/{name}"] = np.array([memory.steps], np.int64)
        for field in _ARRAYS:
            if (array := getattr(memory, field)) is not None:
                state[f"{field}/{name}"] = array
    return state


def load(state: Mapping[str, Any], fields: tuple[str, ...]) -> Memories:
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
