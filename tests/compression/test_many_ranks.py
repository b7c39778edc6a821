"""The all-reduce's results and traffic. test_allreduce.py runs it on real MPI."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.compression import collectives

from .peers import run_ranks_as_threads
from .test_compressor import compressor, frozen


def model(rank, step):
    rng = np.random.default_rng([rank, step])
    floats = {"a": (40, 50), "b": (3,), "large": (70_000,), "c": (), "bn.running_var": (6,)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in floats.items()}
    tensors["a"] = tensors["a"].astype(np.float16 if rank % 2 else np.float32)
    return tensors | {"wide": rng.standard_normal(30), "count": np.int64(2**40 + step)}


def dense():
    return nmm.GradientCompressor(nmm.GradientCompressionConfig())


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("options", [{}, {"value_dtype": "int8"}, {"error_feedback": False}])
def test_the_mean_is_that_of_the_packets(ranks, options):
    def train(comm):
        ours = compressor(0.05, **options)
        return [ours.allreduce(model(comm.rank, step), comm) for step in range(3)]

    results = run_ranks_as_threads(ranks, train)
    twins = [compressor(0.05, **options) for _ in range(ranks)]
    for step, means in enumerate(zip(*results, strict=True)):
        assert [frozen(each) for each in means] == [frozen(means[0])] * ranks
        packets = [twin.compress(model(rank, step)) for rank, twin in enumerate(twins)]
        for name, mean in means[0].items():
            total = sum(named[name].to_dense().astype(np.float64) for named in packets)
            expected = np.asarray(total / ranks, "f8" if name in ("wide", "count") else "f4")
            tolerance = 1e-6 if name == "bn.running_var" else 0
            assert_allclose(mean, expected, 0, tolerance, strict=True)


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("tied", [False, True])
def test_the_global_top_k_is_exact_and_loses_nothing(ranks, dtype, tied, rng):
    gradients = rng.standard_normal((ranks, 5000)).astype(dtype)
    gradients = gradients.round() if tied else gradients

    def step(comm):
        ours = compressor(0.02, global_top_k=True)
        return ours.allreduce(gradients[comm.rank], comm, "w"), ours.state_dict()["residual/w"]

    means, residuals = zip(*run_ranks_as_threads(ranks, step), strict=True)
    full = nmm.average_gradients(compressor(0.02).compress(each, "w") for each in gradients)
    expected, top = np.zeros_like(full), np.argsort(-abs(full), kind="stable")[:100]
    expected[top] = full[top]
    assert_array_equal(means, [expected] * ranks)
    assert_allclose(ranks * expected + sum(residuals), gradients.sum(0), atol=1e-5)


def received(ranks, gradient_of, make, steps=1):
    """The most that a rank receives in the last step."""

    def train(comm):
        ours = make()
        for _ in range(steps):
            before = ours.bytes_received
            ours.allreduce(gradient_of(comm.rank), comm, "w")
        return ours.bytes_received - before

    return max(run_ranks_as_threads(ranks, train))


def gaussian(rank):
    return np.random.default_rng(rank).standard_normal(400_000, np.float32)


def test_what_a_rank_receives_does_not_grow_with_the_ranks():
    packet = len(compressor(0.01).compress(gaussian(0), "w").to_bytes())
    crowded = np.where(np.arange(400_000) < 20_000, 100, 1).astype(np.float32)
    for ranks in 4, 16:
        assert (
            packet < received(ranks, lambda _: gaussian(0), lambda: compressor(0.01)) < 2.2 * packet
        )
        for gradient_of in gaussian, lambda rank: gaussian(rank) * crowded:
            most = received(ranks, gradient_of, lambda: compressor(0.01, global_top_k=True))
            assert packet < most < 2.5 * packet


@pytest.mark.parametrize("stripe", [400_000 // 16, 4_000])
def test_ranks_that_each_favour_a_region_share_the_work(stripe):
    def own_region(rank):
        return gaussian(rank) * (np.arange(400_000) // stripe == rank)

    packet = len(compressor(0.01).compress(gaussian(0), "w").to_bytes())
    assert received(16, own_region, lambda: compressor(0.01, global_top_k=True)) < 2.5 * packet


def test_packets_are_gathered_where_that_moves_less():
    packet = len(compressor(0.01, value_dtype="int8").compress(gaussian(0), "w").to_bytes())
    most = received(4, gaussian, lambda: compressor(0.01, value_dtype="int8"), steps=2)
    assert 3 * packet < most < 3.1 * packet


@pytest.mark.parametrize("value", [np.float32(3e38), np.float16(60000), np.int8(127)])
def test_disabled_uses_the_librarys_own_sum_without_overflow(value):
    def step(comm):
        return dense().allreduce(np.full(1000, value), comm), comm.calls

    for mean, calls in run_ranks_as_threads(3, step):
        assert_allclose(mean, float(value), 2e-7)
        assert calls == [("Allgatherv", 48), ("Allreduce", mean.nbytes)]


@pytest.mark.parametrize("make", [dense, lambda: compressor(0.1), lambda: compressor(1.0)])
def test_no_call_passes_the_limit_of_32_bit_counts(make, monkeypatch):
    def train(comm):
        ours = make()
        means = [frozen(ours.allreduce(model(comm.rank, step), comm)) for step in range(2)]
        return means, max(size for _, size in comm.calls)

    expected, largest = run_ranks_as_threads(3, train)[0]
    monkeypatch.setattr(collectives, "ROUND_BYTES", 10_000)
    for means, size in run_ranks_as_threads(3, train):
        assert means == expected
        assert size <= 10_000 < largest


@pytest.mark.parametrize(
    "make", [dense, lambda: compressor(0.1, whole="w"), lambda: compressor(0.1, global_top_k=True)]
)
def test_settings_that_change_the_exchange_must_agree(make):
    def step(comm):
        with pytest.raises(ValueError, match="must agree, but rank 0 has"):
            (make() if comm.rank else compressor(0.1)).allreduce([1.0], comm, "w")
        return True

    assert run_ranks_as_threads(2, step) == [True, True]
