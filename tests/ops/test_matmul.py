import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fnuz
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.cpu import compiler
from tests.selection.fences import fenced, needs_mprotect

FLOATS = [np.float32, np.float64, np.float16, bfloat16]
MAIN = [*FLOATS, np.int8]
LENGTHS = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 47, 64, 65, 130, 397]
# One for each path and orientation: rows, depth, columns.
SHAPES = [
    (1, 300, 70),
    (3, 301, 45),
    (16, 333, 50),
    (50, 333, 7),
    (41, 801, 53),
    (5, 3, 2),
    (19, 1028, 83),
]


def random(rng, shape, dtype):
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def scattered(rng, values):
    """The same values in a random layout, within a buffer of poison that is also returned."""
    order = rng.permutation(values.ndim) if rng.random() < 0.6 else np.arange(values.ndim)
    steps = rng.choice([1, 1, 1, 1, 1, 1, -1, 2], values.ndim)
    margins = rng.integers(0, 3, values.ndim)
    lengths = np.array(values.shape, int) * abs(steps) + 2 * margins
    poison = 77 if values.dtype.kind in "iu" else np.nan
    buffer = np.full(lengths[order], poison, values.dtype).transpose(np.argsort(order))
    inner = buffer[(*(slice(m, n - m) for m, n in zip(margins, lengths, strict=True)), ...)]
    view = inner[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = values
    return view, buffer


def assert_product(got, a, b, scale=1):
    """Integers are NumPy's. Floats are within one rounding, and a sum's error, of float64's."""
    if got.dtype.kind in "iu":
        assert_array_equal(got, np.matmul(a, b, dtype=got.dtype.type), strict=True)
        return
    a, b = a.astype(np.float64), b.astype(np.float64)
    want, limits = scale * (a @ b), finfo(got.dtype.type)
    sum_eps = min(float(limits.eps), 2.0**-23)
    bound = 4 * sum_eps * abs(scale) * (abs(a) @ abs(b)) + float(limits.eps) / 2 * abs(want)
    assert got.shape == want.shape
    assert np.all(abs(got.astype(np.float64) - want) <= bound + float(limits.smallest_subnormal))


def both_orders(array):
    return np.ascontiguousarray(array), np.asfortranarray(array)


@pytest.mark.parametrize("dtype", MAIN)
def test_random_shapes_and_strides(rng, dtype):
    result = np.int32 if dtype is np.int8 else dtype
    for _ in range(400):
        m, k, n = rng.choice(LENGTHS, 3)
        batch = rng.integers(1, 4, rng.choice([0, 0, 1, 2]) if m * k * n < 1e5 else 0)
        a_batch, b_batch = (
            np.where(rng.random(len(batch)) < 0.3, 1, batch)[rng.integers(2) :] for _ in "ab"
        )
        a_shape = (k,) if rng.random() < 0.1 else (*a_batch, m, k)
        b_shape = (k,) if rng.random() < 0.1 else (*b_batch, k, n)
        a, b = (scattered(rng, random(rng, shape, dtype))[0] for shape in (a_shape, b_shape))
        scale = None if dtype is np.int8 or rng.random() < 0.5 else -0.3
        got = nmm.matmul(a, b, dtype=result, scale=scale)
        assert got.dtype == result
        assert got.flags.c_contiguous
        assert_product(got, a, b, scale or 1)

        out, buffer = scattered(rng, np.asarray(got))
        out[...] = 77 if dtype is np.int8 else np.nan
        poisoned = buffer.tobytes()
        assert nmm.matmul(a, b, out, dtype=result, scale=scale) is out
        assert_product(out, a, b, scale or 1)
        out[...] = 77 if dtype is np.int8 else np.nan
        assert buffer.tobytes() == poisoned


@pytest.mark.slow
@pytest.mark.parametrize("dtype", MAIN)
@pytest.mark.parametrize(
    "shape",
    [
        (3100, 400, 420),
        (900, 40, 3000),
        (1, 70001, 40),
        (16, 4099, 600),
        (2, 70, 33001),
        (40, 9000, 170),
    ],
)
def test_more_than_one_block_on_any_thread_count(rng, set_threads, dtype, shape):
    m, k, n = shape
    a, values = random(rng, (m, k), dtype), random(rng, (k, n), dtype)
    result = np.int32 if dtype is np.int8 else dtype
    for b in both_orders(values):
        set_threads(1)
        alone = nmm.matmul(a, b, dtype=result)
        if dtype is np.int8:  # NumPy is slow at integers
            assert_array_equal(alone, a.astype(float) @ b.astype(float))
        else:
            assert_product(alone, a, b)
        for threads in 2, 7:
            set_threads(threads)
            assert nmm.matmul(a, b, dtype=result).tobytes() == alone.tobytes()


@pytest.mark.parametrize("dtype", MAIN)
@pytest.mark.parametrize("shape", [(4099, 1031), (520, 8100), (130_001, 33)])
def test_one_row_is_cut_in_depth_alike_on_any_thread_count(rng, set_threads, dtype, shape):
    x, w = random(rng, 2 * shape[0], dtype)[::-2], random(rng, shape, dtype)
    result, scale = (np.int32, None) if dtype is np.int8 else (dtype, 0.25)
    set_threads(1)
    alone = nmm.matmul(x, w, dtype=result, scale=scale)
    assert_product(alone, x, w, scale or 1)
    for threads in 2, 19:
        set_threads(threads)
        out = np.empty(2 * len(alone), result)[::2]
        assert nmm.matmul(w.T, x, out, dtype=result, scale=scale).tobytes() == alone.tobytes()


def test_many_small_products(rng, set_threads):
    a, b = random(rng, (37, 29, 16, 16), np.float32), random(rng, (29, 16, 16), np.float32)
    set_threads(3)
    assert_product(nmm.matmul(a, b), a, b)
    assert_product(nmm.matmul(a, b[0].T), a, b[0].T)


def test_concurrent_callers(rng):
    pairs = [[random(rng, (150 + i, 150 + i), np.float32) for _ in "ab"] for i in range(16)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda pair: nmm.matmul(*pair), pairs))
    for got, pair in zip(results, pairs, strict=True):
        assert_product(got, *pair)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_nan_and_infinity_spread_as_in_numpy(rng, dtype, shape):
    m, k, n = shape
    a, b = (rng.integers(-1, 2, size).astype(np.float64) for size in ((m, k), (k, n)))
    a[-1, -1], b[-1, 0], b[k - 3, -1], b[0, n // 2] = np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        want = (a[:, :, None] * b).sum(1)
    for left in both_orders(a.astype(dtype)):
        for right in both_orders(b.astype(dtype)):
            assert_array_equal(nmm.matmul(left, right).astype(np.float64), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "dtype"),
    [
        ("u1", "i1", None),
        ("u1", "i1", "i4"),
        ("u1", "u1", "i4"),
        ("i1", "i1", None),
        ("u2", "u2", "u4"),
        ("i8", "i8", None),
        ("i1", "f2", None),
        ("f2", "f4", None),
        (">f4", "<f4", None),
        (">f2", ">f2", None),
    ],
)
def test_promotion_and_byte_order(rng, a_dtype, b_dtype, dtype):
    for m, k, n in SHAPES:
        a, b = (
            random(rng, shape, np.dtype(kind).type).astype(kind)
            for shape, kind in (((m, k), a_dtype), ((k, n), b_dtype))
        )
        for left in both_orders(a):
            for right in both_orders(b):
                got = nmm.matmul(left, right, dtype=dtype)
                assert got.dtype == np.matmul(a[:1], b, dtype=dtype).dtype
                assert_product(got, a, b)


@pytest.mark.parametrize(
    ("other", "result"),
    [(np.int8, bfloat16), (np.float16, np.float32), (np.complex64, np.complex64)],
)
def test_bfloat16_promotion(other, result):
    got = nmm.matmul(np.full((2, 3), 2, bfloat16), np.full((3, 2), 3, other))
    assert_array_equal(got, np.full((2, 2), 18, result), strict=True)


@pytest.mark.slow
def test_bool_counts_as_zero_or_one(rng):
    mask, b = rng.integers(0, 3, (20, 40), np.uint8), random(rng, (40, 20), np.float32)
    assert_product(nmm.matmul(mask.view(bool), b), mask != 0, b)


@pytest.mark.parametrize("dtype", [bool, np.complex64, np.longdouble, object])
def test_dtypes_that_numpy_multiplies(rng, dtype):
    a, b = (rng.integers(0, 2, shape).astype(dtype) for shape in ((2, 3, 4), (4, 5)))
    assert_array_equal(nmm.matmul(a, b), a @ b, strict=True)
    assert_array_equal(nmm.matmul(a, b, np.empty((2, 3, 5), dtype)), a @ b, strict=True)
    if dtype is not bool:
        assert_array_equal(nmm.matmul(a, b, scale=0.5), a @ b * 0.5, strict=True)


def test_dtype_casts_the_operands_first():
    a = np.full((20, 40), 1 + 2.0**-12, np.float32)
    a[:, ::2] = -1
    assert not nmm.matmul(a, np.ones((40, 20), np.float32), dtype=np.float16).any()


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("i1", "i4"), ("i1", "f8"), ("f2", "f4"), ("f4", "f2"), ("f4", ">f4"), ("f4", "c8")],
)
def test_out_of_another_dtype_gets_the_result_cast(rng, dtype, out_dtype):
    a, b = random(rng, (20, 30), dtype), random(rng, (30, 21), dtype)
    got = nmm.matmul(a, b, np.empty((20, 21), out_dtype))
    assert_array_equal(got, nmm.matmul(a, b).astype(out_dtype), strict=True)


@pytest.mark.slow
def test_float64_is_rounded_to_float16_once():
    ties = 1 + np.arange(1, 200, 2) * 2.0**-11
    near = np.concatenate([ties - 2.0**-40, ties, -ties - 2.0**-40, [np.nan, np.inf, 1e-300]])
    one, want = np.ones((1, 1)), near.astype(np.float16)[None]
    assert_array_equal(nmm.matmul(one, near[None], np.empty_like(want)), want)
    assert_array_equal(nmm.matmul(one, near[None], dtype=np.float16), want)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_every_count_of_few_rows(rng, dtype):
    for rows in range(1, 18):
        for b in both_orders(random(rng, (rng.integers(130, 146), rng.integers(64, 96)), dtype)):
            a = random(rng, (rows, len(b)), dtype)
            assert_product(nmm.matmul(a, b, dtype=np.int32 if dtype is np.int8 else None), a, b)


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_sums_are_wide(rows):
    for b in both_orders(np.ones((4096, 40), np.float16)):
        assert np.all(nmm.matmul(np.ones((rows, 4096), np.float16), b) == 4096)
        assert np.all(nmm.matmul(np.full((rows, 4096), 64, np.float16), b, scale=1 / 8) == 32768)
    for dtype, value in (np.int8, 127), (np.int8, -128), (np.uint8, 255):
        for b in both_orders(np.full((1041, 40), value, dtype)):
            got = nmm.matmul(np.full((rows, 1041), value, dtype), b, dtype=np.int32)
            assert np.all(got == 1041 * value * value)


@pytest.mark.parametrize("shape", [(40, 70, 150), (21, 1100, 150)])
def test_bfloat16_keeps_subnormal_factors_products_and_sums(rng, set_threads, shape):
    """The processors' own bfloat16 instructions flush all three. Every sum here is exact."""
    m, k, n = shape
    for a_power, b_power in (-133, 100), (100, -133), (-70, -70), (-64, -63), (-126, 0):
        a, b = (rng.integers(-3, 4, size).astype(float) for size in ((m, k), (k, n)))
        a[rng.integers(m)] *= 2.0**a_power
        b[:, rng.integers(n)] *= 2.0**b_power
        for threads, right in zip((1, 3), both_orders(b.astype(bfloat16)), strict=True):
            set_threads(threads)
            assert_array_equal(nmm.matmul(a.astype(bfloat16), right, dtype=np.float32), a @ b)


def test_bfloat16_sums_that_cancel_to_a_subnormal():
    a, b = np.zeros((20, 2), bfloat16), np.zeros((2, 20), bfloat16)
    a[:], b[:] = np.array([129, 130]) * 2.0**-64, np.array([[129], [-128]]) * 2.0**-63
    assert np.all(nmm.matmul(a, b, dtype=np.float32) == 2.0**-127)


def test_scale_beyond_float32():
    a = np.full((1, 1), 2.0**60, np.float32)
    assert nmm.matmul(a, a, scale=2.0**-200) == np.float32(2.0**-80)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
@pytest.mark.parametrize(
    "shapes",
    [((0, 3), (3, 4)), ((2, 0), (0, 40)), ((0,), (0,)), ((2, 3), (3, 0)), ((0, 2, 3), (1, 3, 4))],
)
def test_empty_axes(dtype, shapes):
    a, b = (np.ones(shape, dtype) for shape in shapes)
    want = np.asarray(np.ones(shapes[0]) @ np.ones(shapes[1])).astype(dtype)
    assert_array_equal(nmm.matmul(a, b), want, strict=True)
    assert_array_equal(nmm.matmul(a, b, np.ones_like(want)), want, strict=True)


def test_vectors_give_a_scalar_and_lists_are_arrays():
    got = nmm.matmul([1.0, 2.0], [3.0, 4.0])
    assert type(got) is np.float64
    assert got == 11


def test_broadcast_and_unaligned_read_only_operands(rng):
    values = random(rng, (40, 50), np.float32)
    odd = np.frombuffer(b"." + values.tobytes(), np.float32, offset=1).reshape(40, 50)
    for repeated in values[0, :40], values[:30, :1], values[0, 0]:
        a = np.broadcast_to(repeated, (2, 30, 40))
        assert_product(nmm.matmul(a, odd), a, values)
        assert_product(nmm.matmul(odd.T[:3], a.mT), values.T[:3], a.mT)


def test_offsets_beyond_32_bits(tmp_path, rng):
    huge = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(40, 1 << 27))
    a = huge[:, -100:]
    a[...] = random(rng, a.shape, np.int8)
    for left, right in (a, a.T), (a[:2], a.T), (a.T[:2], a):
        assert_product(nmm.matmul(left, right, dtype=np.int32), np.array(left), np.array(right))


@needs_mprotect
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, np.int8])
def test_nothing_beyond_an_operand_is_read(rng, dtype):
    room = fenced(dtype, 1 << 18)
    room[:] = random(rng, len(room), dtype)
    for _ in range(300):
        m, k, n = rng.choice(LENGTHS[:-1], 3)
        a, b = (
            (room[: rows * columns] if rng.random() < 0.5 else room[-rows * columns :]).reshape(
                rows, columns, order=rng.choice(["C", "F"])
            )
            for rows, columns in ((m, k), (k, n))
        )
        assert_product(nmm.matmul(a, b, dtype=np.int32 if dtype is np.int8 else None), a, b)


def test_out_that_overlaps(rng):
    a, b = (random(rng, (500, 500), np.float32) for _ in "ab")
    want = nmm.matmul(a, b)
    for place in 0, 1:
        operands = [a.copy(), b.copy()]
        assert_array_equal(nmm.matmul(*operands, operands[place]), want)
    ones, row = np.ones((500, 500), np.float32), np.empty(500, np.float32)
    assert np.all(nmm.matmul(ones, ones, as_strided(row, (500, 500), (0, 4))) == 500)


def test_operands_are_not_copied():
    a, b = np.ones((2000, 2000), ">f2")[::2, ::-2], np.ones((1000, 1000), ">f2").T
    out = nmm.matmul(a, b)
    tracemalloc.start()
    nmm.matmul(a, b, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_a_new_shape_compiles_nothing(rng):
    nmm.matmul(np.ones((1, 1), np.float32), np.ones((1, 1), np.float32))
    loaded = set(compiler._engines)
    for m, k, n in SHAPES:
        for b in both_orders(np.ones((k, n), np.float32)):
            nmm.matmul(np.ones((m, k), np.float32), b, scale=2)
    assert set(compiler._engines) == loaded


def test_quantized_weights_go_to_qmatmul(rng):
    blocks = rng.integers(0, 60, (20, 34), np.uint8)
    q, x = nmm.QuantizedArray.from_blocks(blocks, "q8_0"), random(rng, (3, 32), np.float32)
    out = np.empty((3, 20), np.float32)
    assert nmm.matmul(x, q.T, out, scale=2) is out
    assert_array_equal(out, nmm.qmatmul(x, q, scale=2))
    assert nmm.matmul(x.astype(np.float16), q.T, dtype=np.float32).dtype == np.float32
    assert_array_equal(q @ x[0], nmm.qmatmul(x[0], q))
    assert_array_equal(q @ np.stack([x.T, -x.T]), nmm.qmatmul(np.stack([x, -x]), q).mT)
    out = np.empty((20, 3), np.float32)
    assert nmm.matmul(q, x.T, out, scale=2) is out
    assert_array_equal(out, nmm.qmatmul(x, q, scale=2).T)
    with pytest.raises(ValueError, match=r"^matmul: .*got \(3, 32\) and \(20, 32\).*x @ q.T"):
        nmm.matmul(x, q)
    with pytest.raises(ValueError, match=r"^matmul: .*got \(20, 32\) and \(3, 32\)"):
        nmm.matmul(q, x)
    with pytest.raises(TypeError, match="dense"):
        nmm.matmul(q, q.T)
    with pytest.raises(TypeError, match="float dtype"):
        nmm.matmul(x, q.T, dtype=np.int32)


SQUARE = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (SQUARE, 2.0, {}, ValueError, "at least one axis"),
        (SQUARE, np.ones((3, 2)), {}, ValueError, "don't match"),
        (np.ones((2, 2, 2)), np.ones((3, 2, 2)), {}, ValueError, "don't broadcast"),
        (SQUARE, [["a", "b"]] * 2, {}, TypeError, "b must be"),
        (SQUARE.astype(float8_e4m3fnuz), SQUARE, {}, TypeError, "a must be"),
        (SQUARE, SQUARE, {"out": np.ma.masked_all((2, 2), np.float32)}, TypeError, "masked"),
        (SQUARE, SQUARE, {"dtype": "nonsense"}, TypeError, "NumPy dtype"),
        (SQUARE, SQUARE, {"dtype": np.int32}, TypeError, "can't cast a"),
        (SQUARE, SQUARE, {"scale": "2"}, TypeError, "real number"),
        (*[SQUARE.astype(np.int8)] * 2, {"scale": 2}, TypeError, "float result"),
        (SQUARE, SQUARE, {"out": [[0, 0], [0, 0]]}, TypeError, "NumPy array"),
        (SQUARE, SQUARE, {"out": np.empty((2, 3), np.float32)}, ValueError, "shape"),
        (SQUARE, SQUARE, {"out": np.empty((2, 2), np.int8)}, TypeError, "can't cast the result"),
        (SQUARE, SQUARE, {"out": np.broadcast_to(SQUARE, (2, 2))}, ValueError, "read-only"),
    ],
)
def test_bad_arguments(a, b, options, error, message):
    with pytest.raises(error, match=f"^matmul: .*{message}"):
        nmm.matmul(a, b, **options)
