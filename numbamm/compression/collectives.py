"""The three collective calls that an all-reduce needs, for messages of any size."""

import abc
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
ROUND_BYTES = 1 << 30  # in one call of a library: many count bytes and offsets in 32 bits


class Collectives(abc.ABC):
    """A rank's view of its peers, which counts its bytes. All must make the same calls."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.sent = self.received = 0

    def add(self, array: NDArray[Any]) -> None:
        """Replace a flat array by its sum over the ranks."""
        step = ROUND_BYTES // array.itemsize
        for start in range(0, array.size, step):
            self._all_reduce(array[start : start + step])
        self.sent += array.nbytes
        self.received += 2 * (self.size - 1) * array.nbytes // self.size  # as a ring moves them

    def gather_numbers(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Each rank's numbers, as a row. All must have as many."""
        data = np.array(numbers, np.int64).view(np.uint8)
        lengths = np.full(self.size, data.size)
        self._count(data.size, lengths)
        return self._gather_round(data, lengths).view(np.int64).reshape(self.size, -1)

    def gather(self, message: bytes) -> list[Bytes]:
        """Each rank's message."""
        data, lengths = np.frombuffer(message, np.uint8), self.gather_numbers([len(message)])[:, 0]
        self._count(data.size, lengths)
        return self._in_rounds(
            lambda part, counts: self._gather_round(data[part], counts), lengths, lengths.max()
        )

    def exchange(self, messages: Sequence[bytes]) -> list[Bytes]:
        """Send message i to rank i, and give what each rank sent to this one."""
        parts = [np.frombuffer(message, np.uint8) for message in messages]
        sizes = [part.size for part in parts]
        headers = np.array([sizes, [max(sizes)] * self.size], np.int64).T.copy().view(np.uint8)
        header_lengths = np.full(self.size, headers.shape[1])
        headers = self._exchange_round(list(headers), header_lengths)
        lengths, longest = headers.view(np.int64).reshape(self.size, -1).T
        self._count(sum(sizes) - sizes[self.rank] + headers.size, lengths + header_lengths)
        return self._in_rounds(
            lambda part, counts: self._exchange_round([data[part] for data in parts], counts),
            lengths,
            longest.max(),
        )

    def _in_rounds(
        self, carry: Callable[[slice, Any], Bytes], lengths: NDArray[np.int64], longest: int
    ) -> list[Bytes]:
        """What arrives. `carry` moves a part of each message, and is told those parts' lengths."""
        step, rounds = ROUND_BYTES // self.size, []
        for start in range(0, max(1, longest), step):
            counts = (lengths - start).clip(0, step)
            rounds.append(np.split(carry(slice(start, start + step), counts), counts.cumsum()[:-1]))
        return [*map(np.concatenate, zip(*rounds, strict=True))] if rounds[1:] else rounds[0]

    def _gather_round(self, data: Bytes, lengths: NDArray[np.int64]) -> Bytes:
        out = np.empty(lengths.sum(), np.uint8)
        self._all_gather(data, out, lengths.tolist())
        return out

    def _exchange_round(self, parts: list[Bytes], lengths: NDArray[np.int64]) -> Bytes:
        out = np.empty(lengths.sum(), np.uint8)
        self._all_to_all(np.concatenate(parts), [p.size for p in parts], out, lengths.tolist())
        return out

    def _count(self, sent: int, lengths: NDArray[np.int64]) -> None:
        self.sent += sent
        self.received += int(lengths.sum() - lengths[self.rank])

    @abc.abstractmethod
    def _all_reduce(self, array: NDArray[Any]) -> None: ...

    @abc.abstractmethod
    def _all_gather(self, data: Bytes, out: Bytes, lengths: list[int]) -> None: ...

    @abc.abstractmethod
    def _all_to_all(
        self, data: Bytes, data_lengths: list[int], out: Bytes, lengths: list[int]
    ) -> None: ...


class MpiCollectives(Collectives):
    def __init__(self, call: str, comm: Any) -> None:
        mpi = sys.modules.get("mpi4py.MPI")  # whoever has a communicator has imported it
        if mpi is None or not isinstance(comm, mpi.Intracomm):
            got = type(comm).__name__
            raise TypeError(f"{call}: comm must be an mpi4py intracommunicator, got {got}")
        if comm == mpi.COMM_NULL:
            raise ValueError(f"{call}: comm is a null communicator")
        super().__init__(comm.Get_rank(), comm.Get_size())
        self._comm, self._in_place = comm, mpi.IN_PLACE

    def _all_reduce(self, array: NDArray[Any]) -> None:
        self._comm.Allreduce(self._in_place, array)

    def _all_gather(self, data: Bytes, out: Bytes, lengths: list[int]) -> None:
        self._comm.Allgatherv(data, [out, lengths])

    def _all_to_all(
        self, data: Bytes, data_lengths: list[int], out: Bytes, lengths: list[int]
    ) -> None:
        self._comm.Alltoallv([data, data_lengths], [out, lengths])
