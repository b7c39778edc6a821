"""What each rank does for test_allreduce.py. A failed assertion aborts them all."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.compression import collectives

from .test_compressor import compressor, frozen


def gradients(rank, step):
    rng = np.random.default_rng([rank, step])
    shapes = {"weight": (300, 301), "bias": (7,), "empty": (0, 2), "scalar": ()}
    order = list(shapes)[:: -1 if rank % 2 else 1]
    return {name: rng.standard_normal(shapes[name], np.float32) for name in order}


def all_ranks_get_the_mean_of_the_packets(comm):
    """Each rank has its own settings, so the messages differ in length."""
    options = [{}, {"value_dtype": "int8"}, {"value_dtype": "bfloat16"}, {"error_feedback": False}]
    twins = [compressor(0.01 * (1 + rank), **options[rank]) for rank in range(comm.size)]
    ours = compressor(0.01 * (1 + comm.rank), **options[comm.rank])
    for step in range(3):
        means = ours.allreduce(gradients(comm.rank, step), comm)
        packets = [twin.compress(gradients(rank, step)) for rank, twin in enumerate(twins)]
        assert list(means) == list(packets[comm.rank])
        for name, mean in means.items():
            total = sum(named[name].to_dense().astype(np.float64) for named in packets)
            assert_array_equal(mean, np.float32(total / comm.size), strict=True)
        assert comm.allgather(frozen(means)) == [frozen(means)] * comm.size
    assert frozen(ours.state_dict()) == frozen(twins[comm.rank].state_dict())


def plain_arrays_and_sub_communicators_work(comm):
    whole = nmm.GradientCompressor(nmm.GradientCompressionConfig())
    assert whole.allreduce(np.full(2, 60000, np.float16), comm).tolist() == [60000] * 2
    assert whole.allreduce({}, comm) == {}
    mean = whole.allreduce(np.float32([comm.rank]), comm.Split(comm.rank % 2), name="rank")
    assert mean == np.mean(range(comm.rank % 2, comm.size, 2))


class Unreadable:
    def __array__(self, *_, **__):
        raise OSError("the disk is gone")


def bad_input_on_one_rank_raises_on_all(comm):
    ours, good, last = compressor(0.5), np.ones(4, np.float32), comm.size - 1
    ours.allreduce({"a": good}, comm)
    before = frozen(ours.state_dict())
    for bad, error, words in [
        (
            {"a": good, "b": good * np.nan},
            nmm.NonFiniteGradientError,
            f"on rank {last}, gradient 'b' must be",
        ),
        ({"a": good[:3], "b": good}, ValueError, f"on rank {last}, gradient 'a' has shape"),
        ({"a": good, "b": "text"}, TypeError, f"on rank {last}"),
        ({"a": good, "b": Unreadable()}, RuntimeError, "the disk is gone"),
        ({"a": good, "b": good[:3]}, ValueError, rf"rank {last} has 'b': float32\[3\]"),
        ({"a": good, "c": good}, ValueError, "must agree"),
        ({}, ValueError, "must agree"),
        (good, ValueError, f"on rank {last}, error feedback needs a name"),
    ]:
        with pytest.raises(error, match=words):
            ours.allreduce(bad if comm.rank == last else {"a": good, "b": good}, comm)
        assert frozen(ours.state_dict()) == before
    assert ours.allreduce({"a": good}, comm)["a"].tolist() == [0, 0, 2, 2]


def main():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    all_ranks_get_the_mean_of_the_packets(comm)
    plain_arrays_and_sub_communicators_work(comm)
    with mock.patch.object(collectives, "ROUND_BYTES", 1024):
        all_ranks_get_the_mean_of_the_packets(comm)
    bad_input_on_one_rank_raises_on_all(comm)
    with pytest.raises(ValueError, match="null communicator"):
        compressor(0.5).allreduce([1.0], comm.Split(MPI.UNDEFINED), "w")
    finished = comm.reduce(1)
    if comm.rank == 0:
        print(f"{finished} ranks passed")


if __name__ == "__main__":
    main()
