"""`Gpu`: its block, its streams and its recordings, and the library without one."""

import doctest
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbamm as nmm
from numbamm.device import choice
from numbamm.gpu import compiler, copying
from numbamm.gpu.cuda import import_cupy
from numbamm.gpu.dense import plain_cores
from numbamm.gpu.tensor import is_device_array
from tests.processes import run_python

from .conftest import has_hardware
from .test_dense import assert_product, draw


@pytest.fixture
def a(rng, monkeypatch):
    monkeypatch.setattr(plain_cores, "SHAPES", plain_cores.SHAPES[2:])
    return draw(rng, (9, 9), np.float32)


def test_without_a_gpu_the_error_says_what_to_install(monkeypatch, capsys):
    for hides_cupy in [True] if has_hardware() else [False, True]:
        if hides_cupy:
            monkeypatch.setitem(sys.modules, "cupy", None)
        assert not nmm.gpu_available()
        with pytest.raises(nmm.GpuUnavailableError, match=r'pip install "numbamm\[cuda13\]"'):
            nmm.Gpu()
        nmm.show_config()
        assert "gpu              none" in capsys.readouterr().out


def test_show_config_lists_the_gpus(world, capsys):
    nmm.show_config()
    assert "1: PTX interpreter (compute capability 9.0); 2: " in capsys.readouterr().out
    assert nmm.gpu_available()


def test_the_docstrings_example(make_gpu):
    text = nmm.Gpu.__doc__.replace("# doctest: +SKIP", "")
    example = doctest.DocTestParser().get_doctest(text, {}, "Gpu", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 4)


def test_the_block_is_per_thread_and_can_be_entered_again(make_gpu, a, launched):
    gpu = make_gpu()
    with gpu, ThreadPoolExecutor(1) as other:
        assert other.submit(choice.device_for, "matmul", a).result() is choice.CPU
        with gpu:
            nmm.matmul(a, a)
        nmm.matmul(a, a)
    with pytest.raises(KeyError), gpu:
        raise KeyError
    assert len(launched) == 2
    assert not choice.blocks


def test_threads_share_a_gpu(make_gpu, a):
    gpu = make_gpu(batch_size=5)

    def work(factor):
        with gpu:
            assert_product(nmm.matmul(a * factor, a), a * factor, a)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(1, 7)))


@pytest.mark.slow
def test_arrays_outlive_their_gpu_and_run_under_the_defaults(make_gpu, a):
    with make_gpu(memory_pool_size=1024) as gpu:
        square = gpu.asarray(a)
    del gpu
    gc.collect()
    wide = np.tile(a, 9)
    assert_product(nmm.matmul(square, wide).get(), a, wide)
    assert_product(nmm.matmul(a, square), a, a)


def test_asarray_copies_only_what_it_must(gpu, a):
    on_device = gpu.asarray(a.T)
    assert is_device_array(on_device)
    assert gpu.asarray(on_device) is on_device
    assert np.array_equal(gpu.asarray(on_device, np.float16).get(), a.T.astype(np.float16))
    assert gpu.asarray([[1, 2]], np.float32).get().tolist() == [[1.0, 2.0]]
    assert gpu.asarray(3.0).get() == 3.0


def test_work_keeps_its_order_with_the_callers_stream(make_gpu, a):
    gpu, cuda = make_gpu(), import_cupy().cuda
    with cuda.Stream(non_blocking=True):
        square = nmm.matmul(gpu.asarray(a), a)
        with gpu:
            cube = nmm.matmul(square, a)
        np.testing.assert_allclose(cube.get(), np.linalg.matrix_power(a, 3), atol=1e-4)


def test_a_stream_entered_within_the_block_keeps_its_order_too(make_gpu, a):
    with make_gpu(memory_pool_size=1 << 16, memory_strategy="pre_allocated") as gpu:
        square = nmm.matmul(gpu.asarray(a), a)
        with import_cupy().cuda.Stream(non_blocking=True):
            cube = nmm.matmul(square, a).get()
    np.testing.assert_allclose(cube, np.linalg.matrix_power(a, 3), atol=1e-4)


def test_a_stream_chosen_by_use_stays_current(make_gpu, a):
    cuda = import_cupy().cuda
    with cuda.Stream():  # undoes the choice
        chosen = cuda.Stream().use()
        for is_async in True, False:
            with make_gpu(enable_async=is_async, batch_size=5) as gpu:
                nmm.matmul(a, a)
                gpu.record(lambda: nmm.matmul(gpu.asarray(a), a))
            assert cuda.get_current_stream() is chosen


def test_calls_outside_a_block_use_cupys_allocator(make_gpu, a):
    x, cuda = make_gpu().asarray(a), import_cupy().cuda
    pool = cuda.MemoryPool()
    with cuda.using_allocator(pool.malloc):
        square = nmm.matmul(x, x)
    assert pool.used_bytes() >= square.nbytes


def test_one_gpu_waits_for_what_another_made(make_gpu, a):
    with make_gpu() as first:
        square = nmm.matmul(first.asarray(a), a)
    with make_gpu():
        cube = nmm.matmul(a, square)
    np.testing.assert_allclose(cube, np.linalg.matrix_power(a, 3), atol=1e-4)


def test_device_arrays_outside_a_block_use_the_current_stream(world, make_gpu, a):
    x = make_gpu().asarray(a)
    with import_cupy().cuda.Stream() as stream:
        assert_product(nmm.matmul(x, x).get(), a, a)
    assert ("launch", stream.ptr) in world.log


@pytest.mark.parametrize("level", ["none", "extended"])
def test_a_replay_reads_new_values_and_owns_its_temporaries(make_gpu, a, level):
    gpu = make_gpu(graph_optimization=level)
    x, out = gpu.asarray(a), gpu.asarray(np.zeros_like(a))
    replay = gpu.record(lambda: nmm.matmul(nmm.matmul(x, a), x, out, scale=2.0))
    assert not out.get().any()
    for values in a, a.T + 1:
        x.set(np.ascontiguousarray(values))
        bystanders = [gpu.asarray(np.zeros_like(a)) for _ in range(4)]
        replay()
        np.testing.assert_allclose(out.get(), 2 * values @ a @ values, atol=1e-3)
        assert not any(array.get().any() for array in bystanders)


def test_a_recording_cannot_give_results_to_the_host(gpu, a):
    with pytest.raises(ValueError, match="recorded step"):
        gpu.record(lambda: nmm.matmul(a, a))
    assert_product(nmm.matmul(a, a), a, a)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_recording_refuses_cupys_own_work(make_gpu, a, is_async):
    gpu = make_gpu(enable_async=is_async)
    x = gpu.asarray(a)
    with pytest.raises(ValueError, match="can't make CuPy's calls"):
        gpu.record(lambda: nmm.matmul(x, a).data.memset_async(0, 4))
    out = gpu.asarray(0 * a)
    gpu.record(lambda: nmm.matmul(x, a, out))()
    assert_product(out.get(), a, a)


def test_a_recording_refuses_what_a_replay_would_get_wrong(gpu, a):
    x, cache = gpu.asarray(a[:, None]), nmm.nn.KVCache(1, 9, 16)
    with pytest.raises(ValueError, match="can't advance a KVCache"):
        gpu.record(lambda: nmm.nn.attention(x, x, x, cache))
    assert cache.position == 0
    table, ids = nmm.QMatMul(gpu.asarray(a)), gpu.asarray([1, 2])
    with pytest.raises(ValueError, match="such as indices"):
        gpu.record(lambda: table.embedding(ids))


def test_the_assemblers_complaint_is_passed_on():
    with pytest.raises(Exception, match=r"while assembling broken: .*nonsense"):
        compiler._link(compiler.Ptx(".version 8.0\n.target sm_80\nnonsense;", "broken", 0), (8, 0))


def test_numpy_is_left_as_it_was(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    with compiler._despite_new_numpy():
        assert np.row_stack([[1], [2]]).shape == (2, 1)  # noqa: NPY201
    assert not hasattr(np, "row_stack")


def test_a_second_process_compiles_nothing():
    cubin = compiler.to_cubin(next(copying._copy.examples()), (8, 0))
    code = """
        import sys, numpy as np
        from numbamm.gpu import compiler, copying
        cubin = compiler.to_cubin(next(copying._copy.examples()), (8, 0))
        print(cubin[1:4], len(cubin), "numba.cuda" in sys.modules)
    """
    assert run_python(code) == f"b'ELF' {len(cubin)} False\n"
