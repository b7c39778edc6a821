import sys
import threading

import numpy as np
import pytest
import torch

import numbamm as nmm
from numbamm.torch import Linear


@pytest.fixture
def set_torchs_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GCC's OpenMP only on Linux")
@pytest.mark.parametrize(("ours", "torchs", "borrows"), [(2, 2, True), (3, 5, True), (3, 2, False)])
def test_products_run_on_torchs_threads(
    ours, torchs, borrows, set_threads, set_torchs_threads, rng
):
    q = nmm.quantize(rng.standard_normal((512, 512), np.float32), "q4_0")
    x = rng.standard_normal((64, 512), np.float32)
    set_threads(1)  # which stops our own workers
    expected = nmm.qmatmul(x, q), x @ q
    set_threads(ours)
    set_torchs_threads(torchs)
    tensor = torch.tensor(x, requires_grad=True)
    y = Linear(q)(tensor)
    y.backward(tensor)
    np.testing.assert_array_equal([y.detach(), tensor.grad], expected)
    assert any(thread.name == "numbamm" for thread in threading.enumerate()) != borrows
