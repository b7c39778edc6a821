import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm

KINDS = ["dense", "q4_0", "q8_0"]


def stored(weight, kind):
    return weight.astype(np.float32) if kind == "dense" else nmm.quantize(weight, kind)


def wide(array):
    return np.asarray(array).astype(np.float64)


@given(
    kind=st.sampled_from(KINDS),
    batch=st.sampled_from([(), (0,), (3,), (2, 1), (2, 3, 4)]),
    shape=st.tuples(st.integers(0, 40), st.integers(0, 70)),
    biased=st.booleans(),
)
def test_forward_matches_numpy(kind, batch, shape, biased):
    rng = np.random.default_rng(0)
    weight, bias = stored(rng.normal(size=shape), kind), rng.normal(size=shape[0])
    x = rng.standard_normal((*batch, shape[1]), np.float32)
    layer = nmm.Linear(weight, bias, exact=True) if biased else nmm.QMatMul(weight, exact=True)
    expected = (wide(x) @ wide(weight).T + biased * bias).astype(np.float32)
    assert layer.weight is weight
    assert_allclose(layer(x), expected, atol=2e-5, strict=True)


def test_quantized_forward_is_qmatmul(rng):
    q, bias = nmm.quantize(rng.normal(size=(20, 64)), "q4_0"), rng.normal(size=20)
    x = rng.standard_normal((3, 64), np.float32)
    assert_array_equal(nmm.Linear(q, bias).forward(x), nmm.qmatmul(x, q, bias=bias), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        (np.float16, np.float16),
        (np.float16, ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, np.float32),
        (np.float32, ml_dtypes.bfloat16),
        (np.float32, np.float64),
        (np.float64, np.float32),
    ],
)
def test_dense_results_have_the_dtype_of_x(rng, x_dtype, weight_dtype):
    x, weight = rng.normal(size=(3, 50)).astype(x_dtype), rng.normal(size=(7, 50))
    weight, bias = weight.astype(weight_dtype), weight[:, 0].astype(weight_dtype)
    result = nmm.Linear(weight, bias).forward(x)
    assert result.dtype == x_dtype
    expected = wide(x) @ wide(weight).T + wide(bias)
    floor = 1e-13 if x_dtype == np.float64 else 1e-5
    assert_allclose(wide(result), expected, float(ml_dtypes.finfo(x_dtype).eps), floor)


def test_bias_is_added_before_rounding():
    x, weight = np.full(2, 200, np.float16), np.full((2, 2), 200, np.float16)
    assert_array_equal(nmm.Linear(weight, [-79999, 0]).forward(x), [1, np.inf])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("slots", [(), (1,), (2,)])
def test_gather_forward(rng, kind, slots):
    weight, bias = stored(rng.normal(size=(5, 19, 40)), kind), rng.normal(size=(5, 19))
    x, indices = rng.standard_normal((6, *slots, 40), np.float32), rng.integers(5, size=(6, 2))
    products = wide(weight)[indices] @ wide(x).reshape(6, -1, 40, 1)
    result = nmm.Linear(weight, bias, exact=True).gather_forward(x, indices)
    expected = (products[..., 0] + bias[indices]).astype(np.float32)
    assert_allclose(result, expected, atol=2e-5, strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ids", [17, [], [3, 4, 5], [[39, 0], [0, 7]], np.array([9, 1], np.uint8)])
def test_embedding(rng, kind, ids):
    weight = stored(rng.normal(size=(40, 50)), kind)
    layer, expected = nmm.Linear(weight, np.ones(40)), np.asarray(weight)[ids]
    assert_array_equal(layer.embedding(ids), expected, strict=True)
    assert_array_equal(layer.embedding(ids, np.float16), expected.astype(np.float16), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_results_never_share_the_weights(rng, kind):
    weight = stored(rng.normal(size=(4, 32)), kind)
    layer, before = nmm.QMatMul(weight), np.array(weight)
    layer.dequantize()[:] = layer.embedding(1)[:] = 0
    assert_array_equal(layer.dequantize(), before, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_quantize_in_place(rng, kind):
    weight, importance = stored(rng.normal(size=(8, 64)), kind), rng.random(64)
    layer = nmm.Linear(weight)
    with pytest.raises(ValueError, match="bits=4"):
        layer.quantize_in_place("q4_0", bits=3)
    assert layer.weight is weight
    layer.quantize_in_place("q4_0", importance=importance)
    expected = nmm.quantize(np.asarray(weight), "q4_0", importance=importance)
    assert_array_equal(layer.weight.to_blocks(), expected.to_blocks())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_dense_delta_keeps_the_dtype(rng, dtype):
    weight, delta = rng.normal(size=(8, 9)).astype(dtype), rng.standard_normal((8, 9), np.float32)
    layer, before = nmm.Linear(weight, np.ones(8)), weight.copy()
    changed = layer.with_delta(delta)
    expected = (before.astype(np.float32) + delta).astype(dtype)
    assert_array_equal(changed.weight, expected, strict=True)
    assert_array_equal(layer.weight, before)
    assert changed.bias is layer.bias


@pytest.mark.parametrize(("kind", "format"), [("q4_0", None), ("q4_0", "q8_0"), ("dense", "q4_0")])
def test_quantized_delta(rng, kind, format):
    weight, importance = stored(rng.normal(size=(2, 8, 64)), kind), rng.random((2, 64))
    delta = rng.standard_normal(weight.shape, np.float32)
    changed = nmm.Linear(weight, exact=True).with_delta(delta, format=format, importance=importance)
    expected = nmm.quantize(np.asarray(weight) + delta, format or kind, importance=importance)
    assert_array_equal(changed.weight.to_blocks(), expected.to_blocks())
    assert repr(changed) == f"Linear(shape=(2, 8, 64), format='{format or kind}', exact=True)"


def test_stats_are_mean_squares_of_tracked_rows(rng):
    layer = nmm.Linear(np.ones((1, 64), np.float16))
    x = (300 * rng.normal(size=(3000, 64))).astype(np.float16)  # the squares overflow float16
    layer.forward(x[:5])
    layer.begin_track_stats()
    for part in x[0], x[:0], x[1:].reshape(1, -1, 64):
        layer.forward(part)
    with pytest.raises(ValueError, match="shape"):
        layer.forward(x[:, :32])
    assert_allclose(layer.end_track_stats(), np.mean(wide(x) ** 2, axis=0), 1e-12)
    layer.begin_track_stats()
    assert_array_equal(layer.end_track_stats(), np.zeros(64), strict=True)


def test_stats_follow_the_routes(rng):
    layer = nmm.Linear(rng.standard_normal((4, 2, 32), np.float32))
    x = rng.standard_normal((3, 32), np.float32)
    layer.begin_track_stats()
    layer.gather_forward(x, [[0, 1], [0, 3], [3, 0]])
    importance, squares = layer.end_track_stats(), wide(x) ** 2
    assert_allclose(importance, [squares.mean(0), squares[0], np.zeros(32), squares[1:].mean(0)])
    layer.quantize_in_place("q4_0", importance=importance)


def test_stats_from_many_threads(rng):
    layer = nmm.Linear(np.ones((1, 4096), np.float32))
    x = rng.integers(9, size=(400, 4096)).astype(np.float32)
    layer.begin_track_stats()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(layer.forward, x))
    assert_array_equal(layer.end_track_stats(), np.mean(wide(x) ** 2, axis=0))


def test_stats_lower_the_error_on_new_inputs(rng):
    weight = rng.standard_normal((64, 256), np.float32)
    seen, new = (rng.normal(size=(2, 100, 256)) * rng.lognormal(size=256)).astype(np.float32)
    plain, tuned = nmm.Linear(weight), nmm.Linear(weight)
    tuned.begin_track_stats()
    tuned.forward(seen)
    tuned.quantize_in_place("q4_0", importance=tuned.end_track_stats())
    plain.quantize_in_place("q4_0")
    errors = [np.linalg.norm(layer(new) - new @ weight.T) for layer in (tuned, plain)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("kind", KINDS)
def test_pickles_while_tracking(rng, kind):
    layer = nmm.Linear(stored(rng.normal(size=(3, 32)), kind), [1, 2, 3])
    x = rng.standard_normal(32, np.float32)
    layer.begin_track_stats()
    expected = layer(x)
    restored = pickle.loads(pickle.dumps(layer))
    assert_array_equal(restored.end_track_stats(), wide(x) ** 2)
    assert_array_equal(restored(x), expected)


W = np.ones((2, 3), np.float16)


def begin_twice():
    layer = nmm.Linear(W)
    layer.begin_track_stats()
    layer.begin_track_stats()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmm.QMatMul(W[0]), ValueError, r"QMatMul: weight must have shape \(N, K\)"),
        (lambda: nmm.Linear(W.astype(int)), TypeError, "Linear: weight must be float16"),
        (lambda: nmm.Linear(W, [1.0]), ValueError, r"bias must have shape \(2,\)"),
        (lambda: nmm.Linear(W, True), TypeError, "bias must hold real numbers"),
        (lambda: nmm.Linear(W, exact="no"), TypeError, "exact"),
        (lambda: nmm.Linear(W)(W.T), ValueError, r"Linear.forward: x must have shape \(..., 3\)"),
        (lambda: nmm.Linear(W)(1.0), ValueError, "x must have shape"),
        (lambda: nmm.Linear(W)([1, 2, 3]), TypeError, "x must be float16"),
        (lambda: nmm.Linear([W])(W), ValueError, "call gather_forward"),
        (lambda: nmm.Linear(W).gather_forward(W, [0, 0]), ValueError, r"\(E, N, K\)"),
        (lambda: nmm.Linear([W]).gather_forward(W, [0, -1]), ValueError, r"indices\[1\] is -1"),
        (lambda: nmm.Linear([W]).embedding(0), ValueError, r"\(N, K\)"),
        (lambda: nmm.QMatMul(W).embedding(2), ValueError, "QMatMul.embedding: ids is 2"),
        (lambda: nmm.QMatMul(W).embedding([-1]), ValueError, r"ids\[0\] is -1"),
        (lambda: nmm.QMatMul(W).embedding([True, False]), TypeError, "integers"),
        (lambda: nmm.QMatMul(W).dequantize(int), TypeError, "dtype must be"),
        (lambda: nmm.Linear(W).with_delta(W[0]), ValueError, r"delta must have shape \(2, 3\)"),
        (lambda: nmm.Linear(W).with_delta(np.full((2, 3), 1e5)), ValueError, "finite in float16"),
        (lambda: nmm.Linear(W).with_delta(W, bits=4), ValueError, "need a format"),
        (lambda: nmm.Linear(W).end_track_stats(), ValueError, "not tracking"),
        (begin_twice, ValueError, "already tracking"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
