"""Each field of `GpuConfig` is checked, and has its effect."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbamm as nmm
from numbamm.gpu import transfers
from numbamm.gpu.batching import map_rows
from numbamm.gpu.copying import copy
from numbamm.gpu.cuda import CudaDevice, import_cupy
from numbamm.gpu.dense import choice, plain_cores

from .test_dense import assert_product, draw

KIB = 1024


@pytest.fixture(autouse=True)
def _one_plain_tile(monkeypatch):
    monkeypatch.setattr(plain_cores, "SHAPES", plain_cores.SHAPES[2:])


@pytest.fixture
def operands(rng):
    return draw(rng, (50, 24), np.float32), draw(rng, (24, 40), np.float32)


def kib(count):
    return np.zeros(count * KIB, np.uint8)


def logged(world, *kinds):
    return [entry for entry in world.log if entry[0] in kinds]


def test_fields_and_defaults_are_upstreams():
    cores = True, nmm.TensorDataType.FP16, (16, 16, 16), True, 65536.0, True, 512
    assert [*dataclasses.asdict(nmm.GpuConfig()).items()] == [
        ("device_id", 0),
        ("memory_pool_size", None),
        ("enable_memory_optimization", True),
        ("batch_size", 1024),
        ("use_half_precision", False),
        ("enable_async", True),
        ("tensor_cores", dataclasses.asdict(nmm.TensorCoresConfig(*cores))),
        ("memory_strategy", nmm.MemoryStrategy.ON_DEMAND),
        ("dynamic_batching", True),
        ("graph_optimization", nmm.GraphOptimizationLevel.EXTENDED),
    ]
    config = nmm.GpuConfig(batch_size=np.int64(3), graph_optimization="Basic")
    assert {pickle.loads(pickle.dumps(config))} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.batch_size = 4


@pytest.mark.parametrize(
    ("kind", "field", "value", "error"),
    [
        (nmm.GpuConfig, "device_id", -1, ValueError),
        (nmm.GpuConfig, "device_id", True, TypeError),
        (nmm.GpuConfig, "memory_pool_size", 0, ValueError),
        (nmm.GpuConfig, "memory_pool_size", 8e9, TypeError),
        (nmm.GpuConfig, "batch_size", 0, ValueError),
        (nmm.GpuConfig, "enable_async", "no", TypeError),
        (nmm.GpuConfig, "tensor_cores", None, TypeError),
        (nmm.GpuConfig, "memory_strategy", "lazy", ValueError),
        (nmm.GpuConfig, "graph_optimization", None, TypeError),
        (nmm.TensorCoresConfig, "data_type", nmm.TensorDataType.INT4, ValueError),
        (nmm.TensorCoresConfig, "tile_size", (16, 16), TypeError),
        (nmm.TensorCoresConfig, "tile_size", (16, 24, 16), ValueError),
        (nmm.TensorCoresConfig, "mixed_precision", False, ValueError),
        (nmm.TensorCoresConfig, "loss_scale", np.nan, ValueError),
        (nmm.TensorCoresConfig, "min_matrix_size", -1, ValueError),
    ],
)
def test_a_bad_value_is_refused_by_name(kind, field, value, error):
    with pytest.raises(error, match=f"{kind.__name__}: {field} must"):
        kind(**{field: value})


def test_fields_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="needs a memory_pool_size"):
        nmm.GpuConfig(memory_strategy="pre_allocated")
    with pytest.raises(ValueError, match=r"needs tensor_cores\.enabled"):
        nmm.GpuConfig(use_half_precision=True, tensor_cores=nmm.TensorCoresConfig(enabled=False))


def test_device_id(world, make_gpu, operands):
    a, b = operands
    first, second = make_gpu(), make_gpu(device_id=1)
    product = nmm.matmul(second.asarray(a), b)
    assert product.device.id == 1
    assert_product(product.get(), a, b)
    with first, pytest.raises(ValueError, match="share one device, got GPUs 0 and 1"):
        nmm.matmul(product, b.T)
    with pytest.raises(nmm.GpuUnavailableError, match=r"7\.5\) is too old"):
        make_gpu(device_id=2)


def test_another_device_makes_no_context_on_the_first(world, make_gpu, operands, monkeypatch):
    def work():
        with make_gpu(device_id=1):
            assert_product(nmm.matmul(*operands), *operands)
        return import_cupy().cuda.Device().id

    monkeypatch.setattr(world, "contexts", set())
    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(work).result() == 0
    assert 0 not in world.contexts


@pytest.mark.parametrize("strategy", ["on_demand", "pre_allocated", "unified"])
@pytest.mark.parametrize("device_id", [0, 1])
def test_memory_goes_back_after_a_gpu_and_its_arrays(world, make_gpu, strategy, device_id):
    before = set(world.allocations)
    gpu = make_gpu(memory_strategy=strategy, memory_pool_size=256 * KIB, device_id=device_id)
    large, spare = gpu.asarray(kib(64)), gpu.asarray(kib(128))
    del large
    views = [gpu.asarray(kib(1))[1:] for _ in range(2)]  # cut from that block
    del spare, gpu
    assert len(world.allocations.keys() - before) == 1
    assert not views[0].get().any()
    del views
    assert world.allocations.keys() <= before


def test_an_absent_device_lists_those_present(make_gpu):
    with pytest.raises(nmm.GpuUnavailableError, match=r"device_id 99\. Present: 0: .*capability"):
        make_gpu(device_id=99)


@pytest.mark.slow
@pytest.mark.parametrize("optimises", [False, True])
def test_the_cap_counts_only_what_is_in_use(make_gpu, optimises):
    gpu = make_gpu(memory_pool_size=1024 * KIB, enable_memory_optimization=optimises)
    gpu.asarray(kib(512))
    kept = gpu.asarray(kib(768))
    before = gpu.memory_stats()
    assert before == (768 * KIB, 768 * KIB, 768 * KIB, 1024 * KIB)
    with pytest.raises(MemoryError, match=r"needs 524,288 .* 786,432 in use .* cap is 1,048,576"):
        gpu.asarray(kib(512))
    assert gpu.memory_stats() == before
    assert make_gpu().asarray(kib(2048)).size == 2048 * KIB  # each has a pool of its own
    del kept
    assert gpu.memory_stats()[:2] == (0, 768 * KIB * optimises)


@pytest.mark.slow
def test_the_error_tells_of_memory_that_is_free_only_in_pieces(make_gpu):
    gpu = make_gpu(memory_pool_size=1024 * KIB)
    gpu.asarray(kib(512))
    kept = gpu.asarray(kib(1))  # cut from that block
    with pytest.raises(MemoryError, match=rf"{kept.nbytes:,} in use \(523,264 more are free only"):
        gpu.asarray(kib(768))


def test_pre_allocated_memory_is_taken_once(make_gpu, operands):
    gpu = make_gpu(memory_pool_size=1000 * KIB + 1, memory_strategy="pre_allocated")
    assert gpu.memory_stats()[:3] == (0, 1000 * KIB, 0)
    with gpu:
        assert_product(nmm.matmul(*operands), *operands)
    assert gpu.memory_stats().reserved == 1000 * KIB


def test_unified_memory_never_passes_what_is_free(world, make_gpu, monkeypatch):
    monkeypatch.setattr(
        world, "capacity", world.capacity - make_gpu()._device.free_bytes() + 64 * KIB
    )
    gpu = make_gpu(memory_strategy="unified")
    memory = gpu.asarray(kib(16)).data.mem
    assert memory.identity == "ManagedMemory"
    assert logged(world, "prefetch") == [("prefetch", memory.ptr, 16 * KIB, 0)]
    del memory
    with pytest.raises(MemoryError):
        gpu.asarray(kib(1 << 10))
    world.capacity -= 40 * KIB  # another program takes some
    with pytest.raises(MemoryError):
        gpu.asarray(kib(32))


@pytest.mark.parametrize("strategy", ["on_demand", "pinned"])
def test_pinned_staging(world, make_gpu, operands, monkeypatch, strategy):
    monkeypatch.setattr(transfers, "STAGE_BYTES", 1000)
    with make_gpu(memory_strategy=strategy, batch_size=20):
        assert_product(nmm.matmul(*operands), *operands)
    assert all(entry[3] for entry in logged(world, "upload"))  # small ones always are
    assert {entry[3] for entry in logged(world, "download")} == {strategy == "pinned"}


@pytest.mark.parametrize("strategy", ["on_demand", "pinned"])
def test_a_host_buffer_outlives_its_copy(world, make_gpu, strategy):
    gpu = make_gpu(memory_strategy=strategy)
    with gpu._device as context:
        tensor = context.tensor(np.arange(9, dtype=np.uint8))
    del gpu, context
    make_gpu(memory_strategy=strategy).asarray(np.zeros(9, np.uint8))
    world.finish()
    assert world.machine.read(tensor.address, 9).tolist() == [*range(9)]


def test_pinned_transfers_of_several_stages(make_gpu, rng):
    data = rng.integers(256, size=2 * transfers.STAGE_BYTES + 5, dtype=np.uint8)
    with make_gpu(memory_strategy="pinned")._device as context:
        assert np.array_equal(context.read(context.tensor(data)), data)


@pytest.mark.parametrize("optimises", [False, True])
def test_freed_blocks_are_reused(world, make_gpu, operands, optimises):
    with make_gpu(enable_memory_optimization=optimises) as gpu:
        nmm.matmul(*operands)
        gpu.memory_stats()
        world.log.clear()
        nmm.matmul(*operands)
    assert bool(logged(world, "malloc")) != optimises


@pytest.mark.parametrize("shapes", [((6, 24), (24, 300)), ((4, 6, 24), (1, 4, 24, 80))])
@pytest.mark.parametrize("on_device", [False, True])
def test_an_operand_larger_than_the_pool_goes_in_tiles(make_gpu, rng, shapes, on_device):
    a, b = (draw(rng, shape, np.float32) for shape in shapes)
    with make_gpu(memory_pool_size=20 * KIB) as gpu:
        result = nmm.matmul(gpu.asarray(a) if on_device else a, b)
    assert_product(result.get() if on_device else result, a, b)
    without = make_gpu(memory_pool_size=20 * KIB, enable_memory_optimization=False)
    with without, pytest.raises(MemoryError, match="cap is 20,480"):
        nmm.matmul(a, b)


def test_what_no_tiling_can_fit_is_an_error(make_gpu):
    with make_gpu(memory_pool_size=4 * KIB), pytest.raises(MemoryError, match="cap is 4,096"):
        nmm.matmul(np.ones((300, 2000), np.float32), np.ones((2000, 300), np.float32))


@pytest.mark.parametrize(("batch_size", "launches"), [(1024, 1), (25, 2), (12, 5)])
@pytest.mark.parametrize("is_async", [False, True])
def test_batch_size(make_gpu, operands, launched, batch_size, launches, is_async):
    with make_gpu(batch_size=batch_size, enable_async=is_async):
        assert_product(nmm.matmul(*operands), *operands)
    assert len(launched) == launches


def copy_in_batches(gpu, x, scratch_rows):
    """The batches' sizes, for a step that needs scratch rows for each of its own."""
    out, sizes = np.empty_like(x), []

    def step(rows, result):
        context.empty((scratch_rows, *rows.shape), x.dtype)
        sizes.append(len(rows))
        copy(context, rows, result)

    with gpu._device as context:
        map_rows(context, step, x, out)
    assert np.array_equal(out, x)
    return sizes


@pytest.mark.slow
def test_dynamic_batching_fits_the_pool_and_then_halves(make_gpu, rng):
    x, fields = rng.random((40, 128)), {"memory_pool_size": 64 * KIB}
    assert copy_in_batches(make_gpu(**fields), x, 0) == [16, 16, 8]
    assert copy_in_batches(make_gpu(**fields), x, 10) == [4] * 10
    with pytest.raises(MemoryError):
        copy_in_batches(make_gpu(**fields, dynamic_batching=False), x, 0)
    with pytest.raises(MemoryError):
        copy_in_batches(make_gpu(**fields), x, 100)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_waits_unless_async(world, make_gpu, operands, is_async):
    with make_gpu(enable_async=is_async) as gpu:
        nmm.matmul(*map(gpu.asarray, operands))
        assert (logged(world, "launch", "wait")[-1][0] == "launch") == is_async
    assert bool(logged(world, "launch")[0][1]) == is_async  # the default stream is 0


def test_async_copies_overlap_kernels(world, make_gpu, operands):
    a, b = operands
    with make_gpu(batch_size=20) as gpu:
        weights = gpu.asarray(b)
        world.log.clear()
        nmm.matmul(a, weights)
    steps = logged(world, "upload", "launch", "download")
    assert "".join(kind[0] for kind, *_ in steps) == "ululduldd"
    streams = [{s for kind, s, *_ in steps if (kind == "launch") == is_it} for is_it in (0, 1)]
    assert streams[0].isdisjoint(streams[1])


def half_precision(make_gpu, **cores):
    return make_gpu(use_half_precision=True, tensor_cores=nmm.TensorCoresConfig(**cores))


def relative_error(result, a, b):
    """For each result, against the size of its row and its column."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    sizes = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    return (np.abs(result - a @ b) / sizes).max()


@pytest.mark.parametrize(
    ("data_type", "least", "most"), [("fp16", 2e-5, 3e-4), ("bf16", 3e-4, 3e-3)]
)
def test_half_precision_keeps_the_range_of_float32(make_gpu, rng, data_type, least, most):
    a, b = draw(rng, (70, 140), np.float32), draw(rng, (140, 133), np.float32)
    a *= np.logspace(-25, 25, 70, dtype=np.float32)[:, None]
    b *= np.logspace(9, -9, 133, dtype=np.float32)
    with half_precision(make_gpu, data_type=data_type, min_matrix_size=70, tile_size=(64, 64, 16)):
        result = nmm.matmul(a, b)
    assert result.dtype == np.float32
    assert least < relative_error(result, a, b) < most


def test_half_precision_undoes_two_tiny_scales(make_gpu):
    a = np.full((6, 64), 2.0**-62, np.float32)
    with half_precision(make_gpu, auto_mixed_precision=False):
        assert (nmm.matmul(a, a.T.copy()) == 2.0**-118).all()


def test_an_exact_layer_is_never_narrowed(make_gpu, operands):
    a, b = operands
    with half_precision(make_gpu, auto_mixed_precision=False) as gpu:
        assert_product(nmm.Linear(b.T, exact=True)(a), a, b)
        experts, first = nmm.Linear(b.T[None], exact=True), np.zeros((len(a), 1), int)
        assert_product(experts.gather_forward(gpu.asarray(a), first).get()[:, 0], a, b)


def test_a_decoders_small_products_are_not_narrowed(make_gpu, operands):
    (a, b), gpu = operands, half_precision(make_gpu)
    with gpu._device as device:
        x, out = device.put(a, a.dtype), device.zeros((len(a), b.shape[1]))
        device.linear(device.matrix(b.T), len(a))(x, None, out)
        assert_product(device.read(out), a, b)


def test_half_precision_passes_on_zeros_and_what_is_not_finite(make_gpu):
    a, b = np.full((2, 6, 8), 1e6, np.float32), np.ones((8, 6), np.float32)
    a[1, 0], a[1, 1, 3], a[1, 2, 3] = 0, np.inf, np.nan
    with half_precision(make_gpu, auto_mixed_precision=False):
        result = nmm.matmul(a, b)
    np.testing.assert_allclose(result[..., 5], a.sum(-1), rtol=1e-3)


@pytest.mark.parametrize(
    ("narrows", "cores"),
    [
        (False, None),
        (False, {"min_matrix_size": 25}),
        (True, {"min_matrix_size": 24}),
        (True, {"min_matrix_size": 25, "auto_mixed_precision": False}),
    ],
)
def test_when_float32_is_narrowed(make_gpu, operands, narrows, cores):
    with make_gpu() if cores is None else half_precision(make_gpu, **cores):
        assert (relative_error(nmm.matmul(*operands), *operands) > 1e-6) == narrows


@pytest.mark.parametrize(
    ("cores", "named"),
    [({}, "32x64"), ({"tile_size": (64, 8, 8)}, "64x64"), ({"enabled": False}, "plain_cores")],
)
def test_tensor_cores_and_their_tile(make_gpu, rng, launched, cores, named):
    a, b = draw(rng, (20, 24), np.float16), draw(rng, (24, 40), np.float16)
    with make_gpu(tensor_cores=nmm.TensorCoresConfig(**cores)):
        assert_product(nmm.matmul(a, b), a, b)
    assert named in launched[0]


@pytest.mark.parametrize(("level", "launches"), [("none", 2), ("basic", 1)])
def test_the_epilogue_is_fused_from_basic_up(make_gpu, operands, launched, level, launches):
    with make_gpu(graph_optimization=level):
        assert_product(nmm.matmul(*operands, scale=0.3), *operands, 0.3)
    assert len(launched) == launches


@pytest.mark.parametrize(("level", "graphs"), [("basic", []), ("extended", [("graph", 2)] * 2)])
def test_steps_replay_as_graphs_from_extended_up(world, make_gpu, operands, level, graphs):
    gpu = make_gpu(graph_optimization=level)
    a, b = map(gpu.asarray, operands)
    replay = gpu.record(lambda: nmm.matmul(nmm.matmul(a, b), b.T))
    replay()
    replay()
    assert logged(world, "graph") == graphs


def test_tiles_are_timed_once_at_maximum(make_gpu, rng, launched, monkeypatch, tmp_path):
    a, b = draw(rng, (20, 24), np.float16), draw(rng, (24, 40), np.float16)
    monkeypatch.setattr(choice.tensor_cores, "SHAPES", choice.tensor_cores.SHAPES[2:])
    with make_gpu(tensor_cores=nmm.TensorCoresConfig(tile_size=(64, 8, 8))):
        nmm.matmul(a, b)
    with make_gpu():
        nmm.matmul(a, b)
    assert "32x64" in launched[-1]
    seconds = CudaDevice.seconds
    monkeypatch.setattr(
        CudaDevice, "seconds", lambda *given: seconds(*given) + 99 * ("32x64" in launched[-1])
    )
    monkeypatch.setenv("NUMBAMM_CACHE_DIR", str(tmp_path))
    for launches in 9, 1:
        monkeypatch.setattr(choice, "_tuned", {})  # as in a new process
        launched.clear()
        with make_gpu(graph_optimization="maximum"):
            assert_product(nmm.matmul(a, b), a, b)
        assert len(launched) == launches
        assert "64x64" in launched[-1]
