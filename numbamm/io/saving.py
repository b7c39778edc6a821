"""`save`: from a mapping of tensors to the writer of a container."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..ops.arguments import as_array
from ..ops.array import QuantizedArray
from .checkpoint import origin_of
from .entries import Entry
from .files import as_path, quoted
from .gguf_writer import write_gguf
from .inheritance import inherited_metadata
from .safetensors_writer import write_safetensors


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, ArrayLike | QuantizedArray],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write tensors to a GGUF or safetensors file. If that fails, the old file stays whole.

    Parameters
    ----------
    path : str or path
        It ends in ".gguf" or ".safetensors", and may be the file that `tensors` came from.
    tensors : mapping of str to array or QuantizedArray
        safetensors holds any `QuantizedArray`. GGUF holds its own formats, if K is whole blocks.
    metadata : mapping, optional
        Strings for safetensors. GGUF takes numbers and lists too, and NumPy's scalars and arrays
        choose their types. By default it is that of the loaded model which `tensors` hold, or else
        of the file that they are an edit of. Pass `{}` for none.

    Raises
    ------
    TypeError, ValueError
        The container can't hold a tensor or a value, or `path` is a cached download or a part of
        a split file.
    OSError
        The file can't be written.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm, tempfile
    >>> q = nmm.quantize(np.ones((4, 64)), "q4_0")
    >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    ...     nmm.save(f"{folder}/tiny.gguf", {"w": q}, {"layers": np.uint8(1)})
    ...     tensors = nmm.load(f"{folder}/tiny.gguf")
    >>> tensors["w"], tensors.metadata["layers"]
    (QuantizedArray(shape=(4, 64), format='q4_0'), np.uint8(1))
    """
    target = as_path("save", path)
    to_gguf = is_gguf(target)
    _check_names("tensors", tensors)
    entries = {name: _entry(name, tensor) for name, tensor in tensors.items()}
    if metadata is None:
        inherited = inherited_metadata(target, tensors, entries)
        metadata = inherited if to_gguf else as_text(inherited)
    _check_names("metadata", metadata)
    (write_gguf if to_gguf else write_safetensors)(target, entries, metadata, _pieces(tensors))


def _pieces(tensors: Mapping[str, object]) -> set[str]:
    """The names of what `load(..., stored=True)` gave, and of what has taken the place of that."""
    origins = {name: origin for name, t in tensors.items() if (origin := origin_of(t))}
    renamed = {name for name, o in origins.items() if o.pieces and name not in o.names}
    return renamed.union(*{origin.pieces for origin in origins.values()})


def is_gguf(path: Path) -> bool:
    """Whether a file to write is GGUF, as opposed to safetensors."""
    name = path.name.lower()
    if not name.endswith((".gguf", ".safetensors")):
        raise ValueError(f"save: the name must end in .gguf or .safetensors, got {quoted(path)}")
    return name.endswith(".gguf")


def as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Metadata as safetensors can hold it: GGUF's numbers and lists become JSON."""
    return {
        key: value if isinstance(value, str) else json.dumps(as_plain(value))
        for key, value in metadata.items()
    }


def as_plain(value: Any) -> Any:
    """A metadata value in JSON's types. JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, list | np.ndarray):
        return [as_plain(item) for item in value]
    if isinstance(value, np.floating):
        return float(str(value)) if math.isfinite(value) else str(value)  # the shortest digits
    return value.item() if isinstance(value, np.generic) else value


def _check_names(what: str, mapping: object) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"save: {what} must be a mapping, got {type(mapping).__name__}")
    for name in mapping:
        if not isinstance(name, str):
            raise TypeError(f"save: the keys of {what} must be str, got {type(name).__name__}")


def _entry(name: str, tensor: ArrayLike | QuantizedArray) -> Entry:
    if not isinstance(tensor, QuantizedArray):
        tensor = as_array("save", quoted(name), tensor)
    return Entry.of(tensor)
