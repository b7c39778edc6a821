"""A user's own tensors, which `load` must not take for the codes and scales of a layer.

docs/files.md defines the form.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._integers import round_up
from .entries import Entry
from .settings import Settings

KEY = "numbamm.verbatim"
_VERSION = 1


def describe(names: Iterable[str]) -> str:
    """The value of `KEY`."""
    return json.dumps({"version": _VERSION, "tensors": sorted(names)}, separators=(",", ":"))


def listed(path: Path, text: object) -> frozenset[str]:
    """The reverse of `describe`."""
    settings = Settings.versioned(path, KEY, text, _VERSION)
    names = settings.get("tensors")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.refusal(f"{KEY} needs 'tensors', a list of names")
    return frozenset(names)


def has_our_padding(header: bytes, tensors: Mapping[str, Entry], metadata: dict[str, Any]) -> bool:
    """Whether a safetensors header is padded as release 0.1.0, which wrote no `KEY`, padded it."""
    text = json.dumps({"__metadata__": metadata}, separators=(",", ":"), ensure_ascii=False)
    room = len(text.encode()) + 64 + sum(len(name) + 96 for name in tensors)
    return len(header) == round_up(room, 8) and header.endswith(8 * b" ")
