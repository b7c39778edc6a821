"""Writing safetensors a tensor at a time, where the package needs all of them in memory.

A quantized array's parts are known only once it has been made, so the header is written last,
into room that was left for it.
"""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._integers import round_up
from ..ops.array import QuantizedArray
from ..ops.stored import take_apart
from . import described
from .atomic import replacing
from .entries import Entry, Tensor
from .files import MAX_HEADER_BYTES, quoted, raw_bytes, shape_problem
from .marking import marked
from .safetensors import DTYPES, FLOAT4

_CODES = {dtype.name: code for code, dtype in DTYPES.items()} | {FLOAT4.name: "F4"}
_METADATA = "__metadata__"
_WORD = 8  # the size of the header's length, and of the largest dtype
_STEP_BYTES = 1 << 22


def write_safetensors(
    path: Path,
    tensors: Mapping[str, Entry],
    metadata: Mapping[str, Any],
    pieces: Collection[str] = (),
) -> None:
    _check_metadata(metadata)
    for name, entry in tensors.items():
        _check_tensor(name, entry)
    metadata = marked(metadata, tensors, pieces, to_gguf=False)
    room = _likely_header_size(tensors, metadata)
    with replacing(path) as file, contextlib.ExitStack() as stack:
        file.seek(_WORD + room)
        body = _Body(file, stack, path.resolve().parent)
        records = {name: _add(body, name, entry(), tensors) for name, entry in tensors.items()}
        if records := {name: record for name, record in records.items() if record}:
            metadata = {**metadata, described.KEY: described.describe(records)}
        header = _json(({_METADATA: dict(metadata)} if metadata else {}) | body.finish())
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(
                f"save: the header takes {len(header)} bytes; the limit is {MAX_HEADER_BYTES}"
            )
        size = max(room, round_up(len(header), _WORD))
        if size > room:
            _move_up(file, _WORD + room, size - room)
        file.seek(0)
        file.write(size.to_bytes(_WORD, "little") + header.ljust(size))


class _Body:
    """The data of a file, with every array aligned.

    The format allows no gaps. So arrays that are not whole words wait in temporary files, and
    follow the rest in falling order of the power of two that divides their size.
    """

    def __init__(self, file: IO[bytes], stack: contextlib.ExitStack, folder: Path) -> None:
        self._stack, self._folder = stack, folder
        self._queues: dict[int, IO[bytes]] = {_WORD: file}
        self._arrays: dict[str, tuple[int, int, dict[str, Any]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def add(self, name: str, array: NDArray[Any]) -> None:
        data = raw_bytes(array)
        if array.dtype == FLOAT4:
            codes = np.asarray(data)
            data = raw_bytes(codes[::2] & 15 | codes[1::2] << 4)
        unit = math.gcd(len(data), _WORD)
        if unit not in self._queues:
            queue = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._queues[unit] = queue
        self._queues[unit].write(data)
        info = {"dtype": _CODES[array.dtype.name], "shape": array.shape}
        self._arrays[name] = unit, len(data), info

    def finish(self) -> dict[str, Any]:
        """Append what has waited, and return the header's entries."""
        for unit in sorted(self._queues, reverse=True)[1:]:
            self._queues[unit].seek(0)
            shutil.copyfileobj(self._queues[unit], self._queues[_WORD], _STEP_BYTES)
        entries, offset = {}, 0
        for name, (_, size, info) in sorted(self._arrays.items(), key=lambda item: -item[1][0]):
            entries[name] = info | {"data_offsets": [offset, offset + size]}
            offset += size
        return entries


def _add(
    body: _Body, name: str, tensor: Tensor, names: Mapping[str, Entry]
) -> dict[str, Any] | None:
    """Write a tensor. A quantized one needs a record in the description, which is returned."""
    if not isinstance(tensor, QuantizedArray):
        body.add(name, tensor)
        return None
    description, parts = take_apart(tensor)
    for part, array in parts.items():
        key = described.part_name(name, part)
        if key in names or key in body:
            raise ValueError(f"save: the name {quoted(key)} is needed for a part of {quoted(name)}")
        _check_shape(key, array.shape)
        body.add(key, array)
    return {"array": description, "parts": list(parts)}


def _check_metadata(metadata: Mapping[str, Any]) -> None:
    if described.KEY in metadata:
        raise ValueError(f"save: the metadata key {described.KEY} is reserved")
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise TypeError(
                f"save: metadata {quoted(key)} is {type(value).__name__}; safetensors holds only"
                " strings, and .gguf holds numbers and lists too"
            )
        _check_text(key)
        _check_text(value)


def _check_tensor(name: str, entry: Entry) -> None:
    _check_text(name)
    if name == _METADATA:
        raise ValueError(f"save: safetensors reserves the name {_METADATA}")
    _check_shape(name, entry.shape)
    if entry.dtype is not None and entry.format not in _CODES:
        raise TypeError(
            f"save: {quoted(name)} is {entry.dtype}; safetensors' dtypes are {', '.join(_CODES)}"
        )
    if entry.format == FLOAT4.name and math.prod(entry.shape) % 2:
        raise ValueError(f"save: fp4 is stored in pairs, but {quoted(name)} has an odd size")


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if problem := shape_problem(name, shape):
        raise ValueError(f"save: {problem}")


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"save: safetensors holds only UTF-8, got {quoted(text)}") from None


def _likely_header_size(tensors: Mapping[str, Entry], metadata: Mapping[str, str]) -> int:
    size = len(_json({_METADATA: dict(metadata)})) + 64
    for name, entry in tensors.items():
        size += (len(name) + 96) * (3 if entry.dtype is None else 1)
    return min(round_up(size, _WORD), MAX_HEADER_BYTES)


def _json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _move_up(file: IO[bytes], start: int, distance: int) -> None:
    """Move everything from `start` on towards the end, the last bytes first."""
    for stop in range(file.seek(0, 2), start, -_STEP_BYTES):
        first = file.seek(max(start, stop - _STEP_BYTES))
        data = file.read(stop - first)
        file.seek(first + distance)
        file.write(data)
