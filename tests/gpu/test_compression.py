"""Gradient compression on the GPU sends, and remembers, the bits that it does on the CPU."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from ..compression import test_compressor as cpu
from ..compression.peers import run_ranks_as_threads
from ..compression.test_compressor import compressor, frozen


@pytest.mark.usefixtures("gpu")
class TestInABlock:
    """The CPU's own tests, with their host arrays."""

    for name in (
        "how_many_are_kept",
        "disabled_passes_the_gradient_whole",
        "error_feedback_by_hand",
        "without_feedback_nothing_is_carried",
        "int8_at_the_ends_of_the_range",
        "warm_up_falls_geometrically",
        "a_dict_gives_a_dict_and_shares_names_with_arrays",
        "nan_is_refused_in_every_dtype",
        "bad_gradients_change_nothing",
        "a_resumed_run_has_the_same_bits",
        "states_are_copies",
        "the_stored_state_resumes",
        "a_changing_loss_scale_is_as_unscaling_first",
    ):
        vars()[f"test_{name}"] = staticmethod(getattr(cpu, f"test_{name}"))


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (np.float32, (301, 220), {}),
        (np.float32, (31, 49), {"momentum": 0.9, "value_dtype": "int8"}),
        (np.float64, (31, 49), {"momentum": 0.3, "value_dtype": "bfloat16"}),
        (np.float16, (31, 49), {"warmup_steps": 2}),
        (np.float16, (31, 49), {"error_feedback": False}),
        (ml_dtypes.bfloat16, (31, 49), {"momentum": 0.9}),
    ],
)
def test_the_same_bits_as_the_cpu(dtype, shape, options, make_gpu, rng):
    gpu, host, device = make_gpu(), compressor(0.01, **options), compressor(0.01, **options)
    for _ in range(3):
        gradient = (rng.standard_normal(shape) * rng.lognormal(0, 2, (shape[0], 1))).astype(dtype)
        sent = device.compress(gpu.asarray(gradient).T, "w").to_bytes()
        assert sent == host.compress(gradient.T, "w").to_bytes()
    assert frozen(device.state_dict()) == frozen(host.state_dict())


def test_the_residual_stays_on_the_device(gpu, rng, monkeypatch):
    ours, context, moved = compressor(0.01), gpu._device, []
    gradient = gpu.asarray(rng.standard_normal(2000, np.float32))
    read = context.read
    monkeypatch.setattr(context, "read", lambda tensor: moved.append(tensor.size) or read(tensor))
    for _ in range(2):
        ours.compress(gradient, "w")
    assert moved == [20] * 4


def test_the_state_follows_the_gradients(make_gpu, rng):
    roaming, settled = compressor(0.1, momentum=0.5), compressor(0.1, momentum=0.5)
    first, second = make_gpu(), make_gpu()
    for gpu in None, first, second, None, first, first:
        gradient = rng.standard_normal(100, np.float32)
        if gpu is None:
            roaming = pickle.loads(pickle.dumps(roaming))
            packet = roaming.compress(gradient, "w")
        else:
            with gpu:
                packet = roaming.compress(gradient, "w")
        assert packet.to_bytes() == settled.compress(gradient, "w").to_bytes()
    assert frozen(roaming.state_dict()) == frozen(settled.state_dict())


@pytest.mark.parametrize(("bad", "place"), [(np.nan, 0), (-np.nan, 777), (-np.inf, 1502)])
@pytest.mark.parametrize("options", [{"momentum": 0.5}, {"error_feedback": False}])
def test_a_value_that_is_not_finite_changes_nothing(bad, place, options, gpu, rng):
    ours, good = compressor(0.01, **options), rng.standard_normal(1503, np.float32)
    spoiled = good.copy()
    spoiled[place] = bad
    good, spoiled = gpu.asarray(good), gpu.asarray(spoiled)
    ours.compress({"a": good, "b": good})
    before = frozen(ours.state_dict())
    with pytest.raises(ValueError, match=rf"gradient 'b' must be finite.*\({place},\)"):
        ours.compress({"a": good, "new": good, "b": spoiled})
    assert frozen(ours.state_dict()) == before


@pytest.mark.slow
def test_running_out_of_memory_changes_nothing(make_gpu):
    ours, small = compressor(0.5), np.ones(10, np.float32)
    with make_gpu(memory_pool_size=1 << 20):
        ours.compress({"small": small})
        before = frozen(ours.state_dict())
        with pytest.raises(MemoryError):
            ours.compress({"small": small, "large": np.ones(1 << 17, np.float32)})
    assert frozen(ours.state_dict()) == before


def test_a_mean_is_where_its_gradient_is(gpu):
    gradient = np.float32([[1, -3], [2, 0]])
    gradients = {"host": gradient, "device": gpu.asarray(gradient)}
    (means,) = run_ranks_as_threads(1, lambda comm: compressor(0.5).allreduce(gradients, comm))
    assert isinstance(means["host"], np.ndarray)
    assert means["device"].get().tolist() == means["host"].tolist() == [[0, -3], [2, 0]]


def test_integers_on_the_device_are_sent_whole(gpu):
    packet = compressor(0.5).compress(gpu.asarray(np.int32([1, 2, 3])), "counts")
    np.testing.assert_array_equal(packet.to_dense(), np.int32([1, 2, 3]), strict=True)
