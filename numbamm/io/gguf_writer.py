"""Writing GGUF a tensor at a time. docs/files.md says why `gguf.GGUFWriter` won't do."""

import math
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import FormatError
from .._integers import round_up
from ..formats.table import FORMATS, LAYOUTS
from ..ops.array import QuantizedArray
from .atomic import replacing
from .dialects.llama_cpp import stored_entries
from .entries import Entry, Tensor
from .files import map_file, printable, quoted, raw_bytes, refusal
from .gguf import DENSE_TYPES, SPLIT_KEYS, part_name
from .gguf_header import DEFAULT_ALIGNMENT, MAGIC, parse_header
from .gguf_metadata import encode_string, encode_value
from .marking import marked

_VERSION = 3
_MAX_ALIGNMENT = 1 << 24
_MAX_AXES = 4  # ggml's limit, which is below the reader's
_MAX_NAME_BYTES = 63  # ggml opens no file that has a longer tensor name
_DENSE_IDS = {dtype: kind for kind, dtype in DENSE_TYPES.items()}


def write_gguf(
    path: Path,
    tensors: Mapping[str, Entry],
    metadata: Mapping[str, Any],
    pieces: Collection[str] = (),
) -> None:
    _check_not_a_part(path)
    alignment = _alignment(metadata)
    metadata = marked(metadata, tensors, pieces, to_gguf=True)
    tensors = stored_entries(tensors, metadata)
    header = _header(tensors, metadata, alignment)
    try:  # the reader knows the limits on names and counts
        parse_header(path, header)
    except FormatError as error:
        raise ValueError(f"save: {str(error).removeprefix(str(refusal(path, '')))}") from None
    with replacing(path) as file:
        file.write(header + bytes(-len(header) % alignment))
        for entry in tensors.values():
            size = file.write(_data(entry()))
            file.write(bytes(-size % alignment))


def _check_not_a_part(path: Path) -> None:
    """Without one part, the others are of no use."""
    for name in {part_name(path.name, index) for index in (0, 1)} - {path.name}:
        if path.exists() and path.with_name(name).exists() and _is_split(path):
            raise ValueError(
                f"save: {quoted(path)} is a part of a split model, and replacing it would destroy"
                " the rest; choose another name, or delete the parts first"
            )


def _is_split(path: Path) -> bool:
    try:
        return "split.count" in parse_header(path, map_file(path)).metadata
    except FormatError:
        return False


def _alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    is_integer = type(value) in (int, np.uint32)
    if not is_integer or not 0 < value <= _MAX_ALIGNMENT or int(value).bit_count() != 1:
        raise ValueError(
            "save: general.alignment must be an int or uint32 power of two, up to"
            f" {_MAX_ALIGNMENT}, got {type(value).__name__} {quoted(value)}"
        )
    return int(value)


def _header(tensors: Mapping[str, Entry], metadata: Mapping[str, Any], alignment: int) -> bytes:
    pieces = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        if key in SPLIT_KEYS:
            raise ValueError(f"save: {key} is for a part of a split file, and this is a whole one")
        try:
            pieces += encode_string(key), encode_value(value)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"save: metadata {quoted(key)}: {printable(error)}") from None
    offset = 0
    for name, entry in tensors.items():
        ggml_type, size = _type_and_size(name, entry)
        axes = len(entry.shape)
        pieces.append(_encode_name(name))
        pieces.append(struct.pack(f"<I{axes}QIQ", axes, *entry.shape[::-1], ggml_type, offset))
        offset += round_up(size, alignment)
    return b"".join(pieces)


def _encode_name(name: str) -> bytes:
    data = name.encode("utf-8", "surrogateescape")
    if len(data) > _MAX_NAME_BYTES or b"\0" in data:
        raise ValueError(
            f"save: a tensor's name in GGUF has at most {_MAX_NAME_BYTES} bytes and no NUL, got"
            f" {quoted(name)}; rename it, or save to .safetensors"
        )
    return encode_string(data)


def _type_and_size(name: str, entry: Entry) -> tuple[int, int]:
    if len(entry.shape) > _MAX_AXES:
        raise ValueError(
            f"save: {quoted(name)} has {len(entry.shape)} axes; GGUF allows {_MAX_AXES}"
        )
    if entry.dtype is not None:
        if entry.dtype not in _DENSE_IDS:
            raise TypeError(
                f"save: {quoted(name)} is {entry.dtype}; GGUF's dtypes are"
                f" {', '.join(map(str, _DENSE_IDS))}, and .safetensors has more"
            )
        return _DENSE_IDS[entry.dtype], math.prod(entry.shape) * entry.dtype.itemsize
    layout, columns = LAYOUTS.get(entry.format), entry.shape[-1]
    if layout is None or layout.ggml_type is None:
        problem = f"is {entry.format}, which GGUF lacks"
    elif columns % layout.block_size:
        problem = f"is padded, but GGUF's {layout.name} needs a multiple of {layout.block_size}"
    else:
        return layout.ggml_type, math.prod(entry.shape) // layout.block_size * layout.block_bytes
    fitting = [
        format.name
        for format in FORMATS.values()
        if format.in_gguf and format.can_quantize and not columns % format.block_size
    ]
    raise ValueError(
        f"save: {quoted(name)} {problem}; the formats that fit K = {columns} are"
        f" {', '.join([*fitting, 'float16', 'bfloat16', 'float32'])}, or save to .safetensors"
    )


def _data(tensor: Tensor) -> memoryview:
    return raw_bytes(tensor.to_blocks() if isinstance(tensor, QuantizedArray) else tensor)
