import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbamm as nmm


def slot_by_slot(x, q, indices, bias=None, **options):
    result = np.empty((*indices.shape, q.shape[1]), x.dtype)
    rows = x[..., None, :] if x.ndim == indices.ndim else x
    rows = np.broadcast_to(rows, (*indices.shape, q.shape[2]))
    for place, expert in np.ndenumerate(indices):
        offsets = None if bias is None else bias[expert]
        result[place] = nmm.qmatmul(rows[place], q[expert], bias=offsets, **options)
    return result


@pytest.fixture
def q(rng):
    return nmm.quantize(rng.normal(size=(4, 40, 40)), "q4_0")


@given(
    format=st.sampled_from(["q4_0", "q8_0"]),
    shape=st.tuples(st.integers(1, 5), st.integers(0, 40), st.sampled_from([0, 1, 32, 100])),
    tokens=st.sampled_from([(), (0,), (1,), (3,), (30,), (2, 3)]),
    slots=st.integers(0, 3),
    layout=st.sampled_from(["shared", "one", "each"]),
    exact=st.booleans(),
    biased=st.booleans(),
)
def test_has_the_bits_of_qmatmul(format, shape, tokens, slots, layout, exact, biased):
    rng = np.random.default_rng(0)
    experts, width, columns = shape
    q = nmm.quantize(rng.normal(size=(experts + 1, width, columns)), format)[1:]
    middle = {"shared": (), "one": (1,), "each": (slots,)}[layout]
    x = rng.standard_normal((*tokens, *middle, columns), np.float32)
    indices = rng.integers(experts, size=(*tokens, slots))
    options = {"bias": rng.normal(size=shape[:2]), "scale": 0.3} if biased else {}
    result = nmm.gather_qmatmul(x, q, indices, exact=exact, **options)
    expected = slot_by_slot(x, q, indices, exact=exact, **options)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ">f4"])
def test_matches_numpy(rng, q, dtype):
    x, bias = rng.normal(size=(18, 80)).astype(dtype)[::-2, ::2], rng.normal(size=(4, 40))
    indices = rng.integers(4, size=(2, 9)).astype(np.uint8).T
    result = nmm.gather_qmatmul(x, q, indices, bias=bias, scale=2)
    weights = nmm.dequantize(q, np.float64)[indices]
    expected = 2 * np.einsum("tk,tsnk->tsn", x.astype(np.float64), weights) + bias[indices]
    assert result.dtype == np.dtype(dtype).newbyteorder("=")
    assert np.linalg.norm(result.astype(np.float64) - expected) < 0.01 * np.linalg.norm(expected)


def test_a_nan_stays_with_its_token(rng, q):
    x = rng.standard_normal((3, 40), np.float32)
    x[1, 5] = np.nan
    is_nan = np.isnan(nmm.gather_qmatmul(x, q, [[0, 1]] * 3))
    assert is_nan[1].all()
    assert not is_nan[::2].any()


@pytest.mark.parametrize("where", ["apart", "strided", "over x", "over bias"])
def test_out(rng, q, where):
    x, bias = rng.standard_normal((2, 2, 2, 40), np.float32)
    indices = np.array([[3, 2], [1, 0]])
    expected = slot_by_slot(x, q, indices, bias.reshape(4, 40))
    out = {
        "apart": np.full_like(x, np.nan),
        "strided": np.full((40, 2, 2), np.nan, np.float32).T,
        "over x": x,
        "over bias": bias,
    }[where]
    assert nmm.gather_qmatmul(x, q, indices, out, bias=bias.reshape(4, 40)) is out
    np.testing.assert_array_equal(out, expected)


def test_out_over_rows_that_slots_share(rng, q):
    out = rng.standard_normal((2, 2, 40), np.float32)
    x, indices = out[:, 0], np.array([[3, 2], [1, 0]])
    expected = slot_by_slot(x, q, indices)
    np.testing.assert_array_equal(nmm.gather_qmatmul(x, q, indices, out), expected)


def test_one_array_serves_calls_of_every_kind(rng, q, set_threads):
    x, bias = rng.normal(size=(9, 40)), rng.normal(size=(4, 40))
    kinds = {}, {"scale": 2}, {"bias": bias}, {"exact": True}, {}
    for threads, dtype, options in itertools.product([1, 3], [np.float32, np.float16], kinds):
        set_threads(threads)
        rows, indices = x.astype(dtype), rng.integers(4, size=(9, 2))
        expected = slot_by_slot(rows, q, indices, **options)
        assert np.array_equal(nmm.gather_qmatmul(rows, q, indices, **options), expected)


def test_experts_wait_in_their_file_until_they_are_used(rng, tmp_path):
    q = nmm.quantize(rng.normal(size=(3, 512, 1024)), "q8_0")
    nmm.save(tmp_path / "experts.gguf", {"w": q})
    mapped, x = nmm.load(tmp_path / "experts.gguf")["w"], rng.normal(size=(1, 1024))
    for indices, is_loaded in ([[2]], False), ([[2]], False), ([[0, 1]], True), ([[1, 2]], True):
        expected = slot_by_slot(x, q, np.array(indices))
        assert np.array_equal(nmm.gather_qmatmul(x, mapped, indices), expected)
        assert mapped._storage.is_loaded == is_loaded


def test_copies_no_weights():
    q = nmm.quantize(np.ones((3, 1001, 1024), np.float32), "q8_0")
    x, indices = np.ones((2, 1024), np.float32), [[2, 0], [1, 2]]
    nmm.gather_qmatmul(x, q, indices)
    tracemalloc.start()
    try:
        nmm.gather_qmatmul(x, q, indices)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < q[0].nbytes / 10


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [[0, 1], [4, 0]]}, ValueError, r"indices\[1, 0\] is 4, .* less than 4"),
        ({"indices": [[0, -1], [0, 0]]}, ValueError, r"indices\[0, 1\] is -1"),
        ({"indices": np.full((2, 2), 2**64 - 1, np.uint64)}, ValueError, str(2**64 - 1)),
        ({"indices": np.zeros((2, 2))}, TypeError, "integers, got float64"),
        ({"indices": np.zeros((2, 2), bool)}, TypeError, "integers, got bool"),
        ({"indices": 0}, ValueError, "got a scalar"),
        ({"x": np.ones((3, 40))}, ValueError, r"\(2, 40\) or \(2, 1, 40\) or \(2, 2, 40\)"),
        ({"x": np.ones((2, 41))}, ValueError, "x must have shape"),
        ({"x": np.ones((2, 40), int)}, TypeError, "x must be float16"),
        ({"q": np.ones((4, 40, 40))}, TypeError, "QuantizedArray"),
        ({"bias": np.ones(40)}, ValueError, r"bias must have shape \(4, 40\)"),
        ({"scale": "2"}, TypeError, "scale"),
        ({"exact": 1}, TypeError, "exact"),
        ({"out": np.ones((2, 2, 40))}, TypeError, "x's dtype"),
        ({"out": np.ones((4, 40), np.float32)}, ValueError, "out must have shape"),
        ({"out": np.broadcast_to(np.float32(0), (2, 2, 40))}, ValueError, "read-only"),
    ],
)
def test_refuses_before_writing(q, change, error, message):
    out = np.zeros((2, 2, 40), np.float32)
    good = {"x": np.ones((2, 40), np.float32), "q": q, "indices": [[0, 1], [2, 3]], "out": out}
    with pytest.raises(error, match=f"^gather_qmatmul: .*{message}"):
        nmm.gather_qmatmul(**good | change)
    assert not out.any()


def test_refuses_one_matrix(q):
    with pytest.raises(ValueError, match=r"\(E, N, K\), got \(40, 40\)"):
        nmm.gather_qmatmul(np.ones((1, 40)), q[0], [[0]])
