import mmap
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.cpu.selection import rows

from .fences import fenced, needs_mprotect

MODES = "largest", "smallest", "magnitude"
ONE_THREAD = {"NUMBAMM_NUM_THREADS": "1"}
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [bool, *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]


def stable_order(a, mode):
    """The best first along the last axis, by NumPy's stable sort, which puts NaN last."""
    if a.dtype.kind in "iub":
        wide = a.astype(object) + 0
    else:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            wide = a.astype(np.longdouble if a.dtype == np.longdouble else np.float64)
    keys = wide if mode == "smallest" else -wide if mode == "largest" else -abs(wide)
    return np.argsort(keys, kind="stable")


def check(a, ks, mode="largest", axis=-1):
    order = stable_order(np.moveaxis(a, axis, -1), mode)
    for k in np.atleast_1d(ks):
        for sort in True, False:
            expected = np.moveaxis(order[..., :k] if sort else np.sort(order[..., :k]), -1, axis)
            values, indices = nmm.top_k(a, k, axis=axis, mode=mode, sorted=sort)
            assert_array_equal(indices, expected, strict=True)
            assert values.dtype == a.dtype
            if a.dtype == np.longdouble:  # its padding bytes are arbitrary
                assert_array_equal(values, np.take_along_axis(a, expected, axis))
            else:
                assert values.tobytes() == np.take_along_axis(a, expected, axis).tobytes()


def test_ties_go_to_the_lower_index():
    for k in range(1, 6):
        assert nmm.top_k([1, 2, 5, 4, 5], k)[1].tolist() == [2, 4, 3, 1, 0][:k]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("zeros", [[-0.0, 0.0], [0.0, -0.0]])
def test_zeros_of_either_sign_tie(zeros, mode):
    values, indices = nmm.top_k(zeros, 1, mode=mode)
    assert indices.tolist() == [0]
    assert np.signbit(values[0]) == np.signbit(zeros[0])


@pytest.mark.parametrize("dtype", [*FLOATS, np.longdouble])
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_comes_last(nan, dtype):
    a = np.array([nan, 1, np.inf, -np.inf], dtype)
    assert nmm.top_k(a, 2)[1].tolist() == [2, 1]
    assert nmm.top_k(a, 2, mode="smallest")[1].tolist() == [3, 1]
    assert nmm.top_k(a, 4, mode="magnitude")[1].tolist() == [2, 3, 1, 0]


def test_empty_results():
    assert [r.shape for r in nmm.top_k(np.ones((10, 5)), 0)] == [(10, 0)] * 2
    assert [r.shape for r in nmm.top_k(np.ones((0, 5)), 2)] == [(0, 2)] * 2
    assert [r.shape for r in nmm.top_k(np.ones((3, 0)), 0)] == [(3, 0)] * 2


def test_integers_never_pass_through_floats():
    assert nmm.top_k(np.array([-128, 127], np.int8), 1, mode="magnitude")[1] == 0
    assert nmm.top_k(np.array([2**53, 2**53 + 1]), 1)[1] == 1


def test_float16_index_past_its_own_range():
    a = np.zeros(70001, np.float16)
    a[70000] = 1
    assert nmm.top_k(a, 1)[1] == 70000


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, ">f4", ml_dtypes.float8_e4m3fn])
def test_any_bits_of_every_dtype(dtype, mode, rng):
    size = np.dtype(dtype).itemsize
    raw = rng.integers(0, 2 if dtype is bool else 256, (2, 5003, size), np.uint8)
    if dtype is not bool:
        raw[1] = rng.choice([0, 0x7F, 0x80, 0xFF], raw[1].shape)  # extremes, and many ties
    a = raw.view(dtype)[..., 0]
    check(a, [1, 50, 700, 5003], mode)
    check(a[:, :4998].reshape(-1, 7), [1, 3, 7], mode)


@pytest.mark.parametrize("mode", MODES)
def test_long_doubles_keep_their_precision(mode, rng):
    steps = rng.integers(0, 50, (3, 100)) * np.finfo(np.longdouble).eps
    check((1 + steps) * rng.choice([-1, 1], steps.shape), 10, mode)


def orders(n):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(n, np.float32)
    return {
        "constant": np.ones(n, np.float32),
        "rising": np.arange(n, dtype=np.float32),
        "falling": -np.arange(n, dtype=np.float32),
        "zeros": noise * (rng.random(n) < 0.001),
        "spikes": noise + np.float32(100) * (np.arange(n) % 128 == 0),
        "unlike rows": noise * np.repeat(rng.lognormal(0, 3, 100).astype(np.float32), n // 100),
        "nan": np.full(n, np.nan, np.float32),
        "greatest": np.full(n, 2**31 - 1, np.int32),
    }


@pytest.mark.parametrize("order", orders(100))
def test_a_million_values_in_awkward_orders(order):
    a = orders(10**6)[order]
    check(a, [1, 1000, a.size // 2])


@pytest.mark.parametrize("order", orders(100))
@pytest.mark.parametrize("sample", [{"samples": 0}, {"sample_rank": 1}, {"sample_rank": 200}])
def test_exact_whatever_the_sample_says(order, sample, monkeypatch, set_threads):
    """With no floor, one that is far too high, and one so low that the buffer keeps filling."""
    plan = rows._divide
    monkeypatch.setattr("numbamm.cpu.device.plan_top_k", rows.plan_top_k.__wrapped__)
    monkeypatch.setattr(rows, "_divide", lambda *sizes: plan(*sizes)._replace(**sample))
    set_threads(3)
    check(orders(200_000)[order], [1, 5000])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads(threads, set_threads, rng):
    set_threads(threads)
    a = rng.integers(-40, 40, 400_000).astype(np.float64)
    check(a, [1, 4000, 390_000], "magnitude")
    check(a.reshape(2, -1), 3000)
    check(a.reshape(-1, 4), 2)  # in several batches


def test_python_threads_call_at_once(rng):
    arrays = rng.standard_normal((4, 150_000), np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda a: check(a, [10, 100, 1000]), arrays))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::2],
        lambda a: a[:, ::-1, ::-3],
        lambda a: a.T,
        lambda a: np.broadcast_to(a[:, :1], a.shape),
        lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    ],
)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_strides_and_axis(view, axis, rng):
    check(view(rng.standard_normal((6, 5, 2100), np.float32)), 3, axis=axis)


def test_axis_none_flattens():
    values, indices = nmm.top_k(np.array([[1, 9], [7, 3]]).T, 2, axis=None)
    assert (values.tolist(), indices.tolist()) == ([9, 7], [2, 1])


@given(
    st.integers(0, 2**32),
    st.integers(1, 3),
    st.integers(1, 6000) | st.integers(1, 70),
    st.sampled_from([2, 30, 10**6]),
    st.sampled_from(MODES),
    st.sampled_from([np.float32, np.float64, np.int16]),
    st.data(),
)
def test_equals_a_stable_sort(seed, count, length, spread, mode, dtype, data):
    a = np.random.default_rng(seed).integers(-spread, spread, (count, length)).astype(dtype)
    check(a, data.draw(st.integers(0, length)), mode)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_short_rows_of_every_length(dtype, rng):
    for length in range(1, 50):
        a = rng.choice([np.nan, -np.inf, -2, -0.0, 0, 1, 2], (length, 9)).astype(dtype)
        check(a, [1, (length + 1) // 2, length], rng.choice(MODES), axis=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_few_distinct_values_far_apart(dtype, rng):
    check(rng.choice([-1e18, -1, 0, 3, 1e18], 300_000).astype(dtype), range(1, 300_000, 49_999))


@needs_mprotect
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_nothing_beyond_an_array_is_read(dtype, rng):
    room = fenced(dtype)
    room[:] = rng.integers(-99, 99, room.size)
    for length in *range(1, 70), 1023, 1025, room.size:
        for a in room[:length], room[-length:], room[length - 1 :: -1], room[: -length - 1 : -1]:
            check(a, min(length, 5))


def test_a_new_shape_compiles_nothing():
    script = """
import numpy as np, numbamm as nmm
from numbamm.cpu import compiler
nmm.top_k(np.ones(3, "f4"), 1)
loaded = set(compiler._engines)
nmm.top_k(np.ones((2, 5000), "f4"), 200)
assert set(compiler._engines) == loaded
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | ONE_THREAD, check=True)


def test_past_two_to_the_31_elements():
    size = 2**31 + 1000
    a = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.int8)  # untouched pages are free
    a[[5, 2**31, size - 1]] = 1, 3, 2
    values, indices = nmm.top_k(a, 4)
    assert (values.tolist(), indices.tolist()) == ([3, 2, 1, 0], [2**31, size - 1, 5, 0])


@pytest.mark.parametrize("dtype", [np.complex64, np.clongdouble])
def test_complex_numbers_go_in_numpys_order(rng, dtype):
    parts = rng.choice([-1.0, 0.0, 2.0, np.inf, np.nan], (2, 3, 60))
    a = np.empty((3, 60), dtype)
    a.real, a.imag = parts
    for mode, keys in ("smallest", a), ("largest", -a), ("magnitude", -abs(a)):
        values, indices = nmm.top_k(a, 50, mode=mode)
        assert np.array_equal(indices, np.argsort(keys, kind="stable")[:, :50])
        assert np.array_equal(values, np.take_along_axis(a, indices, 1), equal_nan=True)
    assert nmm.top_k(dtype([1 + 9j, 2 - 1j, 2]), 2)[1].tolist() == [2, 1]


@pytest.mark.parametrize("step", [1, 2])
def test_scratch_does_not_grow_with_the_input(step, set_threads, rng):
    set_threads(2)
    a, peaks = rng.standard_normal(4_000_000, np.float32), []
    for size in 400_000, 4_000_000:
        nmm.top_k(a[:size:step], 1000)
        tracemalloc.start()
        nmm.top_k(a[:size:step], 1000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < 300_000


@pytest.mark.parametrize(
    ("a", "k", "options", "error", "words"),
    [
        (np.ones((10, 5)), -1, {}, ValueError, "k must be 0 to 5"),
        (np.ones((10, 5)), 6, {}, ValueError, "got 6"),
        ([1.0], 1.0, {}, TypeError, "k must be an integer"),
        ([1.0], True, {}, TypeError, "k must be an integer"),
        ([1.0], 1, {"axis": 1}, ValueError, "axis 1"),
        ([1.0], 1, {"axis": 2**70}, ValueError, "axis"),
        ([1.0], 1, {"axis": 0.0}, TypeError, "axis must be an integer"),
        (1.0, 1, {}, ValueError, "dimension 0"),
        ([1.0], 1, {"mode": "biggest"}, ValueError, "'biggest'"),
        ([1.0], 1, {"mode": None}, TypeError, "mode"),
        ([1.0], 1, {"sorted": "no"}, TypeError, "sorted"),
        (["a"], 1, {}, TypeError, "real numbers"),
        ([None], 1, {}, TypeError, "real numbers"),
        (np.array([1], "m8[s]"), 1, {}, TypeError, "real numbers"),
        (np.ma.array([1.0]), 1, {}, TypeError, "masked"),
    ],
)
def test_bad_arguments(a, k, options, error, words):
    with pytest.raises(error, match=f"top_k: .*{words}"):
        nmm.top_k(a, k, **options)
