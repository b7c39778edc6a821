import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbamm as nmm
from tests.oracle import FLOAT_DTYPES, GGUF_FORMATS, MAIN_FORMATS, decode, nmse, random_array

both_ways = pytest.mark.parametrize("exact", [False, True], ids=["rounded", "exact"])
BOUNDS = {False: 1e-4, True: 1e-10}


def assert_same_bits(a, b):
    assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@both_ways
@pytest.mark.parametrize("name", GGUF_FORMATS)
class TestEveryFormat:
    @pytest.mark.slow
    def test_matches_float64_with_the_same_bits_in_any_batch(self, name, exact, rng, set_threads):
        q, weights = random_array(name, 150, 2100, rng)
        x = rng.standard_normal((261, 2100), np.float32)
        set_threads(3)
        whole = nmm.qmatmul(x, q, exact=exact)
        assert nmse(whole, x @ weights.T) < BOUNDS[exact]
        for threads in 1, 2:
            set_threads(threads)
            for rows in *range(1, 18), 65:
                assert_same_bits(nmm.qmatmul(x[7 : 7 + rows], q, exact=exact), whole[7 : 7 + rows])

    @pytest.mark.slow
    def test_extreme_codes_do_not_saturate(self, name, exact, rng):
        """Blocks of one repeated byte meet rows that push every product the same way."""
        format = nmm.FORMATS[name]
        ordinary = random_array(name, 1, format.block_size, rng)[0].to_blocks()
        blocks = np.repeat(ordinary, 5, axis=0)
        codes = slice(format.block_bytes // 4 + 1, format.block_bytes - 4)
        blocks[:, codes] = np.array([[0x00], [0xFF], [0x80], [0x77], [0x7F]])
        weights = decode(blocks, name).astype(np.float64)
        x = (127 * np.concatenate([np.sign(weights), -np.sign(weights)] * 2)).astype(np.float32)
        q, expected = nmm.QuantizedArray.from_blocks(blocks, name), x @ weights.T
        for rows in slice(1), slice(1, 2), slice(None):
            result = nmm.qmatmul(x[rows], q, exact=exact)
            assert (abs(result - expected[rows]) <= 1e-4 * abs(expected).max(axis=0)).all()


@settings(max_examples=80)
@given(
    name=st.sampled_from(MAIN_FORMATS),
    exact=st.booleans(),
    leading=st.lists(st.integers(1, 6), max_size=3),
    width=st.integers(1, 200),
    columns=st.integers(1, 1500),
    first=st.integers(0, 20),
    scale=st.floats(-4, 4),
)
def test_any_shape_with_bias_and_scale(name, exact, leading, width, columns, first, scale):
    rng = np.random.default_rng(columns)
    q, weights = random_array(name, first + width + 3, columns, rng)
    q, weights = q[first : first + width], weights[first : first + width]
    x, bias = rng.standard_normal((*leading, columns), np.float32), rng.standard_normal(width)
    result = nmm.qmatmul(x, q, bias=bias, scale=scale, exact=exact)
    assert (result.shape, result.dtype) == ((*leading, width), np.float32)
    # Six standard deviations of the rounding of x, and float32's own rounding.
    spread = abs(scale) * abs(x).max() * np.linalg.norm(weights, axis=1)
    allowed = spread * (1e-5 if exact else 6 / 127 / 12**0.5) + 1e-6 * abs(bias)
    assert (abs(result - (scale * (x @ weights.T) + bias)) <= allowed).all()


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("name", MAIN_FORMATS)
@pytest.mark.parametrize(("width", "columns"), [(1, 32), (17, 96), (17, 544), (32801, 96)])
def test_operands_cut_from_buffers_of_nan(name, exact, width, columns, rng):
    q, weights = random_array(name, width, columns, rng)
    for rows in 0, 1, 7, 33:
        inputs, outputs = (np.full(rows * n + 600, np.nan, np.float32) for n in (columns, width))
        x, out = inputs[300:-300].reshape(rows, columns), outputs[300:-300].reshape(rows, width)
        x[:] = rng.integers(-1, 2, x.shape)  # so that rounding to int8 loses nothing
        assert nmm.qmatmul(x, q, out, exact=exact) is out
        assert (abs(out - x @ weights.T) <= 1e-5 * (abs(x) @ abs(weights).T)).all()
        assert np.isnan(outputs[:300]).all()
        assert np.isnan(outputs[-300:]).all()


@both_ways
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_results_are_rounded_once_to_the_dtype_of_x(dtype, exact, rng):
    q, weights = random_array("q4_0", 37, 100, rng)
    x, bias = rng.standard_normal((5, 100)).astype(dtype), rng.standard_normal(37).astype(dtype)
    result = nmm.qmatmul(x, q, bias=bias, scale=0.25, exact=exact)
    assert result.dtype == dtype
    if dtype == np.float64:
        assert nmse(result, 0.25 * x @ weights.T + bias) < (1e-28 if exact else 1e-4)
    else:
        wide = nmm.qmatmul(x.astype(np.float32), q, bias=bias, scale=0.25, exact=exact)
        assert_same_bits(result, wide.astype(dtype))


@both_ways
def test_scale_rescues_a_float16_overflow(exact):
    q, x = nmm.quantize(np.ones((1, 64)), "q4_0"), np.full(64, 4096, np.float16)
    assert nmm.qmatmul(x, q, scale=1 / 64, exact=exact) == 4096


@both_ways
@pytest.mark.parametrize("name", ["q4_1", *MAIN_FORMATS])
@pytest.mark.parametrize("value", [4000.0, 1e8, 1e-6, 1e37, 1e-38, 1e-42, 0.0])
def test_activations_of_any_size(name, value, exact):
    q, x = nmm.quantize(np.ones((1, 32)), name), np.full(32, value, np.float32)
    np.testing.assert_allclose(nmm.qmatmul(x, q, exact=exact), 32 * float(x[0]), rtol=1e-3)


@both_ways
@pytest.mark.parametrize("size", [1e300, 1e-300])
def test_float64_beyond_the_range_of_float32(size, exact, rng):
    q, weights = random_array("q4_0", 40, 200, rng)
    x = rng.standard_normal((3, 200))
    assert nmse(nmm.qmatmul(x * size, q, exact=exact) / size, x @ weights.T) < BOUNDS[exact]


def test_small_blocks_keep_their_digits_beside_a_huge_one(rng):
    w, x = rng.standard_normal((50, 128)), rng.standard_normal((4, 128), np.float32)
    w[:, :32], x[:, :32] = 0, 1e30
    q = nmm.quantize(w, "q4_0")
    assert nmse(nmm.qmatmul(x, q), x.astype(float) @ nmm.dequantize(q).T) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_an_outlier_meets_its_own_column_of_weights(name, rng):
    q, weights = random_array(name, 40, 512, rng)
    x = rng.standard_normal((512, 512), np.float32) * 1e-12 + np.eye(512, dtype=np.float32)
    np.testing.assert_allclose(nmm.qmatmul(x, q), weights.T, atol=1e-6 * abs(weights).max())


@pytest.mark.parametrize("name", MAIN_FORMATS)
@pytest.mark.parametrize("columns", [100, 256, 4096])
@pytest.mark.parametrize("outliers", [[2000], [-1e20], [1e6, -2000, 100]])
def test_outliers_do_not_erase_their_neighbours(name, columns, outliers, rng):
    w, x = rng.standard_normal((50, columns)), rng.standard_normal((29, columns), np.float32)
    places = rng.choice(columns, len(outliers), replace=False)
    w[:, places], x[::2, places] = 0, outliers
    if name == "q4_k":  # it holds a zero exactly only in a whole group of them
        w[:, np.isin(np.arange(columns) // 32, places // 32)] = 0
    q = nmm.quantize(w, name)
    result = nmm.qmatmul(x, q)
    assert nmse(result, x.astype(float) @ nmm.dequantize(q).T) < 1e-4
    for rows in 1, 2, 7:
        assert_same_bits(nmm.qmatmul(x[:rows], q), result[:rows])


def test_of_too_many_outliers_the_largest_are_kept(rng):
    w, x = rng.standard_normal((50, 1024)), rng.standard_normal((3, 1024), np.float32)
    x[:, ::32], x[:, 32], w[:, 32] = 50, 1e9, 0
    q = nmm.quantize(w, "q4_0")
    assert nmse(nmm.qmatmul(x, q), x.astype(float) @ nmm.dequantize(q).T) < 1e-3


def test_the_most_negative_code():
    block = np.frombuffer(np.float16(1).tobytes() + b"\x80" * 32, np.uint8)
    q = nmm.QuantizedArray.from_blocks(block[None], "q8_0")
    for rows in 1, 20:
        assert (nmm.qmatmul(np.full((rows, 32), -127, np.float32), q) == 520192).all()


@both_ways
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_a_bad_row_stays_in_its_row(name, exact, rng):
    q, _ = random_array(name, 20, 300, rng)
    x = rng.standard_normal((5, 300), np.float32)
    x[1], x[2, 299], x[3, 0] = 1e6, np.nan, np.inf
    result = nmm.qmatmul(x, q, exact=exact)
    assert np.isnan(result[2]).all()
    assert not np.isfinite(result[3]).any()
    for row in 0, 1, 4:
        assert_same_bits(result[row], nmm.qmatmul(x[row], q, exact=exact))


@both_ways
def test_any_strides_and_byte_order(exact, rng, tmp_path):
    q, _ = random_array("q4_0", 20, 64, rng)
    a = rng.standard_normal((64, 64), np.float32)
    (tmp_path / "x").write_bytes(b"." + a.tobytes())
    unaligned = np.memmap(tmp_path / "x", np.float32, "r", 1, a.shape)
    for x in a[::2], a[:, ::-1], a.T, np.broadcast_to(a[0], (2, 3, 64)), unaligned, a.astype(">f4"):
        expected = nmm.qmatmul(np.array(x, np.float32, order="C"), q, exact=exact)
        assert_same_bits(nmm.qmatmul(x, q, exact=exact), expected)


@both_ways
def test_out_may_be_strided_or_overlap_the_inputs(exact, rng):
    q, _ = random_array("q4_0", 64, 64, rng)
    x = rng.standard_normal((64, 64), np.float32)
    expected = nmm.qmatmul(x, q, bias=x[3], exact=exact)
    for out in np.empty((64, 64), np.float32).T, np.empty((64, 64), ">f4"), x:
        assert nmm.qmatmul(x, q, out, bias=x[3], exact=exact) is out
        np.testing.assert_array_equal(out, expected)


def test_empty_products():
    x = np.ones((2, 0), np.float32)
    result = nmm.qmatmul(x, nmm.quantize(np.ones((3, 0)), "q4_0"), bias=[1, 2, 3])
    np.testing.assert_array_equal(result, [[1, 2, 3]] * 2)
    assert nmm.qmatmul(np.ones((2, 8)), nmm.quantize(np.ones((0, 8)), "q4_0")).shape == (2, 0)


def test_the_operator(rng):
    q, _ = random_array("q4_0", 5, 64, rng)
    x = rng.standard_normal((2, 64), np.float32)
    assert_same_bits(x @ q.T, nmm.qmatmul(x, q))
    assert q.T.shape == (64, 5)


READ_ONLY = np.broadcast_to(np.float32(0), (2, 5))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"x": np.ones((2, 63), np.float32)}, ValueError),
        ({"x": np.ones((2, 65), np.float32)}, ValueError),
        ({"x": np.float32(1)}, ValueError),
        ({"x": np.ones((2, 64), int)}, TypeError),
        ({"x": np.ones((2, 64), np.longdouble)}, TypeError),
        ({"x": None}, TypeError),
        ({"q": np.ones((5, 64))}, TypeError),
        ({"out": np.zeros((2, 4), np.float32)}, ValueError),
        ({"out": np.zeros((2, 5))}, TypeError),
        ({"out": READ_ONLY}, ValueError),
        ({"out": [[0.0] * 5] * 2}, TypeError),
        ({"bias": np.ones(4)}, ValueError),
        ({"bias": np.ones(5, complex)}, TypeError),
        ({"scale": "2"}, TypeError),
        ({"scale": np.ones(5)}, TypeError),
        ({"scale": 10**400}, ValueError),
        ({"exact": "no"}, TypeError),
    ],
)
def test_bad_arguments_leave_out_untouched(change, error, rng):
    out = np.full((2, 5), 7, np.float32)
    arguments = {
        "x": np.ones((2, 64), np.float32),
        "q": random_array("q4_0", 5, 64, rng)[0],
        "out": out,
        **change,
    }
    with pytest.raises(error, match="qmatmul"):
        nmm.qmatmul(arguments.pop("x"), arguments.pop("q"), **arguments)
    assert (out == 7).all()


def test_only_a_matrix_multiplies():
    q = nmm.quantize(np.ones((2, 3, 32)), "q4_0")
    for wrong in q, q[0, 0]:
        with pytest.raises(ValueError, match=r"shape \(N, K\)"):
            nmm.qmatmul(np.ones(32), wrong)
    with pytest.raises(TypeError, match="dense"):
        nmm.qmatmul(q[0], q[0])


def test_a_repeated_call_notices_any_change(rng, set_threads):
    q, _ = random_array("q4_0", 200, 96, rng)
    x = rng.standard_normal((96, 96), np.float32)
    others = x.T, x[::-1], x[:5], x.astype(">f4"), x.astype(np.float64), x.reshape(2, 48, 96), -x
    calls = [(other, {}) for other in others]
    calls += [(x, options) for options in ({"scale": 2}, {"bias": np.ones(200)}, {"exact": True})]
    for threads, (other, options) in zip(itertools.cycle([1, 3]), calls):
        first = nmm.qmatmul(x, q)
        set_threads(threads)
        assert_same_bits(nmm.qmatmul(other, q, **options), nmm.qmatmul(other, q[:], **options))
        again = nmm.qmatmul(x, q)
        assert_same_bits(again, first)
        assert not np.shares_memory(again, first)
    with pytest.raises(TypeError, match="int32"):
        nmm.qmatmul(x.view(np.int32), q)
