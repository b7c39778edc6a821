"""The layers give the CPU's answers, with each array on either side."""

import itertools

import numpy as np
import pytest

import numbamm as nmm
from numbamm.gpu.dense import plain_cores
from numbamm.gpu.tensor import is_device_array

from .conftest import on_cpu
from .test_dense import draw
from .test_matmul import host


@pytest.fixture(autouse=True)
def _one_tile(monkeypatch):
    monkeypatch.setattr(plain_cores, "SHAPES", plain_cores.SHAPES[2:])


def agree(gpu, compute, *arrays, tolerance=1e-5):
    """The result lies where the first array does."""
    with on_cpu():
        expected = compute(*arrays)
    for moves in itertools.product([False, True], repeat=len(arrays)):
        result = compute(*(gpu.asarray(a) if m else a for a, m in zip(arrays, moves, strict=True)))
        assert is_device_array(result) == moves[0]
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert np.abs(host(result) - expected).max(initial=0) <= tolerance * np.abs(expected).max(
            initial=0
        )


def stored(weight, format):
    return nmm.quantize(weight, format) if format else weight


@pytest.mark.parametrize("format", [None, "q4_0"])
@pytest.mark.parametrize("leading", [(2, 3), (0,)])
def test_forward(gpu, rng, format, leading):
    x, w, bias = (draw(rng, shape, np.float32) for shape in ((*leading, 32), (7, 32), 7))

    def forward(x, w, bias):
        return nmm.MatMul().qmethod_matmul(x, nmm.Linear(w, bias, exact=True))

    agree(gpu, forward, x, stored(w, format), bias)


def test_a_bias_is_added_before_rounding(gpu):
    layer = nmm.Linear(gpu.asarray(np.full((6, 32), 64, np.float16)), np.full(6, -65000.0))
    assert (layer(gpu.asarray(np.full((5, 32), 32, np.float16))).get() == 536).all()


def test_a_transposed_quantized_array_takes_a_dtype(gpu, rng):
    x, q = draw(rng, (1, 32), np.float16), nmm.quantize(draw(rng, (7, 32), np.float32), "q4_0")
    agree(gpu, lambda x, q: nmm.matmul(x, q.T, dtype=np.float32), x, q, tolerance=2e-2)


@pytest.mark.parametrize("format", [None, "q4_0"])
@pytest.mark.parametrize("shape", [(4, 32), (4, 2, 32)])
def test_experts(gpu, rng, format, shape):
    x, w, bias = (draw(rng, size, np.float32) for size in (shape, (4, 6, 32), (4, 6)))
    indices = np.array([[3, 0], [0, 0], [1, 3], [0, 3]])

    def forward(x, w):
        return nmm.Linear(w, bias, exact=True).gather_forward(x, indices)

    agree(gpu, forward, x, stored(w, format))


@pytest.mark.parametrize("format", [None, "q4_0"])
def test_embedding_and_dequantize(gpu, rng, format):
    w = stored(draw(rng, (9, 300), np.float16), format)
    agree(gpu, lambda w, ids: nmm.QMatMul(w).embedding(ids), w, np.array([[8, 0], [3, 3]]))
    agree(gpu, lambda w: nmm.QMatMul(w).dequantize(), w)
    with pytest.raises(ValueError, match=r"ids\[0\] is 9"):
        nmm.QMatMul(gpu.asarray(w)).embedding(gpu.asarray([9]))


def test_an_adapter_runs_and_merges(gpu, rng):
    x, w, a, b = (draw(rng, size, np.float32) for size in ((2, 3, 32), (7, 32), (5, 32), (7, 5)))

    def adapted(w, a):
        return nmm.nn.LoraLinear(nmm.Linear(w), a, b, scale=0.5)

    agree(gpu, lambda x, w, a: adapted(w, a)(x), x, w, a)
    agree(gpu, lambda w, a: adapted(w, a).merge().weight, w, a)


def test_new_weights_stay_on_the_device_with_no_block_open(make_gpu, rng):
    gpu, x, w = make_gpu(), draw(rng, (5, 32), np.float32), draw(rng, (7, 32), np.float32)
    layer = nmm.Linear(gpu.asarray(w))
    layer.begin_track_stats()
    layer(gpu.asarray(x))
    importance = layer.end_track_stats()
    np.testing.assert_allclose(importance, (x.astype(np.float64) ** 2).mean(axis=0))
    layer.quantize_in_place("q4_0", importance=importance)
    expected = nmm.dequantize(nmm.quantize(w, "q4_0", importance=importance))
    assert np.array_equal(layer.dequantize().get(), expected)
    assert is_device_array(layer.with_delta(gpu.asarray(w)).dequantize())
