"""Many packets as runs of neighbours in their batches, so that their number costs little."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .batch import Batch
from .packet import CompressedGradient, packet_at
from .partition import Partition


class Run(NamedTuple):
    """Neighbouring tensors of a batch."""

    batch: Batch
    first: int
    stop: int


def runs_over(partition: Partition, batches: Sequence[Batch]) -> list[Run]:
    """The tensors in the order of the list that was partitioned, given each group's batch."""
    return [Run(batches[group], first, stop) for group, first, stop in partition.runs]


def runs_of(call: str, packets: Iterable[Any]) -> list[Run]:
    """The packets, or a dict's values, in order."""
    if isinstance(packets, Mapping):
        if isinstance(packets, _PacketDict) and (known := packets._runs) is not None:
            return known
        packets = packets.values()
    runs = []
    for packet in packets:
        if not isinstance(packet, CompressedGradient):
            got = type(packet).__name__
            raise TypeError(f"{call}: each packet must be a CompressedGradient, got {got}")
        runs.append((packet._batch, packet._place, packet._place + 1))
    return _merged(runs)


def one_by_one(runs: Iterable[Run]) -> list[Run]:
    return [Run(batch, n, n + 1) for batch, first, stop in runs for n in range(first, stop)]


def batch_of(runs: Iterable[Run]) -> Batch:
    """Runs of one decoded dtype, end to end."""
    return Batch.join([batch.part(first, stop) for batch, first, stop in _merged(runs)])


def _merged(runs: Iterable[tuple[Batch, int, int]]) -> list[Run]:
    merged: list[list[Any]] = []
    for batch, first, stop in runs:
        if merged and merged[-1][0] is batch and merged[-1][2] == first:
            merged[-1][2] = stop
        else:
            merged.append([batch, first, stop])
    return [*itertools.starmap(Run, merged)]


def packet_dict(names: Iterable[str], runs: list[Run]) -> dict[str, CompressedGradient]:
    packets = _PacketDict(dict.fromkeys(names))
    packets._runs = runs
    return packets


class _PacketDict(dict[str, Any]):
    """A dict that makes its packets when it is first changed, or asked for a value.

    Most are only written or averaged, and making a small tensor's packet takes longer than both.
    """

    _runs: list[Run] | None = None  # until the packets are made

    def _make_packets(self) -> None:
        if (runs := self._runs) is not None:
            packets = [packet_at(b, n) for b, first, stop in runs for n in range(first, stop)]
            dict.update(self, zip(self, packets, strict=True))
            self._runs = None

    def __iter__(self) -> Any:
        """With this overridden, `dict(packets)` and `{**packets}` ask for each value."""
        return dict.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _with_packets(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, _PacketDict):
                argument._make_packets()
        return method(*arguments, **keywords)

    return wrapper


for _name in (
    *("__getitem__", "get", "values", "items", "copy", "__repr__", "__eq__", "__ne__", "__or__"),
    *("__setitem__", "__delitem__", "pop", "popitem", "setdefault", "update", "clear", "__ior__"),
):
    setattr(_PacketDict, _name, _with_packets(getattr(dict, _name)))
