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
from .checkpoint import Contents, Tensor
from .entries import Entry
from .files import FileData, check_shape, opened, printable, quoted, refusal, view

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
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | {k: 8 * v.itemsize for k, v in DTYPES.items()}


def read_safetensors(path: Path) -> Contents:
    try:
        with opened(path) as (data, same_file), safe_open(same_file, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
            metadata = dict(sorted((file.metadata() or {}).items()))
    except SafetensorError as error:
        raise refusal(path, f"not a sound safetensors file: {printable(error)}") from None
    # The package has checked that the tensors follow the header and each other without a gap.
    offset = start = 8 + int.from_bytes(data[:8], "little")
    entries = {}
    for name, (dtype, shape) in headers.items():
        check_shape(path, name, shape)
        if dtype not in _BITS:  # from a newer package; without its size, the rest can't be found
            raise refusal(path, _unreadable(name, dtype))
        make = partial(_tensor, path, data, offset, name, dtype, shape)
        size = math.prod(shape) * _BITS[dtype] // 8
        held = FLOAT4 if dtype == "F4" else DTYPES.get(dtype)
        format = dtype.lower() if held is None else held.name
        entries[name] = Entry(make, format, tuple(shape), size, held, supported=held is not None)
        offset += size
    if offset != len(data):
        raise refusal(path, "the file changed while it was being opened")
    header = data[8:start]
    is_ours = described.KEY in metadata or verbatim.has_our_padding(header, entries, metadata)
    if described.KEY in metadata:
        entries = described.join_parts(path, entries, metadata.pop(described.KEY))
    own = frozenset(entries if is_ours else ())
    if verbatim.KEY in metadata:
        own = verbatim.listed(path, metadata.pop(verbatim.KEY))
    return Contents({**entries}, metadata, own)


def _tensor(
    path: Path, data: FileData, offset: int, name: str, dtype: str, shape: list[int]
) -> Tensor:
    if dtype in DTYPES:
        return view(data, offset, DTYPES[dtype], shape)
    if dtype != "F4":
        raise refusal(path, _unreadable(name, dtype))
    # NumPy has no packed types, so these take a byte each. The low nibble comes first.
    pairs = view(data, offset, np.uint8, (math.prod(shape) // 2,))
    codes = np.stack([pairs & 15, pairs >> 4], axis=1)
    values: NDArray[Any] = codes.reshape(shape).view(FLOAT4)
    values.flags.writeable = False
    return values


def _unreadable(name: str, dtype: str) -> str:
    return f"{quoted(name)} has dtype {dtype}; the dtypes read are {', '.join(DTYPES)}, F4"
