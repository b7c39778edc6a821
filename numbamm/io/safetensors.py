"""The tensors of a safetensors file.

The `safetensors` package parses and checks the header. The arrays are views of our own map,
because the package copies each tensor and has no NumPy types for fp8.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from . import described, verbatim
from .entries import Contents, Entry
from .files import FileData, check_shape, opened, printable, quoted, refusal, refusing, view

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)
_FLOAT6 = "F6_E2M3", "F6_E3M2"


def read_safetensors(path: Path) -> Contents:
    try:
        with opened(path) as (data, same_file), safe_open(same_file, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
            metadata = dict(sorted((file.metadata() or {}).items()))
    except SafetensorError as error:
        raise refusal(path, f"not a sound safetensors file: {printable(error)}") from None
    # The package has checked that the tensors follow the header and each other without a gap.
    offset = start = 8 + int.from_bytes(data[:8], "little")
    entries = {}
    for name, (dtype, shape) in headers.items():
        check_shape(path, name, shape)
        entries[name] = _entry(path, data, offset, name, dtype, shape)
        offset += entries[name].nbytes or 0
    if offset != len(data):
        raise refusal(path, "the file changed while it was being opened")
    header = data[8:start]
    is_ours = described.KEY in metadata or verbatim.has_our_padding(header, entries, metadata)
    if described.KEY in metadata:
        entries = described.join_parts(path, entries, metadata.pop(described.KEY))
    own = frozenset(entries if is_ours else ())
    if verbatim.KEY in metadata:
        own = verbatim.listed(path, metadata.pop(verbatim.KEY))
    return Contents(path, entries, metadata, own)


def _entry(
    path: Path, data: FileData, offset: int, name: str, code: str, shape: tuple[int, ...]
) -> Entry:
    if code in DTYPES:
        return Entry.dense(partial(view, data, offset, DTYPES[code], shape), shape, DTYPES[code])
    if code == "F4":
        make = partial(_unpack_float4, data, offset, shape)
        return Entry(make, FLOAT4.name, shape, math.prod(shape) // 2, FLOAT4)
    problem = f"{quoted(name)} has dtype {code}; the dtypes read are {', '.join(DTYPES)}, F4"
    if code not in _FLOAT6:  # from a newer package; without its size, the rest can't be found
        raise refusal(path, problem)
    size = math.prod(shape) * 6 // 8
    return Entry(refusing(path, problem), code.lower(), shape, size, supported=False)


def _unpack_float4(data: FileData, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """NumPy has no packed types, so these take a byte each. The low nibble comes first."""
    pairs = view(data, offset, np.uint8, (math.prod(shape) // 2,))
    values: NDArray[Any] = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(shape).view(FLOAT4)
    values.flags.writeable = False
    return values
