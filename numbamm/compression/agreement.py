"""Sharing a failure, or a disagreement, among the ranks, so that none is left waiting."""

import hashlib
import json

import numpy as np

from .._errors import NonFiniteGradientError
from .collectives import Collectives

# A status is a place here, plus 1.
_ERRORS = NonFiniteGradientError, TypeError, ValueError, MemoryError, RuntimeError


def agree(call: str, peers: Collectives, outcome: str | Exception) -> None:
    """Return if all ranks have the same text, a JSON object of what they hold.

    Otherwise all raise. The error is that of the lowest rank that has one.
    """
    status, text = 0, outcome
    if not isinstance(text, str):
        kinds = (number for number, kind in enumerate(_ERRORS, 1) if isinstance(outcome, kind))
        status, text = next(kinds, len(_ERRORS)), str(outcome) or repr(outcome)
    data = text.encode(errors="backslashreplace")
    digest = int.from_bytes(hashlib.sha256(data).digest()[:7])
    statuses, digests = peers.gather_numbers([status, digest]).T
    failed, differing = np.flatnonzero(statuses), np.flatnonzero(digests != digests[0])
    if not (failed.size or differing.size):
        return

    ranks = [failed[0]] if failed.size else [0, differing[0]]
    messages = peers.gather(data if peers.rank in ranks else b"")
    texts = [messages[rank].tobytes().decode() for rank in ranks]
    if failed.size:
        reason = texts[0].removeprefix(f"{call}: ")
        error = _ERRORS[statuses[ranks[0]] - 1](f"{call}: on rank {ranks[0]}, {reason}")
        raise error from outcome if isinstance(outcome, Exception) else None
    ours, theirs = map(json.loads, texts)
    key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
    first, other = (
        f"{key}: {each[key]}" if key in each else f"no {key}" for each in (ours, theirs)
    )
    raise ValueError(
        f"{call}: the ranks' names, shapes, dtypes and settings must agree, but rank 0 has {first}"
        f" and rank {ranks[1]} has {other}"
    )
