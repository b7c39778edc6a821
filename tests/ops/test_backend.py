"""The CPU's backend, and the replay of recorded steps."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.ops import placement
from numbamm.ops.backend import backend_for
from numbamm.ops.rotation import rotation
from tests.nn import reference

backend = backend_for("test", None)


def chain(rng):
    """A step that adds two products to `out`, with its buffers."""
    x, out = rng.standard_normal((2, 512), np.float32), backend.zeros((2, 1024))
    dense = rng.standard_normal((1024, 512), np.float32)
    matrices = [backend.matrix(w, False) for w in (dense, nmm.quantize(dense, "q8_0"))]

    def step():
        for matrix in matrices:
            backend.linear(x, matrix, out, add=True)

    return step, x, out, dense


def test_a_replay_reads_new_values_and_gives_the_bits_of_a_direct_call(rng, set_threads):
    step, x, out, dense = chain(rng)
    replay = backend.record(step)
    assert not out.any()
    gc.collect()
    for threads in 2, 1, 3:
        set_threads(threads)
        x[:] = rng.standard_normal(x.shape)
        results = []
        for run in step, replay:
            out[:] = 0
            run()
            results.append(backend.read(out))
        assert_array_equal(*results)
        assert_allclose(out, 2 * x @ dense.T, atol=1.5)
    with pytest.raises(TypeError, match="can't be copied"):
        copy.deepcopy(replay)


def test_threads_record_and_replay_side_by_side():
    def total(_):
        step, _, out, _ = chain(np.random.default_rng(0))
        replay = backend.record(step)
        for _ in range(50):
            replay()
        return out

    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(total, range(4)):
            assert_array_equal(result, total(0))


def test_an_open_gpu_block_does_not_take_the_products(rng, monkeypatch):
    step, x, out, dense = chain(rng)
    monkeypatch.setitem(placement.blocks, threading.get_ident(), opened := [object()])
    backend.record(step)()
    assert_allclose(out, 2 * x @ dense.T, atol=1.5)
    assert placement.blocks[threading.get_ident()] is opened


def test_a_failed_recording_leaves_kernels_running():
    with pytest.raises(ZeroDivisionError):
        backend.record(lambda: 1 / 0)
    assert nmm.nn.swiglu(np.float32([20, 2])) == 40


def test_layer_norm(rng):
    x, weight, bias = rng.standard_normal((3, 5, 37), np.float32)
    x, out = x + 100, backend.zeros((5, 37))
    backend.norm(x, weight[0], bias[0], 1e-5, out)
    centred = x - x.mean(-1, keepdims=True, dtype=float)
    assert_allclose(out, reference.rms_norm(centred, weight[0], 1e-5) + bias[0], atol=2e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_attend_takes_fused_rows_several_at_a_time(rng, interleaved):
    qkv = rng.standard_normal((2, 60, 8, 16), np.float32)
    ring, out = backend.ring(2, 2, 16, 14, np.dtype(np.float32), 3), backend.zeros((6, 64))
    results = []
    for first in range(0, 60, 3):
        rows, turns = (
            qkv[:, first : first + 3].reshape(6, -1),
            rotation(first, 3, 16, 1e4, interleaved),
        )
        backend.attend(rows, ring, np.array([first]), turns, interleaved, out)
        results.append(backend.read(out).reshape(2, 3, 4, 16))
    q, k, _ = np.split(reference.rope(qkv, 0, 1e4, interleaved), [4, 6], axis=2)
    assert_allclose(np.hstack(results), reference.attention(q, k, qkv[:, :, 6:], 14), atol=1e-5)
