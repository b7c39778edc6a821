"""What the writers add to a file's metadata, so that `load` gives back what they were given."""

from collections.abc import Collection, Mapping
from typing import Any

from . import verbatim
from .dialects.llama_cpp import possible_scales
from .dialects.unclaimed import Unclaimed
from .entries import Entry
from .gguf import ARCHITECTURE


def marked(
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Entry],
    pieces: Collection[str],
    *,
    to_gguf: bool,
) -> Mapping[str, Any]:
    """`metadata`, and a list of the tensors that `load` would take for codes or scales, if any.

    `pieces` are those that really are a maker's codes and scales.
    """
    if verbatim.KEY in metadata:
        raise ValueError(f"save: the metadata key {verbatim.KEY} is reserved")
    unclaimed = Unclaimed(tensors, tensors, has_config=False)
    doubtful = {name for name in tensors if unclaimed.why_not_weights(name)}
    doubtful.update(*possible_scales(tensors, metadata).values())
    own = doubtful.difference(pieces)
    # Even an empty list tells a file from those of release 0.1.0, unless its architecture does.
    is_needed = own or (doubtful and not (to_gguf and ARCHITECTURE in metadata))
    return {**metadata, verbatim.KEY: verbatim.describe(own)} if is_needed else metadata
