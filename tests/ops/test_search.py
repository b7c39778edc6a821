import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.ops import search


def test_the_nearest_rows_are_numpys(rng):
    q = nmm.quantize(rng.standard_normal((999, 64), np.float32), "q4_0")
    rows, x = np.asarray(q, np.float64), rng.standard_normal((2, 3, 64), np.float32)
    values, indices = nmm.qmatmul_top_k(x, q, 5, bias=-(rows**2).sum(1) / 2, exact=True)
    distances = ((x[..., None, :] - rows) ** 2).sum(-1)
    assert_array_equal(indices, distances.argsort()[..., :5], strict=True)
    assert_allclose((x**2).sum(-1, keepdims=True) - 2 * values, np.sort(distances)[..., :5], 1e-5)


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([np.float32, ml_dtypes.bfloat16]),
    st.sampled_from(["largest", "smallest", "magnitude"]),
    st.booleans(),
    st.sampled_from([0, 1, 3, 40, 700]),
)
def test_any_tiles_give_the_bits_of_top_k(seed, dtype, mode, sort, k):
    """There are few different rows, so ties abound, and one query and some biases are NaN."""
    rng = np.random.default_rng(seed)
    q = nmm.quantize(rng.standard_normal((9, 32)), "q4_0")[rng.integers(9, size=720)]
    q = q[rng.integers(20) :]
    x = rng.standard_normal((32, rng.integers(12))).astype(dtype).T
    x[5:6, 0] = np.nan
    options = {"bias": rng.choice([0, 1, np.nan], len(q)), "scale": -0.5} if seed % 2 else {}
    expected = nmm.top_k(nmm.qmatmul(x, q, **options), k, mode=mode, sorted=sort)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_SCORES_PER_THREAD", int(rng.integers(1, 300)))
        patch.setattr(search, "_MOST_QUERIES", 5)
        values, indices = nmm.qmatmul_top_k(x, q, k, mode=mode, sorted=sort, **options)
    assert_array_equal(indices, expected[1], strict=True)
    assert (values.dtype, values.tobytes()) == (dtype, expected[0].tobytes())


def test_the_scores_are_never_all_held(rng, set_threads):
    set_threads(2)
    q = nmm.quantize(rng.standard_normal((50_000, 32), np.float32), "q4_0")
    x = rng.standard_normal((1000, 32), np.float32)
    nmm.qmatmul_top_k(x[:1], q, 10)
    tracemalloc.start()
    nmm.qmatmul_top_k(x, q, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(x) * len(q) / 8


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"k": 5}, ValueError),
        ({"k": -1}, ValueError),
        ({"k": 1.0}, TypeError),
        ({"x": np.ones(31)}, ValueError),
        ({"x": np.ones(32, int)}, TypeError),
        ({"q": np.ones((4, 32))}, TypeError),
        ({"bias": np.ones(3)}, ValueError),
        ({"mode": "nearest"}, ValueError),
    ],
)
def test_bad_arguments(changes, error):
    given = {"x": np.ones(32), "q": nmm.quantize(np.ones((4, 32)), "q4_0"), "k": 1} | changes
    with pytest.raises(error, match="qmatmul_top_k"):
        nmm.qmatmul_top_k(given.pop("x"), given.pop("q"), given.pop("k"), **given)
