"""The metadata that `save` writes when it is given none, so that editing a model loses nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import FormatError
from .checkpoint import Checkpoint, origin_of
from .entries import Entry
from .files import quoted
from .folder import Folder
from .loading import read_stored


def inherited_metadata(
    target: Path, tensors: Mapping[str, object], entries: Mapping[str, Entry]
) -> Mapping[str, Any]:
    """That of the model which `tensors` hold whole, or else of the file that they edit."""
    if isinstance(tensors, Checkpoint):
        return tensors.metadata
    origins = {id(origin): origin for tensor in tensors.values() if (origin := origin_of(tensor))}
    whole = [o.metadata for o in origins.values() if o.metadata and o.names <= tensors.keys()]
    if len(whole) == 1:
        return whole[0]
    if not target.is_file():
        return {}
    try:
        old = read_stored(Folder(target.parent), target.name)
    except (FormatError, FileNotFoundError):  # whatever it is, `load` can't have given its tensors
        return {}
    names = old.tensors.keys()
    if not old.metadata or any(origin.names == names for origin in origins.values()):
        return old.metadata
    shared = [name for name in names if name in entries]
    for name in shared:
        if old.tensors[name].shape != entries[name].shape:
            raise ValueError(
                f"save: {quoted(target)} has metadata, which may not fit now that {quoted(name)}"
                " has another shape; pass metadata=load(path).metadata to keep it, or {} to drop it"
            )
    return old.metadata if shared else {}
