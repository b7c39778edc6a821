import collections
import dataclasses
import functools
import itertools
import math
import mmap
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.compression.spares import Spares

from ..selection.fences import fenced, needs_mprotect

SAMPLES = Path(__file__).parent / "samples"


def compressor(fraction, **options):
    return nmm.GradientCompressor(nmm.GradientCompressionConfig(True, fraction), **options)


def frozen(state):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in state.items()}


def test_config_defaults_and_is_frozen():
    config = nmm.GradientCompressionConfig()
    assert (config.enabled, config.top_k_fraction) == (False, 0.1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.enabled = True


@pytest.mark.parametrize("fraction", [-0.1, 1.0001, np.nan, np.inf])
def test_fraction_out_of_range(fraction):
    with pytest.raises(ValueError, match="top_k_fraction must be 0 to 1"):
        nmm.GradientCompressionConfig(True, fraction)


@pytest.mark.parametrize(
    "arguments", [(0.01,), ("yes",), (True, "0.1"), (True, None), (True, True)]
)
def test_config_types(arguments):
    with pytest.raises(TypeError, match="GradientCompressionConfig"):
        nmm.GradientCompressionConfig(*arguments)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"momentum": 1.0}, ValueError),
        ({"momentum": np.nan}, ValueError),
        ({"momentum": 0.9, "error_feedback": False}, ValueError),
        ({"warmup_steps": -1}, ValueError),
        ({"warmup_steps": 1.5}, TypeError),
        ({"value_dtype": "int4"}, ValueError),
        ({"value_dtype": "nonsense"}, ValueError),
        ({"error_feedback": "no"}, TypeError),
        ({"whole": [3]}, TypeError),
        ({"whole": None}, TypeError),
        ({"global_top_k": 1}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=f"GradientCompressor: {next(iter(options))}"):
        compressor(0.1, **options)


@pytest.mark.parametrize(
    ("size", "fraction", "k"),
    [(100, 0.07, 8), (100, 0, 1), (0, 0.5, 0), (100, 1, 100), (101, 0.1, 11), (1, 0.001, 1)],
)
@pytest.mark.parametrize("feedback", [True, False])
def test_how_many_are_kept(size, fraction, k, feedback):
    packet = compressor(fraction, error_feedback=feedback).compress(np.ones(size, np.float32), "w")
    assert packet.indices.tolist() == list(range(k))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_disabled_passes_the_gradient_whole(dtype, rng):
    gradient = rng.standard_normal((30, 7)).astype(dtype)
    options = {"momentum": 0.9, "value_dtype": "int8", "warmup_steps": 3}
    whole = nmm.GradientCompressor(nmm.GradientCompressionConfig(), **options)
    for _ in range(2):
        data = whole.compress(gradient).to_bytes()
        assert len(data) == gradient.nbytes + 36
        assert_array_equal(nmm.CompressedGradient.from_bytes(data).to_dense(), gradient)


def test_error_feedback_by_hand():
    quarter = compressor(0.25)
    packets = [quarter.compress([4, -3, 2, 1], name="g") for _ in range(2)]
    assert [(*p.indices, *p.values) for p in packets] == [(0, 4), (1, -6)]
    assert quarter.state_dict()["residual/g"].tolist() == [4, 0, 4, 2]


def test_without_feedback_nothing_is_carried():
    quarter = compressor(0.25, error_feedback=False)
    assert [quarter.compress([4, -3, 2, 1]).indices.tolist() for _ in range(2)] == [[0], [0]]
    assert quarter.compress([1.0, 2.0]).indices.tolist() == [1]
    quarter.compress([1.0], name="w")
    with pytest.raises(ValueError, match="shape"):
        quarter.compress([1.0, 2.0], name="w")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "momentum", "value_dtype"),
    [
        (np.float32, 0, None),
        (np.float32, 0.9, None),
        (np.float32, 0, "bfloat16"),
        (np.float32, 0.9, "int8"),
        (np.float64, 0, "int8"),
        (ml_dtypes.bfloat16, 0, None),
    ],
)
def test_equals_the_recurrence_in_numpy(dtype, momentum, value_dtype, rng):
    shape, wide = (301, 499), np.float64 if dtype is np.float64 else np.float32
    ours = compressor(0.01, momentum=momentum, value_dtype=value_dtype)
    residual, velocity = np.zeros((2, math.prod(shape)), wide)
    for _ in range(4):
        gradient = (rng.standard_normal(shape) * rng.lognormal(0, 2, (shape[0], 1))).astype(dtype)
        packet = ours.compress(np.asfortranarray(gradient), name="w")
        velocity = wide(momentum) * velocity + gradient.ravel().astype(wide)
        residual += velocity
        top = np.sort(np.argsort(-abs(residual), kind="stable")[: math.ceil(residual.size * 0.01)])
        assert_array_equal(packet.indices, top)
        if value_dtype == "int8":
            for block in np.split(np.arange(top.size), range(128, top.size, 128)):
                wanted = residual[top[block]]
                assert_allclose(packet.values[block], wanted, 0, abs(wanted).max() / 253.9)
        else:
            assert_array_equal(packet.values, residual[top].astype(value_dtype or wide))
        residual[top] -= packet.values
        velocity[top] = 0
        state = ours.state_dict()
        assert_array_equal(state["residual/w"], residual.reshape(shape), strict=True)
        if momentum:
            assert_array_equal(state["velocity/w"], velocity.reshape(shape))


def assert_every_element_is_sent_or_owed(gradient):
    ours = compressor(0.01)
    sent = sum(ours.compress(gradient, "").to_dense() for _ in range(2))
    assert_array_equal(sent + ours.state_dict()["residual/"], 2 * gradient)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("size", [32_769, 5 * 32_768, 2_200_001])
def test_a_step_covers_a_gradient_once(size, threads, set_threads, rng):
    set_threads(threads)
    assert_every_element_is_sent_or_owed(rng.standard_normal(size, np.float32))


def test_recycled_residuals_survive_a_failed_step(rng):
    """It is so large that the new residual is written past the caches."""
    gradient = np.resize(rng.standard_normal(99_991, np.float32), (1 << 23) + 77)
    ours, spoiled = compressor(0.001, momentum=0.5), np.append(gradient[1:], np.float32("nan"))
    residual, velocity = np.zeros((2, gradient.size), np.float32)
    for _ in range(3):
        sent = ours.compress(gradient, "w").indices
        with pytest.raises(nmm.NonFiniteGradientError):
            ours.compress(spoiled, "w")
        velocity = velocity / 2 + gradient
        residual += velocity
        residual[sent] = velocity[sent] = 0
    state = ours.state_dict()
    assert np.array_equal(state["residual/w"], residual)
    assert np.array_equal(state["velocity/w"], velocity)


@pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="nothing is recycled")
def test_a_spare_is_reused_only_when_no_view_is_left():
    empty = functools.partial(Spares().empty, (1 << 20,), np.dtype(np.float32))
    view = empty()[:5]
    address, other = view.ctypes.data, empty()
    assert other.ctypes.data != address
    del view
    assert empty().ctypes.data == address


@needs_mprotect
def test_nothing_beyond_a_gradient_is_read(rng):
    room = fenced(np.float32)
    room[:] = rng.standard_normal(room.size)
    for length in *range(1, 140), 1025, room.size:
        assert_every_element_is_sent_or_owed(room[:length])
        assert_every_element_is_sent_or_owed(room[-length:])


@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-39, 3e38])
def test_int8_at_the_ends_of_the_range(value):
    gradient, half = np.full(4, value, np.float32), compressor(0.5, value_dtype="int8")
    sent = half.compress(gradient, name="w").to_dense()
    assert_array_equal(sent + half.state_dict()["residual/w"], gradient)


def test_warm_up_falls_geometrically():
    warming = compressor(2**-8, warmup_steps=3)
    counts = [warming.compress(np.ones(1024, np.float32), "w").indices.size for _ in range(6)]
    assert counts == [256, 64, 16, 4, 4, 4]


def test_a_dict_gives_a_dict_and_shares_names_with_arrays():
    half = compressor(0.5)
    packets = half.compress({"b": [1.0, 2.0], "a": np.float32(3), "e": np.ones((0, 2))})
    assert [(name, p.shape) for name, p in packets.items()] == [
        ("b", (2,)),
        ("a", ()),
        ("e", (0, 2)),
    ]
    assert half.compress([1.5, 2.0], name="b").to_dense().tolist() == [2.5, 0]
    assert half.compress({}) == {}


def test_packets_do_not_share_the_gradient():
    gradient = np.ones(4, np.float32)
    packet = nmm.GradientCompressor(nmm.GradientCompressionConfig()).compress(gradient)
    gradient[:] = 0
    assert packet.values.tolist() == [1] * 4


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 77_777, 150_002])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"error_feedback": False}])
def test_a_value_that_is_not_finite_changes_nothing(bad, place, options, rng):
    ours, good = compressor(0.001, **options), rng.standard_normal(150_003, np.float32)
    ours.compress({"a": good, "b": good})
    before, spoiled = frozen(ours.state_dict()), good.copy()
    spoiled[place] = bad
    with pytest.raises(
        nmm.NonFiniteGradientError, match=rf"gradient 'b' must be finite.*\({place},\)"
    ):
        ours.compress({"a": good, "new": good, "b": spoiled})
    assert frozen(ours.state_dict()) == before


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("enabled", [True, False])
def test_nan_is_refused_in_every_dtype(dtype, enabled):
    ours = nmm.GradientCompressor(nmm.GradientCompressionConfig(enabled), error_feedback=False)
    with pytest.raises(ValueError, match="must be finite"):
        ours.compress(np.array([9, np.nan], dtype))


@pytest.mark.parametrize(
    ("gradient", "name", "error", "words"),
    [
        (np.ones((2, 2), np.float32), "w", ValueError, r"shape \(2, 2\), but it had \(4,\)"),
        (np.ones(4), "w", TypeError, "float64, but its residual is float32"),
        (np.full(4, 3e38, np.float32), "w", ValueError, "overflows"),
        (np.full(4, 3.4e38, np.float32), "new", ValueError, "too large to send as bfloat16"),
        (np.ones(4, int), "w", TypeError, "int64"),
        (np.ones(4, complex), "new", TypeError, "complex128"),
        (np.ones(4, np.float32), None, ValueError, "error feedback needs a name"),
        ([np.ones(2), np.ones(2)], "new", TypeError, "list of arrays"),
        ({"new": [[np.ones(2)], [np.ones(2)]]}, None, TypeError, "list of arrays"),
        ((np.ones(2), np.ones(3)), "new", TypeError, "tuple of arrays"),
        (collections.deque([np.ones(2)] * 2), "new", TypeError, "deque of arrays"),
        (None, "w", TypeError, "object"),
        (np.ones(4, np.float32), 3, TypeError, "name must be a str"),
        ({3: np.ones(4)}, None, TypeError, "name must be a str"),
        ({"w": np.ones(4)}, "w", TypeError, "name must be None"),
    ],
)
def test_bad_gradients_change_nothing(gradient, name, error, words):
    ours = compressor(0.25, value_dtype="bfloat16")
    ours.compress(np.full(4, 3e38, np.float32), name="w")
    before = frozen(ours.state_dict())
    with pytest.raises(error, match=f"GradientCompressor.compress: .*{words}"):
        ours.compress(gradient, name=name)
    assert frozen(ours.state_dict()) == before


@pytest.mark.parametrize(
    "options", [{"momentum": 0.9, "value_dtype": "int8"}, {}, {"error_feedback": False}]
)
def test_a_resumed_run_has_the_same_bits(options, rng):
    shapes = {"a/b.weight": (40, 50), "": (9,), "version": (), "ünïcode": (0, 3)}
    steps = [{n: rng.standard_normal(s, np.float32) for n, s in shapes.items()} for _ in range(6)]
    first, second = (compressor(0.02, warmup_steps=4, **options) for _ in range(2))
    for gradients in steps[:2]:
        first.compress(gradients)
    second.load_state_dict(safetensors.numpy.load(safetensors.numpy.save(first.state_dict())))
    for gradients in steps[2:]:
        sent = [[p.to_bytes() for p in c.compress(gradients).values()] for c in (first, second)]
        assert sent[0] == sent[1]
    assert frozen(first.state_dict()) == frozen(second.state_dict())


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_a_state_goes_through_save_and_load(suffix, tmp_path, rng):
    shapes = {"a/b.weight": (40, 50), "": (), "ünïcode": (0, 3)}
    gradients = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    first, second = (compressor(0.02, momentum=0.9) for _ in range(2))
    first.compress(gradients)
    nmm.save(tmp_path / f"state{suffix}", first.state_dict())
    second.load_state_dict(nmm.load(tmp_path / f"state{suffix}"))
    for ours in first, second:
        ours.compress(gradients)
    assert frozen(first.state_dict()) == frozen(second.state_dict())


def test_states_are_copies():
    ours = compressor(0.25)
    ours.compress([4.0, -3, 2, 1], name="w")
    state = ours.state_dict()
    before = frozen(state)
    ours.compress([4.0, -3, 2, 1], name="w")
    ours.load_state_dict(state)
    ours.compress([4.0, -3, 2, 1], name="w")
    assert frozen(state) == before


def test_a_compressor_unpickled_from_read_only_memory_leaves_it_alone():
    ours, buffers = compressor(0.25, momentum=0.5), []
    gradient = np.float32([4, -3, 2, 1])
    ours.compress(gradient, "w")
    data = pickle.dumps(ours, 5, buffer_callback=buffers.append)
    lent = [bytes(buffer) for buffer in buffers]
    twin = pickle.loads(data, buffers=lent)
    sent = twin.compress(gradient, "w").to_bytes()
    assert lent == [bytes(buffer) for buffer in buffers] != []
    assert sent == ours.compress(gradient, "w").to_bytes()
    assert frozen(twin.state_dict()) == frozen(ours.state_dict())


def stored_state():
    """One step of [[4, -3], [2, 1]] under the name "w", keeping a quarter, with momentum."""
    return safetensors.numpy.load_file(SAMPLES / "state-v1.safetensors")


def test_the_stored_state_resumes():
    ours = compressor(0.25, momentum=0.5)
    ours.load_state_dict(stored_state())
    assert frozen(ours.state_dict()) == frozen(stored_state())
    packet = ours.compress(np.zeros((2, 2), np.float32), name="w")
    assert packet.to_dense().tolist() == [[0, -4.5], [0, 0]]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", None),
        ("version", [2]),
        ("velocity/w", None),
        ("steps/w", None),
        ("steps/w", [-1]),
        ("steps/w", [1.0]),
        ("shape/w", [2, 4, 1]),
        ("shape/w", [3, 2, 2]),
        ("residual/w", np.zeros(3, np.float32)),
        ("residual/w", np.zeros((2, 2))),
        ("residual/w", np.zeros((2, 2), np.float16)),
        ("residual/w", np.full((2, 2), np.nan, np.float32)),
        ("stray", [1]),
        (7, [1]),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(key, value):
    ours = compressor(0.25, momentum=0.5)
    ours.compress(np.ones(8, np.float32), name="other")
    before = frozen(ours.state_dict())
    state = {k: v for k, v in (stored_state() | {key: value}).items() if v is not None}
    with pytest.raises(nmm.FormatError, match="load_state_dict"):
        ours.load_state_dict(state)
    assert frozen(ours.state_dict()) == before


def test_a_state_from_other_settings_is_refused():
    with pytest.raises(nmm.FormatError, match=r"'velocity/w'.*momentum"):
        compressor(0.25).load_state_dict(stored_state())


def test_tensors_without_names_never_share_a_state():
    with pytest.raises(ValueError, match="warm-up needs a name"):
        compressor(0.25, error_feedback=False, warmup_steps=2).compress([1.0])
    stateless = compressor(0.25, error_feedback=False)
    stateless.compress([1.0, 2.0], name="")
    before = frozen(stateless.state_dict())
    stateless.compress([1.0])
    assert frozen(stateless.state_dict()) == before


def test_a_pickle_of_release_0_1_resumes_under_the_empty_name():
    """One step of [4, -3, 2, 1] without a name, keeping a quarter."""
    ours = pickle.loads((SAMPLES / "compressor-v1.pickle").read_bytes())
    assert ours.compress([0.0] * 4, name="").to_dense().tolist() == [0, -3, 0, 0]


@pytest.mark.parametrize("options", [{"momentum": 0.5, "value_dtype": "int8"}, {}])
def test_an_interrupt_anywhere_changes_nothing(options, rng):
    shapes = {"a": (9,), "b": (3, 4), "large": (70_000,)}
    gradients = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    ours, twin = compressor(0.1, **options), compressor(0.1, **options)
    for each in ours, twin, twin:
        expected = nmm.gradients_to_bytes(each.compress(gradients))
    before, lines_left, tracer = frozen(ours.state_dict()), 0, sys.gettrace()

    def interrupt(frame, event, _):
        nonlocal lines_left
        if Path(frame.f_code.co_filename).parent.name != "compression":
            return None
        lines_left -= event == "line" and frame.f_code.co_name != "_all_or_nothing"
        if lines_left < 0:
            raise KeyboardInterrupt
        return interrupt

    for lines in itertools.count():
        lines_left = lines
        sys.settrace(interrupt)
        try:
            packets = ours.compress(gradients)
            break
        except KeyboardInterrupt:
            assert frozen(ours.state_dict()) == before
        finally:
            sys.settrace(tracer)
    assert lines > 50
    assert nmm.gradients_to_bytes(packets) == expected
    assert frozen(ours.state_dict()) == frozen(twin.state_dict())


def test_threads_that_share_a_compressor_lose_no_step():
    ours, gradient = compressor(0.01), np.ones(70_000, np.float32)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda name: ours.compress(gradient, name), "abcd" * 20)]
    assert [ours.state_dict()[f"steps/{name}"].item() for name in "abcd"] == [20] * 4


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"error_feedback": False}])
def test_a_changing_loss_scale_is_as_unscaling_first(options, rng):
    scaled, plain = (compressor(0.1, whole=["bias"], **options) for _ in range(2))
    for scale in 1024.0, 3.0, 0.5:
        floats = {name: rng.standard_normal(99, np.float32) for name in ("weight", "bias")}
        unscaled = {name: array / np.float32(scale) for name, array in floats.items()}
        packets = scaled.compress(floats | {"count": np.int64(7)}, loss_scale=scale)
        expected = plain.compress(unscaled | {"count": np.int64(7)})
        assert nmm.gradients_to_bytes(packets) == nmm.gradients_to_bytes(expected)
    assert frozen(scaled.state_dict()) == frozen(plain.state_dict())


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf, 1e39])
def test_a_bad_loss_scale(scale):
    with pytest.raises(ValueError, match="loss_scale must be a positive"):
        compressor(0.5).compress([1.0], "w", loss_scale=scale)


def test_importing_does_not_load_mpi():
    script = "import sys, numbamm; sys.exit('mpi4py' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
