"""`quantize` to the checkpoints' formats."""

import json

import ml_dtypes
import numpy as np
import pytest
from numba import njit

import numbamm as nmm
from numbamm.cpu.kernel import kernel
from numbamm.cpu.quantize.encode import encoder_for
from numbamm.cpu.quantize.families import to_e4m3
from numbamm.cpu.simd import Bytes, Floats, loop, tile
from tests.oracle import nmse, sample_weights, weighted_error

from .makers import FIXTURES, decode

MAKERS_ERRORS = json.loads((FIXTURES / "errors.json").read_text())
SPREAD = [("nf4", 4), ("fp4", 4), ("fp8", 8), ("affine", 3), ("affine", 8), ("hqq", 1), ("hqq", 4)]


@pytest.mark.parametrize(("name", "bits"), SPREAD)
class TestEach:
    @pytest.mark.slow
    def test_the_error_is_below_the_makers(self, name, bits):
        w = np.random.RandomState(0).standard_t(6, (64, 512)).astype(np.float32) / 20
        q = nmm.quantize(w, name, bits=bits)
        assert (q.format, q.bits, q.group_size) == (name, bits, 128 if name == "fp8" else 64)
        assert np.square(decode(q) - w).mean() < 0.99 * MAKERS_ERRORS[f"{name} {bits}"]

    def test_importance_lowers_the_weighted_error(self, name, bits):
        w, importance = sample_weights()
        plain, weighted = (
            weighted_error(decode(nmm.quantize(w, name, bits=bits, importance=i)), w, importance)
            for i in (None, importance)
        )
        assert weighted < 0.97 * plain

    @pytest.mark.parametrize("importance", [None, np.zeros(300)])
    def test_constant_and_tiny_rows(self, name, bits, importance):
        w = np.float32([0, -0.0, 1e-39, 1e-20, 1, -1, 0.3, 1e-4])[:, None].repeat(300, axis=1)
        decoded = decode(nmm.quantize(w, name, bits=bits, importance=importance))
        assert not decoded[:2].any()
        np.testing.assert_allclose(decoded[2:4], 0, atol=2e-20)
        np.testing.assert_allclose(decoded[4:, :256], w[4:, :256], rtol=2e-3)
        np.testing.assert_allclose(decoded[4:, 256:], w[4:, 256:], rtol=0.1)

    def test_the_limits(self, name, bits):
        layout = nmm.quantize(np.ones((1, 1)), name, bits=bits)._storage.layout
        lowest, highest = encoder_for(layout).limits
        w = 0.999 * np.array([[lowest] * 128, [highest] * 128, [lowest, highest] * 64])
        np.testing.assert_allclose(decode(nmm.quantize(w, name, bits=bits)), w, rtol=0.01)
        for bad in 1.001 * lowest, np.nan, np.inf:
            w[2, 77] = bad
            with pytest.raises(ValueError, match=r"w\[2, 77\]"):
                nmm.quantize(w, name, bits=bits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("columns", [1, 2, 5, 33, 576])
def test_rounding_the_levels_to_int8_keeps_within_the_bound(name, columns, rng):
    q = nmm.quantize(rng.standard_normal((200, columns)), name)
    x = rng.standard_normal((50, columns), np.float32)
    assert nmse(x @ q.T, x.astype(np.float64) @ decode(q).T) < 1e-4


def test_a_choice_of_group_size(rng):
    w = rng.standard_normal((2, 5, 96)).astype(ml_dtypes.bfloat16)
    q = nmm.quantize(w, "AFFINE", bits=np.int64(5), group_size=32)
    assert (q.shape, q.bits, q.group_size, q.nbytes) == (w.shape, 5, 32, 30 * 24)
    assert nmse(decode(q), w.astype(np.float64)) < 2e-3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("affine", {"bits": 7}, "bits=2 or 3 or 4 or 5 or 6 or 8, got 7"),
        ("nf4", {"bits": 8}, "bits=4, got 8"),
        ("hqq", {"group_size": 16}, "group_size=32 or 64 or 128, got 16"),
        ("gptq", {}, "not made"),
    ],
)
def test_choices_that_a_format_lacks(name, options, message):
    with pytest.raises(ValueError, match=message):
        nmm.quantize(np.ones((1, 64)), name, **options)


@kernel
def _round_to_e4m3():
    @tile
    def convert(values, codes, count) -> None:
        for i in loop(count, step=4):
            (codes + i).store(to_e4m3((values + i).load(4)))

    @njit
    def task(index: int, scratch: Bytes, values: Floats, codes: Bytes, count: int) -> None:
        convert(values, codes, count)

    return task


def test_rounding_to_e4m3_saturates_and_ties_to_even():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.append(np.float32([448, 464, 465, -1000]), np.nan_to_num(halves))
    codes = np.empty(len(values), ml_dtypes.float8_e4m3fn)
    _round_to_e4m3().run(1, values, codes, len(values))
    assert codes[:4].astype(float).tolist() == [448, 448, 448, -448]
    right = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(codes.view(np.uint8), right.view(np.uint8))
