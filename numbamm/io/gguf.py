"""The tensors of a GGUF file, whole or split."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .._integers import round_up
from ..formats.table import LAYOUTS
from ..ops.array import QuantizedArray
from . import verbatim
from .entries import Contents, Entry
from .files import FileData, map_file, quoted, refusal, refusing, view
from .folder import Source
from .gguf_header import Header, TensorInfo, parse_header

_F8_E4M3 = 43
DENSE_TYPES: dict[int, np.dtype[Any]] = {
    0: np.dtype("<f4"),
    1: np.dtype("<f2"),
    24: np.dtype("i1"),
    25: np.dtype("<i2"),
    26: np.dtype("<i4"),
    27: np.dtype("<i8"),
    28: np.dtype("<f8"),
    30: np.dtype(ml_dtypes.bfloat16),
    _F8_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
}
ARCHITECTURE = "general.architecture"
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
_QUANTIZED_TYPES = {t.ggml_type: t for t in LAYOUTS.values() if t.ggml_type is not None}
_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I | re.S)


def part_name(name: str, index: int) -> str:
    """The name of another part of a split file. The name of a whole file comes back as it is."""
    match = _PART_NAME.fullmatch(name)
    if not match:
        return name
    return f"{match['stem']}-{index + 1:05}-of-{match['count']}{match['suffix']}"


def read_gguf(source: Source, name: str, path: Path) -> Contents:
    """The file `name`, which is at `path`, joined with its other parts if it has any."""
    given = _read_part(path)
    count = _split_number(given, "split.count") or 1
    if count == 1:
        return _without_file_keys(given)
    match = _PART_NAME.fullmatch(name)
    if not match or int(match["count"]) != count:
        raise refusal(
            path,
            f"this is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf",
        )
    whole = Contents(path, {}, {})
    part_paths = source.fetch_shards(name, [part_name(name, index) for index in range(count)])
    for index, part_path in enumerate(part_paths):
        part = given if part_path == path else _read_part(part_path)
        place = [_split_number(part, key) for key in ("split.no", "split.count")]
        if place != [index, count]:
            raise refusal(part_path, f"split.no and split.count are {place}, not {[index, count]}")
        if repeated := part.tensors.keys() & whole.tensors.keys():
            raise refusal(part_path, f"{quoted(min(repeated))} is in an earlier part too")
        whole.tensors.update(part.tensors)
        for key, value in part.metadata.items():
            whole.metadata.setdefault(key, value)
    expected = _split_number(whole, "split.tensors.count")
    if expected not in (None, len(whole.tensors)):
        raise refusal(path, f"the parts hold {len(whole.tensors)} tensors, not {expected}")
    return _without_file_keys(whole)


def _split_number(part: Contents, key: str) -> int | None:
    value = part.metadata.get(key)
    if value is not None and not isinstance(value, np.integer):
        raise refusal(part.path, f"{key} must be an integer, got {type(value).__name__}")
    return None if value is None else int(value)


def _without_file_keys(contents: Contents) -> Contents:
    """They describe the files rather than the model, and would be wrong in a saved copy."""
    for key in SPLIT_KEYS:
        contents.metadata.pop(key, None)
    if verbatim.KEY in contents.metadata:
        own = verbatim.listed(contents.path, contents.metadata.pop(verbatim.KEY))
    elif ARCHITECTURE in contents.metadata:
        own = frozenset()
    else:  # no maker's model, but perhaps a file of release 0.1.0, which listed nothing
        dtypes = {name: entry.dtype for name, entry in contents.tensors.items()}
        own = frozenset(name for name, t in dtypes.items() if t is not None and t.kind == "i")
    return contents._replace(verbatim=own)


def _read_part(path: Path) -> Contents:
    data = map_file(path)
    header = parse_header(path, data)
    start = round_up(header.size, header.alignment)
    entries = {
        name: _entry(path, data, start + info.offset, name, info)
        for name, info in header.tensors.items()
    }
    _check_extents(path, header, entries, len(data))
    return Contents(path, entries, header.metadata)


def _entry(path: Path, data: FileData, offset: int, name: str, info: TensorInfo) -> Entry:
    shape, kind = info.shape, info.ggml_type
    if (dtype := DENSE_TYPES.get(kind)) is not None:
        return Entry.dense(partial(view, data, offset, dtype, shape), shape, dtype)
    if (layout := _QUANTIZED_TYPES.get(kind)) is None:
        readable = [*map(str, DENSE_TYPES.values()), *(t.name for t in _QUANTIZED_TYPES.values())]
        format = _type_name(kind)
        problem = (
            f"{quoted(name)} has GGUF type {kind} ({format or 'unknown'});"
            f" the types read are {', '.join(readable)}"
        )
        return Entry(refusing(path, problem), format or f"type {kind}", shape, supported=False)
    if not shape or shape[-1] % layout.block_size:
        raise refusal(
            path,
            f"{quoted(name)} has shape {shape}, but a row of {layout.name} is a multiple of"
            f" {layout.block_size} weights",
        )
    in_bytes = *shape[:-1], layout.blocks_in(shape[-1]) * layout.block_bytes

    def make() -> QuantizedArray:
        return QuantizedArray.from_blocks(view(data, offset, np.uint8, in_bytes), layout.name)

    return Entry(make, layout.name, shape, math.prod(in_bytes))


def _check_extents(path: Path, header: Header, entries: dict[str, Entry], file_size: int) -> None:
    """As in ggml, each tensor must start at the first aligned byte after the one before."""
    start, end, end_is_known = round_up(header.size, header.alignment), header.size, True
    for name, info in header.tensors.items():
        first, expected = start + info.offset, round_up(end, header.alignment)
        if first < expected or first % header.alignment or (end_is_known and first != expected):
            raise refusal(
                path, f"{quoted(name)} has offset {info.offset}, where {expected - start} is next"
            )
        size = entries[name].nbytes
        end, end_is_known = first + (size or 0), size is not None
        if end > file_size:
            raise refusal(
                path,
                f"cut short or damaged: {quoted(name)} of shape {info.shape} runs to byte {end}"
                f" of {file_size}",
            )
    # Some writers leave out the last padding, but none writes a part of it.
    if end_is_known and end < file_size < round_up(end, header.alignment):
        raise refusal(path, f"cut short: the file ends at byte {file_size}, within its padding")
    # Forks of ggml give this number to larger blocks, which only the offsets give away.
    for name, info in [*header.tensors.items()][-1:]:
        if info.ggml_type == _F8_E4M3 and file_size > round_up(end, header.alignment):
            raise refusal(path, f"{quoted(name)} has GGUF type 43, but more bytes than F8_E4M3")


def _type_name(ggml_type: int) -> str | None:
    from gguf import GGMLQuantizationType  # here, to keep it out of `import numbamm`

    try:
        return GGMLQuantizationType(ggml_type).name.lower()
    except ValueError:
        return None
