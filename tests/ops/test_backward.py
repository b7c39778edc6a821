"""`g @ q` beside float64 products with the weights that the formats' makers decode."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.cpu.dense.narrow import choose_narrow
from tests.dialects.makers import layer_of
from tests.oracle import FLOAT_DTYPES, GGUF_FORMATS, nmse, random_array

from .test_matmul import assert_product


def as_multiplied(weights, dtype):
    """A bfloat16 g meets bfloat16 weights, where the vector units multiply those."""
    pairs = choose_narrow(*[np.dtype(dtype)] * 3)
    return weights.astype(bfloat16) if pairs and not pairs.on_matrix_unit else weights


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_the_identity_gives_the_weights(name, rng):
    q, weights = random_array(name, 37, 600, rng)
    assert_array_equal(np.eye(37, dtype=np.float32) @ q, weights)


@pytest.mark.parametrize(
    "name", ["gptq-act-order", "gptq-v2-3bit", "hqq/bits_1", "bitsandbytes-4bit/odd", "fp8"]
)
def test_checkpoints(name, rng):
    q, weights = layer_of(name)
    g = rng.standard_normal((2, 9, len(q) - 3), np.float32)
    assert nmse(g @ q[3:], g.astype(float) @ weights[3:]) < 1e-12


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_random_shapes_and_slices(rng, set_threads, dtype):
    for _ in range(12):
        rows, outputs = rng.choice([1, 5, 6, 17, 64, 130]), rng.choice([1, 15, 33, 515, 1100])
        first = rng.integers(20)
        q, weights = random_array("q4_0", first + outputs, rng.choice([1, 31, 80, 450]), rng)
        g = rng.standard_normal((outputs, rows)).astype(dtype).T
        set_threads(1)
        alone = nmm.matmul(g, q[first:], scale=2**-10)
        assert alone.dtype == dtype
        assert_product(alone, g, as_multiplied(weights[first:], dtype), 2**-10)
        set_threads(3)
        out = np.full(alone.shape[::-1], np.nan, dtype).T
        assert nmm.matmul(g, q[first:], out, scale=2**-10) is out
        assert_array_equal(out, alone)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("first", [3, 4])
@pytest.mark.parametrize("stop", [16, 19, 20])
def test_rows_outside_a_slice_have_no_effect(dtype, first, stop, rng):
    blocks = random_array("q4_0", 30, 64, rng)[0].to_blocks()
    blocks[:first] = blocks[stop:] = 255  # NaN
    q, g = nmm.QuantizedArray.from_blocks(blocks, "q4_0")[first:stop], np.ones(stop - first, dtype)
    assert_product(g @ q, g, as_multiplied(nmm.dequantize(q), dtype))


@pytest.mark.parametrize(("rows", "outputs", "columns"), [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
def test_empty_axes(rows, outputs, columns):
    q = nmm.QuantizedArray.from_blocks(np.zeros((outputs, columns // 32 * 18), np.uint8), "q4_0")
    assert_array_equal(np.ones((rows, outputs)) @ q, np.zeros((rows, columns)), strict=True)


def test_the_weights_are_not_copied(rng):
    q, g = random_array("q4_0", 1024, 1024, rng)[0], np.ones((8, 1024), np.float32)
    out = g @ q
    tracemalloc.start()
    nmm.matmul(g, q, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
