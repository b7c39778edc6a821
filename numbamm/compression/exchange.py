"""Packets from every rank to every rank, over MPI, with failures shared in the same way.

Every rank makes the same two collective calls whatever its input, so none is left waiting.
"""

import hashlib
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .packet import CompressedGradient

_CALL = "GradientCompressor.allreduce"
_ERRORS = TypeError, ValueError, MemoryError, RuntimeError  # a status is a place here, plus 1
_STATUS, _LENGTH, _LAYOUT, _TEXT_LENGTH = range(4)


def check_communicator(comm: Any) -> None:
    mpi = sys.modules.get("mpi4py.MPI")  # whoever has a communicator has imported it
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        got = type(comm).__name__
        raise TypeError(f"{_CALL}: comm must be an mpi4py intracommunicator, got {got}")
    if comm == mpi.COMM_NULL:
        raise ValueError(f"{_CALL}: comm is a null communicator")


def pack(packets: Mapping[str, CompressedGradient]) -> tuple[bytes, str]:
    """A rank's message, in order of name, and a description that all ranks must agree on."""
    ordered = sorted(packets.items())
    parts = [packet.to_bytes() for _, packet in ordered]
    lengths = np.array([len(part) for part in parts], "<i8").tobytes()
    layout = ", ".join(f"{name!r}: {p.values.dtype}{list(p.shape)}" for name, p in ordered)
    return b"".join([lengths, *parts]), layout


def unpack(
    message: NDArray[np.uint8], own: Mapping[str, CompressedGradient]
) -> dict[str, CompressedGradient]:
    start, packets = 8 * len(own), {}
    for name, length in zip(sorted(own), message[:start].view("<i8").tolist(), strict=True):
        size = math.prod(own[name].shape)
        packets[name] = CompressedGradient.from_bytes(message[start : start + length], size)
        start += length
    return packets


def exchange(comm: Any, outcome: tuple[bytes, str] | Exception) -> list[NDArray[np.uint8]]:
    """Every rank's message. If any rank has an error instead, all raise the lowest such rank's."""
    if isinstance(outcome, Exception):
        kinds = (number for number, kind in enumerate(_ERRORS, 1) if isinstance(outcome, kind))
        status, message, layout = next(kinds, len(_ERRORS)), b"", str(outcome) or repr(outcome)
    else:
        status, (message, layout) = 0, outcome
    text = layout.encode(errors="backslashreplace")
    digest = int.from_bytes(hashlib.sha256(text).digest()[:7])
    headers = np.empty((comm.Get_size(), 4), np.int64)
    comm.Allgather(np.array([status, len(message), digest, len(text)], np.int64), headers)
    failed = np.flatnonzero(headers[:, _STATUS])
    differing = np.flatnonzero(headers[:, _LAYOUT] != headers[0, _LAYOUT])
    if not (failed.size or differing.size):
        return _gather(comm, message, headers[:, _LENGTH])

    texts = [part.tobytes().decode() for part in _gather(comm, text, headers[:, _TEXT_LENGTH])]
    if failed.size:
        reason = texts[failed[0]].removeprefix(f"{_CALL}: ")
        error = _ERRORS[headers[failed[0], _STATUS] - 1](f"{_CALL}: on rank {failed[0]}, {reason}")
        raise error from outcome if isinstance(outcome, Exception) else None
    theirs = f"rank 0 has {{{texts[0]}}} and rank {differing[0]} has {{{texts[differing[0]]}}}"
    raise ValueError(f"{_CALL}: the ranks' names, shapes and dtypes must agree, but {theirs}")


def _gather(comm: Any, data: bytes, lengths: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
    received = np.empty(lengths.sum(), np.uint8)
    comm.Allgatherv(np.frombuffer(data, np.uint8), [received, lengths.tolist()])
    return np.split(received, lengths.cumsum()[:-1])
