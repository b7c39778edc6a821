"""A matrix's own scale goes to the GPU with it."""

import numpy as np
import pytest

import numbamm as nmm

from .weights import nmse


@pytest.mark.parametrize("rows", [1, 9], ids=["few", "many"])
def test_products_apply_each_experts_scale(rows, gpu, rng):
    sizes = np.array([1e-6, 1e5])[:, None, None]
    q = nmm.quantize(sizes * rng.standard_normal((2, 16, 128)), "nvfp4")
    x, resident = rng.standard_normal((rows, 128), np.float32), gpu.asarray(q)
    blocks, scale = resident.to_blocks(return_scale=True)
    np.testing.assert_equal((blocks, scale), q.to_blocks(return_scale=True))
    for expert, weights in enumerate(
        q._storage.layout.decode(q._blocks().reshape(32, -1)).reshape(q.shape)
    ):
        result = nmm.qmatmul(gpu.asarray(x), resident[expert]).get()
        assert nmse(result, x @ weights.T.astype(np.float64)) < 1e-4
