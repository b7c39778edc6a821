"""Ranks as threads of one process, so that tests can have many, and can watch their traffic."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np


class Comm:
    """What numbamm uses of an mpi4py communicator. `calls` has each one's name and bytes."""

    def __init__(self, rank, posted, barrier):
        self.rank, self.size, self.calls = rank, len(posted), []
        self._posted, self._barrier = posted, barrier

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return self.size

    def Allreduce(self, _in_place, array):
        array[:] = sum(self._share(array.copy()))
        self.calls.append(("Allreduce", array.nbytes))

    def Allgatherv(self, data, received):
        self._receive("Allgatherv", self._share(data.copy()), *received)

    def Alltoallv(self, sent, received):
        parts = self._share(np.split(sent[0].copy(), np.cumsum(sent[1])[:-1]))
        self._receive("Alltoallv", [each[self.rank] for each in parts], *received)

    def _receive(self, name, parts, out, lengths):
        assert [part.size for part in parts] == lengths
        out[:] = np.concatenate(parts)
        self.calls.append((name, out.nbytes))

    def _share(self, item):
        self._posted[self.rank] = item
        self._barrier.wait()
        items = list(self._posted)
        self._barrier.wait()
        return items


def run_ranks_as_threads(count, function):
    """What `function(comm)` gives on each rank."""
    posted, barrier = [None] * count, threading.Barrier(count, timeout=300)

    def run(rank):
        try:
            return function(Comm(rank, posted, barrier))
        except threading.BrokenBarrierError:  # another rank has the error to report
            return None
        except BaseException:
            barrier.abort()
            raise

    mpi = types.SimpleNamespace(Intracomm=Comm, COMM_NULL=None, IN_PLACE=None)
    real = sys.modules.get("mpi4py.MPI")
    sys.modules["mpi4py.MPI"] = mpi
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
    finally:
        del sys.modules["mpi4py.MPI"]
        sys.modules.update({"mpi4py.MPI": real} if real else {})
