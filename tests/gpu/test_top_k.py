"""The CPU's cases, against NumPy's stable sort, at lengths that reach each set of kernels."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.gpu.selection import driver
from numbamm.gpu.selection.keys import key_rule

from ..selection import test_top_k as cpu
from ..selection.test_top_k import FLOATS, INTEGERS, MODES, orders, stable_order
from .conftest import has_hardware, on_cpu

pytestmark = pytest.mark.usefixtures("gpu")

test_ties_go_to_the_lower_index = cpu.test_ties_go_to_the_lower_index
test_zeros_of_either_sign_tie = cpu.test_zeros_of_either_sign_tie
test_nan_comes_last = cpu.test_nan_comes_last
test_empty_results = cpu.test_empty_results
test_integers_never_pass_through_floats = cpu.test_integers_never_pass_through_floats
test_float16_index_past_its_own_range = cpu.test_float16_index_past_its_own_range
test_long_doubles_keep_their_precision = cpu.test_long_doubles_keep_their_precision
test_axis_none_flattens = cpu.test_axis_none_flattens
test_bad_arguments = cpu.test_bad_arguments


@pytest.fixture
def check(gpu):
    def on_the_device(a, k, mode="largest", sort=True, axis=-1, view=lambda a: a):
        values, indices = nmm.top_k(view(gpu.asarray(a)), k, axis=axis, mode=mode, sorted=sort)
        a, axis = (view(a).ravel(), 0) if axis is None else (view(a), axis)
        best = stable_order(np.moveaxis(a, axis, -1), mode)[..., :k]
        expected = np.moveaxis(best if sort else np.sort(best), -1, axis)
        assert_array_equal(indices.get(), expected, strict=True)
        assert values.dtype == a.dtype
        assert values.get().tobytes() == np.take_along_axis(a, expected, axis).tobytes()

    return on_the_device


@pytest.fixture
def all_rows_are_long(monkeypatch):
    """Small arrays then take the path of huge ones."""
    monkeypatch.setattr(driver, "_MEDIUM", 0)
    monkeypatch.setattr(driver, "_VOCABULARY", 0)


def any_bits(rng, dtype, length):
    raw = rng.integers(0, 2 if dtype is bool else 256, (2, length, np.dtype(dtype).itemsize), "u1")
    if dtype is not bool:
        raw[1] = rng.choice([0, 0x7F, 0x80, 0xFF], raw[1].shape)  # extremes, and many ties
    return raw.view(dtype)[..., 0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_any_bits_of_every_dtype(dtype, mode, rng, check):
    a = any_bits(rng, dtype, 1001)
    check(a, 50, mode)
    check(a.reshape(-1, 7), 7, mode)


@pytest.mark.parametrize("dtype", [">f4", ">i2", ml_dtypes.float8_e4m3fn])
def test_dtypes_that_only_the_host_has(dtype, rng, launched):
    cpu.check(any_bits(rng, dtype, 200), 9, "magnitude")
    assert launched


@pytest.mark.slow
@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [("i1", "magnitude"), ("f2", "smallest"), ("f4", "largest"), ("u8", "smallest")],
)
def test_long_rows_and_long_sorts_of_every_size(dtype, mode, rng, check):
    a = any_bits(rng, dtype, 5003)
    check(a, 30, mode, sort=False)
    check(a, 1100, mode)


@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize("order", orders(100))
def test_awkward_orders(order, check):
    check(orders(30_000)[order], 300, sort=False)


@pytest.mark.parametrize(("k", "sort"), [(1, True), (50, False), (1024, True)])
def test_a_vocabulary_takes_two_launches(k, sort, check, launched):
    rows = {name: row[3:] for name, row in orders(20_000).items()}
    check(np.stack([rows[order] for order in ("rising", "constant", "spikes")]), k, sort=sort)
    assert len(launched) == 2


@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize("k", [1, 66_000])
def test_the_fewest_and_the_most(k, rng, check):
    check(rng.standard_normal(66_000, np.float32), k, sort=False)


@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize("floor", [1, 300])
def test_exact_whatever_the_sample_says(floor, monkeypatch, check):
    """A floor that is far too high, and one so low that the list overflows. Some rows cope."""
    monkeypatch.setattr(driver, "_sampling", lambda length, k: (400, floor, 500))
    rows = orders(6000)
    check(np.stack([rows[order] for order in ("rising", "constant", "spikes")]), 200, sort=False)


def test_a_sample_leaves_few_to_search(gpu, rng):
    rows = np.stack([a for a in orders(70_000).values() if a.dtype == np.float32][:6])
    context, rule = gpu._device, key_rule(rows.dtype, "largest")
    source, _ = driver._shortlisted(context, context.tensor(rows), 700, rule)
    assert all(700 <= count < 2000 for count in context.read(source.listed))


def test_more_rows_than_a_grid_holds(monkeypatch, rng, check):
    monkeypatch.setattr(driver, "_ROWS", 2)
    check(rng.standard_normal((5, 300), np.float32), 4)


def test_host_rows_travel_in_batches(make_gpu, rng, launched):
    with make_gpu(batch_size=2, dynamic_batching=False):
        cpu.check(rng.standard_normal((20, 5), np.float32), 3, axis=0)
    assert len(launched) == 2 * 3


@pytest.mark.parametrize(
    "view", [lambda a: a[1:], lambda a: a[::2], lambda a: a[:, ::-1, ::-3], lambda a: a.T]
)
@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_any_strides_and_axis(view, axis, rng, check):
    check(rng.standard_normal((5, 3, 131), np.float32), 2, axis=axis, view=view)


@pytest.mark.parametrize(("shape", "k"), [((10, 5), 0), ((0, 5), 2), ((3, 0), 0)])
def test_empty_arrays_on_the_device(shape, k, check):
    check(np.ones(shape, np.float32), k)


def test_complex_numbers_on_the_device_are_refused(context):
    a = context.cuda.export(context.zeros(3, np.complex64))
    with pytest.raises(TypeError, match=r"top_k: .* complex64"):
        nmm.top_k(a, 1)


@pytest.mark.parametrize("seed", range(20))
def test_equals_a_stable_sort(seed, check, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(driver, "_MEDIUM", rng.choice([1000, 10_000]))
    shape = rng.integers(1, 4), rng.integers(1, rng.choice([140, 6000, 6000]))
    spread, dtype = rng.choice([2, 30, 10**6]), rng.choice(["f4", "i2"])
    k = int(shape[1] ** rng.random())
    check(rng.integers(-spread, spread, shape).astype(dtype), k, rng.choice(MODES), seed % 2 == 0)


@pytest.mark.parametrize("length", [128, 129, 1024, 1025])
def test_whole_rows_at_the_edges_of_each_method(length, rng, check):
    check(rng.integers(-9, 9, (1, length), np.int8), length)


@pytest.mark.parametrize(("dtype", "length"), [("f4", 1 << 26), ("i1", 2**31 + 1000)])
def test_full_size_on_hardware(dtype, length, gpu, rng):
    if not has_hardware():
        pytest.skip("too large to interpret")
    a = np.resize((rng.standard_normal(1_000_003) * 20).astype(dtype), length)
    a[-1] = 127
    found = nmm.top_k(gpu.asarray(a), 1 << 20)
    with on_cpu():
        for got, expected in zip(found, nmm.top_k(a, 1 << 20), strict=True):
            assert_array_equal(got.get(), expected)
