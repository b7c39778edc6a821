"""Each dense kernel against NumPy in float64, on operands cut from buffers of NaN."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import numbamm as nmm
from numbamm.gpu.dense import choice, plain_cores, tensor_cores
from numbamm.gpu.dense.tile import Types

from .conftest import has_hardware

TOLERANCES = {np.float16: 1e-3, bfloat16: 8e-3, np.float32: 2e-6, np.float64: 1e-14}


def draw(rng, shape, dtype):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return rng.normal(size=shape).astype(dtype)


def fenced(gpu, matrix, transposed=False):
    """The matrix on the device, with aligned rows that are followed by NaN or by large integers."""
    rows, columns = (stored := matrix.T if transposed else matrix).shape
    filler = 127 if matrix.dtype.kind in "iu" else np.nan
    buffer = np.full((rows + 1, columns + 16 - columns % 16), filler, matrix.dtype)
    buffer[:rows, :columns] = stored
    view = gpu.asarray(buffer)[:rows, :columns]
    return view.T if transposed else view


def assert_product(result, a, b, scale=1.0, bias=0.0):
    if result.dtype.kind in "iu":
        assert np.array_equal(result, np.matmul(a, b, dtype=result.dtype, casting="unsafe"))
        return
    expected = scale * (a.astype(np.float64) @ b.astype(np.float64)) + bias
    assert result.shape == expected.shape
    error = np.abs(result.astype(np.float64) - expected).max(initial=0)
    assert error <= TOLERANCES[result.dtype.type] * np.abs(expected).max(initial=0)


def check(gpu, rng, sizes, dtypes, transposes=(False, False), **options):
    m, n, k = sizes
    a, b = draw(rng, (m, k), dtypes[0]), draw(rng, (k, n), dtypes[-1])
    result = nmm.matmul(*map(fenced, (gpu, gpu), (a, b), transposes), **options)
    assert_product(result.get(), a, b, options.get("scale", 1.0))


@pytest.mark.parametrize(
    ("shape", "dtype", "transposes"),
    [
        (0, np.float16, (False, True)),
        (0, np.float16, (False, False)),
        (1, np.float16, (True, False)),
        (2, np.float16, (True, True)),
        (3, bfloat16, (False, False)),
    ],
)
def test_halves_on_the_tensor_cores(gpu, rng, launched, monkeypatch, shape, dtype, transposes):
    tile = tensor_cores.SHAPES[shape]
    if tile.shared_bytes > gpu._device.cuda.shared_bytes:
        pytest.skip("this GPU has no room for the tile")
    monkeypatch.setattr(tensor_cores, "SHAPES", [tile])
    check(gpu, rng, (tile.rows + 3, tile.columns + 5, 4 * 64 + 13), [dtype], transposes, scale=0.25)
    assert len(launched) == 1
    assert "tensor_cores" in launched[0]


@pytest.mark.parametrize("dtypes", [(np.int8, np.int8), (np.uint8, np.int8)])
@pytest.mark.parametrize("transposes", [(False, True), (True, False)])
def test_bytes_on_the_tensor_cores(gpu, rng, launched, dtypes, transposes):
    check(gpu, rng, (120, 61, 4 * 128 + 21), dtypes, transposes, dtype=np.int32)
    assert "tensor_cores" in launched[-1]


@pytest.mark.parametrize(
    ("shape", "dtypes", "transposes"),
    [
        (0, [np.float32], (False, False)),
        (1, [np.float64], (False, False)),
        (1, [np.float16, bfloat16], (True, True)),
        (2, [np.int16, np.int64], (True, False)),
        (2, [np.uint16], (False, True)),
    ],
)
def test_the_ordinary_cores(gpu, rng, launched, monkeypatch, shape, dtypes, transposes):
    tile = plain_cores.SHAPES[shape]
    monkeypatch.setattr(plain_cores, "SHAPES", [tile])
    check(gpu, rng, (tile.rows + 3, tile.columns + 5, 27), dtypes, transposes)
    assert len(launched) == 1
    assert "plain_cores" in launched[0]


@pytest.mark.parametrize(
    ("rows", "columns", "dtypes"),
    [
        (1, 264, [np.float16]),
        (2, 13, [np.float32, bfloat16]),
        (7, 38, [np.float64]),
        (3, 32, [np.int8]),
    ],
)
@pytest.mark.parametrize(("transposed", "kernel"), [(True, "dots"), (False, "sweeps")])
def test_a_few_rows(gpu, rng, launched, rows, columns, dtypes, transposed, kernel):
    check(gpu, rng, (rows, columns, 1100 if transposed else 203), dtypes, (False, transposed))
    assert len(launched) == 1
    assert kernel in launched[0]


@pytest.mark.parametrize(
    ("sizes", "transposed"), [((1, 3, 8300), True), ((1, 16, 700), False), ((9, 20, 1030), False)]
)
def test_a_long_depth_is_shared_among_blocks(gpu, rng, launched, sizes, transposed):
    check(gpu, rng, sizes, [np.float16], (False, transposed), scale=3.0)
    assert "add_parts" in launched[-1]


def test_no_tile_is_offered_that_a_small_chip_cannot_hold(context, monkeypatch):
    monkeypatch.setattr(context.cuda, "shared_bytes", 99 << 10)  # sm_86 and sm_89
    a = context.empty((512, 512), np.float16)
    types = Types.all_of(a.dtype)._replace(sums=np.dtype(np.float32))
    *_, methods = choice.options(context, types, a, a)
    assert [method[1:3] for method in methods] == [(128, 128), (64, 64), (32, 64)]


def test_every_tile_is_computed_once_in_a_ragged_band(gpu, rng, monkeypatch):
    monkeypatch.setattr(plain_cores, "SHAPES", plain_cores.SHAPES[2:])
    check(gpu, rng, (32 * 11 - 1, 70, 3), [np.float32])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("sizes", [(2049, 3001, 1027), (1, 8192, 4096), (16, 4096, 8192)])
@pytest.mark.parametrize("transposed", [False, True])
def test_full_size_on_hardware(make_gpu, rng, dtype, sizes, transposed):
    if not has_hardware():
        pytest.skip("too large for the interpreter")
    a, b = draw(rng, sizes[::2], dtype), draw(rng, sizes[:0:-1], dtype)
    with make_gpu(graph_optimization="maximum") as gpu:
        wide = np.int32 if dtype is np.int8 else None
        result = nmm.matmul(gpu.asarray(a), fenced(gpu, b, transposed), dtype=wide).get()
    expected = a.astype(np.float64) @ b.astype(np.float64)
    assert np.abs(result - expected).max() <= 4 * TOLERANCES.get(dtype, 0) * np.abs(expected).max()
