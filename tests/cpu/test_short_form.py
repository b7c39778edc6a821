"""Every primitive through whole kernels, briefly, so that each instruction set can afford it."""

import os

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

import numbamm as nmm
from numbamm.cpu.simd import isa
from numbamm.formats.families import variant
from tests.oracle import MAIN_FORMATS, decode, nmse, random_array, sample_weights


@pytest.fixture(autouse=True)
def _on_the_expected_path():
    assert isa.name == os.environ.get("NUMBAMM_TEST_EXPECTED_ISA", isa.name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN_FORMATS, "iq4_nl", "nvfp4", "iq2_xs"])
def test_product(name, rng):
    q, weights = random_array(name, 83, 1000, rng)
    x = rng.standard_normal((29, 1000), np.float32)
    x[0] = np.sign(weights[0])  # every product pushes one sum the same way
    x[1::3, 555] = 50  # outliers
    whole = nmm.qmatmul(x, q)
    assert nmse(whole[0], x[0] @ weights.T) < 1e-10
    assert nmse(whole[1:], x[1:] @ weights.T) < 1e-4
    for rows in range(1, 18):
        np.testing.assert_array_equal(nmm.qmatmul(x[:rows], q), whole[:rows])


@pytest.mark.slow
def test_every_fp8_code(rng):
    codes = np.concatenate([rng.permutation(256) for _ in range(70)]).astype(np.uint8)
    codes = codes.reshape(70, 256)
    codes[2:][codes[2:] & 127 == 127] = 0  # these are NaN
    codes[0][codes[0] == 127], codes[1][codes[1] == 255] = 0, 0
    scales = np.full((140, 1), 0.5, np.float32).view(np.uint8)
    blocks = np.hstack([scales, codes.reshape(140, 128)]).reshape(70, -1)
    q = nmm.QuantizedArray._of_blocks("test", variant("fp8"), blocks, (70, 256))
    x = rng.standard_normal((11, 256), np.float32)
    expected = 0.5 * x @ codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64).T
    whole = nmm.qmatmul(x, q)
    assert np.isnan(whole[:, :2]).all()
    assert nmse(whole[:, 2:], expected[:, 2:]) < 1e-12
    for rows in range(1, 6):
        np.testing.assert_array_equal(nmm.qmatmul(x[:rows], q), whole[:rows])
    columns = nmm.qmatmul(np.eye(256, dtype=np.float32), q)[:, 2:]
    np.testing.assert_array_equal(columns.T, nmm.dequantize(q)[2:])


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl"])
def test_floats(name, rng):
    weights = sample_weights()[0][:37, :1000]
    q = nmm.quantize(weights, name)
    values = decode(q.to_blocks(), name)[:, :1000]
    assert nmse(values, weights) < 0.01
    np.testing.assert_array_equal(nmm.dequantize(q, np.float16), values.astype(np.float16))
    x = rng.standard_normal((29, 1000), np.float32)
    assert nmse(nmm.qmatmul(x, q, exact=True), x.astype(float) @ values.T) < 1e-10
    assert nmse(x[:, :34] @ q[3:], x[:, :34].astype(float) @ values[3:]) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "result"), [("f4", "f4"), ("f8", "f8"), ("i1", "i4"), (bfloat16, "f4")]
)
def test_dense(dtype, result, rng):
    for rows, columns, depth in rng.integers(1, [30, 150, 700], (60, 3)):
        a, b = rng.integers(-128, 128, (rows, depth)), rng.integers(-128, 128, (depth, columns))
        for orders in "CC", "CF", "FC":
            operands = a.astype(dtype, orders[0]), b.astype(dtype, orders[1])
            np.testing.assert_array_equal(nmm.matmul(*operands, dtype=result), a @ b)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_selection(dtype, rng):
    for length, k in (13, 5), (40, 40), (999, 127), (140_001, 5), (140_001, 3000):
        a = rng.integers(-999, 999, length).astype(dtype)
        best = np.argsort(-a, kind="stable")[:k]
        np.testing.assert_array_equal(nmm.top_k(a, k)[1], best)
    packet = nmm.CompressedGradient(np.sort(best), a[best], a.shape)
    np.testing.assert_array_equal(packet.from_bytes(packet.to_bytes()).indices, packet.indices)
