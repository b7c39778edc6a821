import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.formats.families import variant
from numbamm.formats.table import LAYOUTS

from .weights import FORMATS, Q4_0, Q4_K, from_blocks, random_array


@pytest.mark.parametrize("layout", FORMATS, ids=repr)
def test_any_bytes_dequantize_to_the_same_floats(layout, gpu, rng):
    blocks = rng.integers(0, 256, (40, layout.blocks_in(300) * layout.block_bytes), np.uint8)
    q, weights = from_blocks(layout, blocks, 300)
    assert_array_equal(nmm.dequantize(gpu.asarray(q[3:])).get(), weights[3:])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_dtypes_are_converted_from_float32(dtype, gpu, rng):
    q, weights = random_array(Q4_0, 5, 70, rng)
    assert_array_equal(nmm.dequantize(q, dtype), weights.astype("f4").astype(dtype), strict=True)


def test_reordered_columns_are_restored(gpu, rng):
    q, weights = random_array(variant("gptq"), 20, 300, rng, rng.permutation(300))
    assert_array_equal(np.asarray(gpu.asarray(q)[[7, 2]]), weights[[7, 2]])


@pytest.mark.parametrize("layout", [Q4_K, LAYOUTS["mxfp4"]], ids=repr)
def test_rows_are_taken_on_the_device(layout, gpu, rng):
    host, _ = random_array(layout, 50, 300, rng)
    q, ids = gpu.asarray(host), rng.integers(50, size=(3, 7))
    for key in 4, np.s_[17:40], np.s_[::-3], ids, []:
        assert "gpu=0" in repr(q[key])
        assert_array_equal(q[key].to_blocks(), host[key].to_blocks(), strict=True)
    assert_array_equal(q[gpu.asarray(ids)].to_blocks(), host[ids].to_blocks())


def test_an_embedding_decodes_only_its_rows(gpu, rng):
    q, weights = random_array(Q4_0, 2000, 64, rng)
    table, ids = nmm.QMatMul(gpu.asarray(q)), [[1999, 0], [5, 5]]
    assert_array_equal(table.embedding(ids).get(), weights[ids])
    assert gpu.memory_stats().peak < 1.25 * q.nbytes


def test_a_device_array_is_not_copied_again_and_pickles_to_the_host(gpu, rng):
    host, _ = random_array(Q4_0, 20, 40, rng)
    q = gpu.asarray(host)
    assert gpu.asarray(q) is q
    restored = pickle.loads(pickle.dumps(q))
    assert repr(restored) == repr(host)
    assert_array_equal(restored.to_blocks(), host.to_blocks())


def test_a_host_array_larger_than_the_pool_is_dequantized_in_parts(make_gpu, rng):
    q, weights = random_array(Q4_0, 100, 256, rng)
    with make_gpu(memory_pool_size=64 << 10):
        assert_array_equal(nmm.dequantize(q), weights)


@pytest.mark.parametrize("limit", ["_MOST_ROWS", "_MOST_COLUMNS"])
def test_what_kernels_cannot_count_is_refused(limit, gpu, rng, launched, monkeypatch):
    monkeypatch.setattr(f"numbamm.gpu.quantized.storage.{limit}", 32)
    with pytest.raises(ValueError, match="got 33 of 64"):
        nmm.qmatmul(np.ones(64, np.float32), random_array(Q4_0, 33, 64, rng)[0])
    assert not launched


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (2, 0, 5)])
def test_empty_arrays(shape, gpu):
    q = nmm.quantize(np.ones(shape), "q4_0")
    assert nmm.dequantize(q).shape == nmm.dequantize(gpu.asarray(q)).shape == shape
