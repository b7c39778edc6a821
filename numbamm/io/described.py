"""Quantized arrays in safetensors: plain tensors, and a description of them in the metadata.

docs/files.md defines the form.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.table import FORMATS
from ..ops.array import QuantizedArray
from ..ops.stored import put_together
from .entries import Entry
from .files import check_shape, printable, quoted, refusal
from .settings import Settings

KEY = "numbamm.quantized"
_VERSION = 1


def part_name(name: str, part: str) -> str:
    return f"{name}:{part}"


def describe(records: Mapping[str, Any]) -> str:
    """The value of `KEY`, from each tensor's {"array": description, "parts": names}."""
    return json.dumps({"version": _VERSION, "tensors": records}, separators=(",", ":"))


def join_parts(path: Path, stored: dict[str, Entry], text: str) -> dict[str, Entry]:
    """The tensors of a file, with each quantized array in the place of its parts."""
    records = Settings.versioned(path, KEY, text, _VERSION).get("tensors")
    if not isinstance(records, dict):
        raise refusal(path, f"{KEY} needs 'tensors', an object")
    owners, joined = {}, {}
    for name, record in records.items():
        if not _is_record(record):
            raise refusal(path, f"{KEY}: {quoted(name)} needs a format, a shape and parts")
        if name in stored:
            raise refusal(path, f"{KEY}: {quoted(name)} is a dense tensor too")
        array, parts = record["array"], {}
        check_shape(path, name, array["shape"])
        for part in record["parts"]:
            key = part_name(name, part)
            if key not in stored or key in owners:
                raise refusal(path, f"{KEY}: the part {quoted(key)} is missing or used twice")
            owners[key], parts[part] = name, stored[key]
        joined[name] = Entry(
            partial(_array, path, name, array, parts),
            array["format"].lower(),
            tuple(array["shape"]),
            sum(part.nbytes or 0 for part in parts.values()),
            supported=array["format"] in FORMATS,
            has_scale="scale" in parts,
        )
    names = dict.fromkeys(owners.get(key, key) for key in stored)
    return {name: joined.get(name) or stored[name] for name in names}


def _is_record(record: Any) -> bool:
    match record:
        case {"array": {"format": str(), "shape": [_, *_] as shape}, "parts": [_, *_] as parts}:
            sizes_are_sound = all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
            return sizes_are_sound and all(isinstance(part, str) for part in parts)
    return False


def _array(
    path: Path, name: str, description: dict[str, Any], parts: dict[str, Entry]
) -> QuantizedArray:
    arrays = {part: np.asarray(make()) for part, make in parts.items()}
    try:
        return put_together(description, arrays)
    except KeyError as error:
        raise refusal(path, f"{quoted(name)} lacks {printable(error)}") from None
    except (TypeError, ValueError) as error:
        raise refusal(path, f"{quoted(name)} can't be read: {printable(error)}") from None
