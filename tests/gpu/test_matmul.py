"""`matmul` on a GPU follows NumPy's rules, wherever its arrays lie."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from ml_dtypes import bfloat16

import numbamm as nmm
from numbamm.gpu.dense import plain_cores, tensor_cores
from numbamm.gpu.tensor import is_device_array

from .test_dense import assert_product, draw


@pytest.fixture(autouse=True)
def _one_tile(monkeypatch):
    """Which tile is chosen makes no difference here, and each costs a compilation."""
    monkeypatch.setattr(plain_cores, "SHAPES", plain_cores.SHAPES[2:])
    monkeypatch.setattr(tensor_cores, "SHAPES", tensor_cores.SHAPES[2:3])


def host(array):
    return array.get() if is_device_array(array) else np.asarray(array)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_shapes_strides_and_places(gpu, dtype):
    shapes = mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=6, max_dims=3
    )

    @settings(max_examples=40)
    @given(shapes, st.integers(0, 1 << 30))
    def check(shapes, seed):
        rng, arrays, placed = np.random.default_rng(seed), [], []
        for shape in shapes.input_shapes:
            steps = rng.choice([1, 1, 2, -1], len(shape))
            whole = draw(rng, np.abs(steps) * shape, dtype)
            key = tuple(slice(None, None, step) for step in steps.tolist())
            arrays.append(whole[key])
            placed.append((gpu.asarray(whole) if rng.random() < 0.7 else whole)[key])
        result = nmm.matmul(*placed)
        assert is_device_array(result) == is_device_array(placed[0])
        assert (result.shape, result.dtype) == (shapes.result_shape, dtype)
        assert_product(host(result), *arrays)

    check()


def test_stacks_that_do_not_merge(gpu, rng):
    a, b = draw(rng, (2, 1, 2, 1, 5, 7), np.float16), draw(rng, (3, 1, 2, 7, 6), np.float16)
    assert_product(nmm.matmul(gpu.asarray(a), b).get(), a, b)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (bool, bool, None),
        (np.int8, np.float16, None),
        (np.int32, np.uint32, None),
        (np.float64, np.float32, np.float32),
        (">f4", ">f4", None),
        (np.int32, np.int32, bfloat16),
    ],
)
def test_dtypes_are_numpys(gpu, rng, a, b, dtype):
    a, b = (rng.integers(0, 3, (6, 6)).astype(kind) for kind in (a, b))
    expected = np.matmul(a, b).astype(dtype or np.result_type(a, b))
    for left in a, gpu.asarray(a):
        result = host(nmm.matmul(left, b, dtype=dtype))
        assert result.dtype == expected.dtype
        assert np.array_equal(result, expected)


def test_sums_are_wide_and_scaled_before_rounding(gpu):
    ones, codes = np.ones(4096, np.float16), np.full(1041, 127, np.int8)
    assert nmm.matmul(ones, ones) == 4096
    assert nmm.matmul(codes, codes, dtype=np.int32) == 16790289
    x = np.full((8, 256), 32, np.float16)
    assert (nmm.matmul(x, x.T, scale=1 / 256) == 1024).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_and_infinity_reach_only_their_own_results(gpu, dtype):
    a, b = np.ones((6, 9), dtype), np.ones((9, 7), dtype)
    a[1, 8], b[0, 6], b[3, 2] = np.nan, np.inf, -np.inf
    expected = np.full((6, 7), 9.0)
    expected[:, 6], expected[:, 2], expected[1] = np.inf, -np.inf, np.nan
    assert np.array_equal(nmm.matmul(a, b), expected, equal_nan=True)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_strided_out_keeps_its_surroundings(gpu, rng, on_device, dtype):
    a, b = draw(rng, (5, 9), np.float32), draw(rng, (9, 6), np.float32)
    buffer = np.full((13, 5), np.nan, dtype)
    buffer = gpu.asarray(buffer) if on_device else buffer
    out = buffer[1::2].T
    assert nmm.matmul(a, gpu.asarray(b), out) is out
    assert_product(host(buffer)[1::2].T.astype(np.float32), a, b)
    assert np.isnan(host(buffer)[::2]).all()


@pytest.mark.parametrize("on_device", [False, True])
def test_out_may_overlap_an_operand(make_gpu, rng, on_device):
    a = draw(rng, (40, 40), np.float32)
    with make_gpu(batch_size=20) as gpu:
        square = gpu.asarray(a) if on_device else a.copy()
        nmm.matmul(square, square, square[::-1])
    assert_product(host(square)[::-1], a, a)


def test_bad_calls_are_refused_before_any_launch(gpu, launched):
    x = gpu.asarray(np.ones((3, 4), np.int32))
    frozen = np.broadcast_to(np.int32(0), (3, 3))
    for error, message, call in [
        (ValueError, "don't match", lambda: nmm.matmul(x, x)),
        (ValueError, "at least one axis", lambda: nmm.matmul(x, 2)),
        (ValueError, r"out must have shape \(3, 3\)", lambda: nmm.matmul(x, x.T, x)),
        (ValueError, "read-only", lambda: nmm.matmul(x, x.T, frozen)),
        (TypeError, "scale needs a float", lambda: nmm.matmul(x, x.T, scale=2)),
        (TypeError, "can't cast the result", lambda: nmm.matmul(x, np.ones((4, 4)), x)),
        (TypeError, "real numbers and bools", lambda: nmm.matmul(x, np.ones(4, complex))),
        (TypeError, "real numbers and bools", lambda: gpu.asarray(["text"])),
        (TypeError, "must be a host array", lambda: nmm.QuantizedArray.from_blocks(x, "q8_0")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not launched


def test_a_stack_of_rows_is_one_product(gpu, rng, launched):
    a, b = draw(rng, (9, 1, 130), np.float16), draw(rng, (130, 8), np.float16)
    assert_product(nmm.matmul(gpu.asarray(a), b).get(), a, b)
    assert "tensor_cores" in launched[-1]
