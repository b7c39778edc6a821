import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.formats.families import variant
from numbamm.formats.table import LAYOUTS
from numbamm.gpu.quantized import product, streaming

from .conftest import fetched, on_cpu
from .weights import FORMATS, Q4_0, Q4_K, from_blocks, nmse, random_array

# For each kernel: rows of x that choose it, `exact`, and the bound on its NMSE.
KERNELS = {"few": (1, False, 1e-4), "many": (9, False, 1e-5), "exactly": (1, True, 1e-10)}
each_kernel = pytest.mark.parametrize(("rows", "exact", "bound"), KERNELS.values(), ids=KERNELS)
pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layout", FORMATS, ids=repr)
def test_every_format_matches_float64(layout, kernel, gpu, rng, launched):
    rows, exact, bound = KERNELS[kernel]
    q, weights = random_array(layout, 150, 1100, rng)
    x = rng.standard_normal((rows, 1100), np.float32)
    result = nmm.qmatmul(gpu.asarray(x), gpu.asarray(q), exact=exact).get()
    assert nmse(result, x @ weights.T) < bound
    kernel = "exactly" if kernel == "few" and layout.needs_floats else kernel
    assert f"multiply_{kernel}({layout}" in launched[-1]


@pytest.mark.parametrize("layout", [Q4_0, Q4_K, LAYOUTS["q8_0"]], ids=repr)
@each_kernel
def test_extreme_codes_do_not_saturate(layout, rows, exact, bound, rng):
    blocks = np.repeat(random_array(layout, 1, layout.block_size, rng)[0].to_blocks(), 5, axis=0)
    blocks[:, layout.block_bytes // 4 + 1 :] = np.array([[0x00], [0xFF], [0x80], [0x77], [0x7F]])
    q, weights = from_blocks(layout, blocks, layout.block_size)
    for sign in 127, -127:
        x = np.resize(sign * np.sign(weights[::-1]), (rows, layout.block_size)).astype(np.float32)
        allowed = (1e-3 if rows > 1 else 1e-5) * (abs(x) @ abs(weights).T)
        assert (abs(nmm.qmatmul(x, q, exact=exact) - x @ weights.T) <= allowed).all()


@each_kernel
def test_the_most_negative_code(rows, exact, bound):
    block = np.frombuffer(np.float16(1).tobytes() + b"\x80" * 32, np.uint8)
    q = nmm.QuantizedArray.from_blocks(block[None], "q8_0")
    assert (nmm.qmatmul(np.full((rows, 32), -127, np.float32), q, exact=exact) == 520192).all()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("leading", [(), (2,), (3, 1), (5,), (2, 3, 3), (33,), (2, 35)])
def test_any_shape_with_bias_and_scale(leading, exact, gpu):
    rng = np.random.default_rng([exact, *leading])
    width, columns, first = rng.integers(1, [150, 500, 20])
    scale = rng.uniform(-4, 4)
    q, weights = random_array(Q4_0, first + width + 3, columns, rng)
    q, weights = gpu.asarray(q)[first : first + width], weights[first : first + width]
    x, bias = rng.standard_normal((*leading, columns), np.float32), rng.standard_normal(width)
    result = nmm.qmatmul(x, q, bias=bias, scale=scale, exact=exact)
    assert (result.shape, result.dtype) == ((*leading, width), np.float32)
    spread = abs(scale) * abs(x).max() * np.linalg.norm(weights, axis=1)
    allowed = spread * (1e-5 if exact else 6 / 127 / 12**0.5) + 1e-6 * abs(bias)
    assert (abs(result - (scale * (x @ weights.T) + bias)) <= allowed).all()


@each_kernel
@pytest.mark.parametrize(
    ("layout", "width", "columns"),
    [(Q4_K, 17, 1), (Q4_K, 1, 257), (Q4_K, 3, 4544), (Q4_0, 17, 96), (Q4_0, 1001, 32)],
    ids=repr,
)
def test_operands_cut_from_buffers_of_nan(layout, width, columns, rows, exact, bound, gpu, rng):
    q, weights = random_array(layout, width, columns, rng)
    x = rng.integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding to int8 loses nothing
    inputs, outputs = (
        gpu.asarray(np.pad(middle.ravel(), 301, constant_values=np.nan))
        for middle in (x, np.full((rows, width), np.nan, np.float32))
    )
    out = outputs[301:-301].reshape(rows, width)
    assert nmm.qmatmul(inputs[301:-301].reshape(x.shape), q, out, exact=exact) is out
    error = abs(out.get() - x @ weights.T)
    assert (error <= (1e-3 if rows > 1 else 1e-5) * abs(x).sum() * abs(weights).max()).all()
    assert np.isnan(outputs.get()).sum() == 602


@each_kernel
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_results_are_rounded_once_to_the_dtype_of_x(dtype, rows, exact, bound, rng):
    q, _ = random_array(Q4_0, 37, 100, rng)
    x, bias = rng.standard_normal((rows, 100)).astype(dtype), rng.standard_normal(37).astype(dtype)
    narrow, wide = (
        nmm.qmatmul(a, q, bias=bias, scale=0.25, exact=exact) for a in (x, x.astype(np.float32))
    )
    assert_array_equal(narrow, wide.astype(dtype), strict=True)


@pytest.mark.parametrize("size", [1, 1e300, 1e-300])
def test_float64_is_never_narrowed(size, rng):
    q, weights = random_array(Q4_0, 40, 200, rng)
    x, bias = rng.standard_normal((9, 200)), rng.standard_normal(40)
    result = nmm.qmatmul(x * size, q, bias=bias * size, scale=0.1)
    assert nmse(result / size, 0.1 * x @ weights.T + bias) < 1e-28


@each_kernel
def test_scale_rescues_a_float16_overflow(rows, exact, bound):
    q, x = nmm.quantize(np.ones((1, 64)), "q4_0"), np.full((rows, 64), 4096, np.float16)
    assert (nmm.qmatmul(x, q, scale=1 / 64, exact=exact) == 4096).all()


@each_kernel
@pytest.mark.parametrize("name", ["q4_1", "q8_0"])
def test_activations_of_any_size(name, rows, exact, bound):
    q = nmm.quantize(np.ones((1, 32)), name)
    for value in 4000.0, 1e8, 1e-6, 1e37, 1e-38, 1e-42, 0.0:
        x = np.full((rows, 32), value, np.float32)
        assert_allclose(nmm.qmatmul(x, q, exact=exact), 32 * float(x[0, 0]), rtol=1e-3)


def test_weights_of_any_size_reach_the_tensor_cores(rng):
    w = rng.standard_normal((4, 128)) * [[1e-14], [1e-7], [1e7], [1e14]]
    q, x = nmm.quantize(w, "nf4"), rng.standard_normal((9, 128), np.float32)
    expected = x @ nmm.dequantize(q, np.float64).T
    assert all(nmse(*pair) < 1e-5 for pair in zip(nmm.qmatmul(x, q).T, expected.T, strict=True))


def test_every_fp8_code_reaches_the_tensor_cores():
    layout, codes = variant("fp8"), np.arange(256, dtype=np.uint8)
    blocks = np.zeros(256, layout.fields)
    blocks["d"], blocks["qs"][:, 0] = 1, codes
    q, _ = from_blocks(layout, blocks.view(np.uint8).reshape(256, -1), 128)
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_array_equal(nmm.qmatmul(np.ones((5, 128), np.float32), q)[4], expected)


def test_a_large_scale_over_zero_codes_is_zero():
    block = np.frombuffer(np.float16(6e4).tobytes() + b"\x88" * 16, np.uint8)
    q = nmm.QuantizedArray.from_blocks(block[None], "q4_0")
    assert not nmm.qmatmul(np.ones((9, 32), np.float32), q).any()


def test_small_blocks_keep_their_digits_beside_a_huge_one(rng):
    """A few rows have a scale for each block. Many have one for each row, and float16's range."""
    w, x = rng.standard_normal((50, 128)), rng.standard_normal((9, 128), np.float32)
    w[:, :32], x[:4, :32], x[4:, :32] = 0, 1e30, 1e8
    q = nmm.quantize(w, "q4_0")
    for rows in x[:4], x[4:]:
        assert nmse(nmm.qmatmul(rows, q), rows @ nmm.dequantize(q, np.float64).T) < 1e-4


@pytest.mark.parametrize(("rows", "exact"), [(4, False), (9, False), (4, True)])
def test_a_bad_row_stays_in_its_row(rows, exact, rng):
    q, weights = random_array(Q4_0, 20, 300, rng)
    x = rng.standard_normal((rows, 300), np.float32)
    x[1], x[2, 299], x[3, 0] = 1e6, np.nan, np.inf
    result = nmm.qmatmul(x, q, exact=exact)
    assert np.isnan(result[2]).all()
    assert not np.isfinite(result[3]).any()
    assert all(nmse(result[row], weights @ x[row]) < 2e-4 for row in (0, 1, *range(4, rows)))


@each_kernel
def test_reordered_columns(rows, exact, bound, rng):
    q, weights = random_array(variant("gptq"), 60, 300, rng, rng.permutation(300))
    x = rng.standard_normal((rows, 300), np.float32)
    assert nmse(nmm.qmatmul(x, q, exact=exact), x @ weights.T) < bound


def test_a_row_too_long_for_shared_memory_takes_the_tensor_cores(rng, launched):
    q, weights = random_array(Q4_0, 5, 8200, rng)
    x = rng.standard_normal((4, 8200), np.float32)
    assert nmse(nmm.qmatmul(x, q), x @ weights.T) < 1e-5
    assert any("multiply_many" in name for name in launched)


@pytest.mark.parametrize("exact", [False, True])
def test_scratch_is_bounded(exact, gpu, rng, monkeypatch):
    monkeypatch.setattr(product, "_SCRATCH_BYTES", 16 << 10)
    q, weights = random_array(Q4_0, 1, 128, rng)
    x = rng.standard_normal((200, 128), np.float32)
    assert nmse(nmm.qmatmul(gpu.asarray(x), q, exact=exact).get(), x @ weights.T) < 1e-5
    assert gpu.memory_stats().peak < x.nbytes * 1.4


def test_any_strides_places_and_overlaps(gpu, rng):
    q, _ = random_array(Q4_0, 12, 12, rng)
    x = rng.standard_normal((12, 12), np.float32)
    expected = nmm.qmatmul(x, q, bias=x[3])
    makers = (
        x.copy,
        lambda: x.astype(">f4"),
        lambda: gpu.asarray(x),
        lambda: gpu.asarray(x.T).T,
        lambda: gpu.asarray(x[::-1])[::-1],
    )
    for make_x in makers:
        for make_out in *makers, None:
            given = make_x()
            out = make_out() if make_out else given
            assert nmm.qmatmul(given, q, out, bias=given[3]) is out
            assert_array_equal(out if isinstance(out, np.ndarray) else fetched(gpu, out), expected)


def test_empty_products(gpu):
    for rows in 2, 9:
        for exact in False, True:
            x, q = np.ones((rows, 0), np.float32), nmm.quantize(np.ones((3, 0)), "q4_0")
            assert_array_equal(nmm.qmatmul(x, q, bias=[1, 2, 3], exact=exact), [[1, 2, 3]] * rows)
    for rows, width in (2, 0), (0, 2):
        x, q = np.ones((rows, 8), np.float32), nmm.quantize(np.ones((width, 8)), "q4_0")
        assert nmm.qmatmul(x, q).shape == (rows, width)
        assert nmm.qmatmul(gpu.asarray(x), gpu.asarray(q)).shape == (rows, width)


def test_where_a_product_runs(gpu, rng, launched):
    q, weights = random_array(Q4_0, 30, 64, rng)
    x = rng.standard_normal((1, 64), np.float32)
    on_gpu, x_on_gpu = gpu.asarray(q), gpu.asarray(x)
    launched.clear()
    with on_cpu():
        nmm.qmatmul(x, q)
        assert not launched
        results = [x @ on_gpu.T, nmm.matmul(x_on_gpu, q.T).get()]
    results.append(nmm.qmatmul(x, q))  # although the CPU remembers that very call
    assert sum("multiply_few" in name for name in launched) == 3
    assert all(nmse(result, x @ weights.T) < 1e-4 for result in results)


def test_without_graph_optimization_the_epilogue_is_a_kernel(make_gpu, rng, launched):
    q, _ = random_array(Q4_0, 30, 64, rng)
    x, bias = rng.standard_normal((1, 64)).astype(np.float16), rng.standard_normal(30)
    fused = nmm.qmatmul(x, q, bias=bias, scale=3)
    assert "multiply_few" in launched[-1]
    with make_gpu(graph_optimization=nmm.GraphOptimizationLevel.NONE):
        assert_allclose(nmm.qmatmul(x, q, bias=bias, scale=3), fused, rtol=1e-3)
    assert "multiply_few" in launched[-2]


def test_an_unfused_epilogue_keeps_float64(make_gpu, rng):
    q, weights = random_array(Q4_0, 300, 32, rng)
    x, bias = rng.standard_normal((3, 32)), rng.standard_normal(300)
    with make_gpu(graph_optimization="none"):
        assert nmse(nmm.qmatmul(x, q, bias=bias, scale=0.3), 0.3 * x @ weights.T + bias) < 1e-24


@pytest.mark.parametrize("on_device", [False, True])
def test_host_weights_larger_than_the_pool_are_streamed(on_device, make_gpu, rng):
    q, weights = random_array(Q4_0, 500, 256, rng)
    q, weights, bias = q[5:], weights[5:], rng.standard_normal(495)
    x = rng.standard_normal((2, 256), np.float32)
    with make_gpu(memory_pool_size=64 << 10) as gpu:
        result = nmm.qmatmul(gpu.asarray(x) if on_device else x, q, bias=bias)
        assert nmse(result.get() if on_device else result, x @ weights.T + bias) < 1e-4
    with (
        make_gpu(memory_pool_size=64 << 10, enable_memory_optimization=False),
        pytest.raises(MemoryError),
    ):
        nmm.qmatmul(x, q)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", np.ones((2, 63), np.float32), ValueError),
        ("x", np.ones((2, 64), int), TypeError),
        ("out", np.zeros((2, 4), np.float32), ValueError),
        ("out", np.zeros((2, 5)), TypeError),
        ("bias", np.ones(4), ValueError),
        ("bias", np.ones(5, bool), TypeError),
    ],
)
def test_bad_device_arguments_launch_nothing(name, value, error, gpu, rng, launched):
    q, _ = random_array(Q4_0, 5, 64, rng)
    arguments = {"x": np.ones((2, 64), np.float32), name: gpu.asarray(value)}
    with pytest.raises(error, match=f"qmatmul: {name}"):
        nmm.qmatmul(arguments.pop("x"), q, **arguments)
    assert not launched


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [(np.float32, 1e-12), (np.float64, 1e-28), (np.float16, 1e-7), (ml_dtypes.bfloat16, 2e-5)],
)
def test_the_backward_product(dtype, bound, gpu, rng, monkeypatch):
    q, weights = random_array(Q4_0, 75, 50, rng, rng.permutation(50))
    g = rng.standard_normal((2, 3, 70)).astype(dtype)
    expected = 0.5 * g.astype(float) @ weights[5:]
    assert nmse(nmm.matmul(gpu.asarray(g), gpu.asarray(q)[5:], scale=0.5).get(), expected) < bound
    monkeypatch.setattr(streaming, "_SLAB_BYTES", 32 * 50 * 4)
    in_slabs = nmm.matmul(g, q[5:], scale=0.5)
    assert in_slabs.dtype == dtype
    assert nmse(in_slabs, expected) < bound


@pytest.mark.parametrize(("rows", "dtype"), [(5, np.float16), (64, np.float32)])
def test_a_narrow_product_is_split_along_k(rows, dtype, context, rng, launched, monkeypatch):
    monkeypatch.setattr(context.cuda, "multiprocessors", 7)
    q, weights = random_array(Q4_0, 40, 9000, rng)
    x, bias = rng.standard_normal((rows, 9000)).astype(dtype), rng.standard_normal(40)
    result = nmm.qmatmul(x, q, bias=bias, scale=0.5)
    assert "add_splits" in launched[-1]
    assert nmse(result, 0.5 * x @ weights.T + bias) < 1e-5


@pytest.mark.parametrize("warps", [8, 16])
@pytest.mark.parametrize("width", [512, 1024, 4096, 14336])
def test_a_models_products_keep_most_of_an_h100_busy(width, warps):
    grid, _ = product.divide_depth(width // 32, 64, 1, warps, 132, True)
    assert np.prod(grid) >= 132 * 0.45


@pytest.mark.parametrize("outliers", [[2000], [-1e20], [1e6, -2000, 100]])
@pytest.mark.parametrize(("rows", "columns"), [(1, 100), (4, 2100)])
def test_outliers_do_not_erase_their_neighbours(rows, columns, outliers, rng):
    w, x = rng.standard_normal((20, columns)), rng.standard_normal((rows, columns), np.float32)
    order, places = rng.permutation(columns), rng.choice(columns, len(outliers), replace=False)
    w[:, places], x[::2, places] = 0, outliers
    q, weights = from_blocks(Q4_0, nmm.quantize(w[:, order], "q4_0").to_blocks(), columns, order)
    assert nmse(nmm.qmatmul(x, q), x.astype(float) @ weights.T) < 1e-4


@pytest.mark.parametrize("layout", [Q4_K, LAYOUTS["q6_k"]], ids=repr)
def test_an_outlier_meets_its_own_column_of_weights(layout, rng):
    q, weights = random_array(layout, 20, 512, rng)
    for column in range(3, 512, 67):
        x = rng.standard_normal(512, np.float32) * 1e-12
        x[column : column + 2] = 1, 1e-3
        assert_allclose(nmm.qmatmul(x, q), weights @ x, atol=1e-6 * abs(weights).max())


def test_a_row_of_weights_too_wide_for_float16_keeps_its_digits(rng):
    w = rng.standard_normal((4, 128)) * np.repeat([1e9, 1e-9], 64)
    q, x = nmm.quantize(w, "nf4"), rng.standard_normal((9, 128), np.float32)
    x[:, :64] = 0
    assert nmse(nmm.qmatmul(x, q), x @ nmm.dequantize(q, np.float64).T) < 1e-5


@each_kernel
def test_a_repeated_product_takes_each_calls_own_arrays(rows, exact, bound, gpu, rng, launched):
    q, weights = random_array(Q4_0, 40, 64, rng)
    q, kept = gpu.asarray(q), []
    for number, (first, scale) in enumerate([(0, 2.0), (0, 2.0), (0, 2.0), (20, 2.0), (20, 3.0)]):
        x, bias = rng.standard_normal((rows, 64), np.float32), rng.standard_normal(20, np.float32)
        out = gpu.asarray(np.zeros((rows, 20), np.float32)) if number == 2 else None
        kept += gpu.asarray(x), gpu.asarray(bias)
        launched.clear()
        part = q[first : first + 20]
        kept.append(nmm.qmatmul(kept[-2], part, out, bias=kept[-1], scale=scale, exact=exact))
        assert nmse(kept[-1].get(), scale * x @ weights[first : first + 20].T + bias) < bound
        assert bool(launched) == (number not in (1, 2))  # those two go through no driver
