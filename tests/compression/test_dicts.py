"""Models' dicts: grouped tensors, tensors that are sent whole, and the message."""

import copy
import json
import pickle
import struct
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import numbamm as nmm

from .test_compressor import SAMPLES, compressor, frozen
from .test_packet import sealed

STORED = SAMPLES / "v1-dict.message"


def as_bytes(packets):
    return [(name, packet.to_bytes()) for name, packet in packets.items()]


def message(rows, body=b""):
    table = zlib.compress(rows if isinstance(rows, bytes) else json.dumps(rows).encode())
    return sealed(struct.pack("<4sBQ", b"NMGD", 1, len(table)) + table + body)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("fraction", [0.01, 0.6])
def test_each_tensor_sends_its_own_top_k(dtype, fraction, rng):
    sizes = [*range(70), 1000, 32_768, 65_536, 65_537, 5, 0]
    gradients = {
        str(i): rng.normal(0, 9, n).round(i % 2).astype(dtype) for i, n in enumerate(sizes)
    }
    for name, packet in compressor(fraction, error_feedback=False).compress(gradients).items():
        gradient = gradients[name].astype(np.float64)
        top = np.argsort(-abs(gradient), kind="stable")[: int(np.ceil(gradient.size * fraction))]
        assert_array_equal(packet.indices, np.sort(top))
        assert_array_equal(packet.values, gradient[packet.indices])


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([None, "bfloat16", "int8"]))
def test_any_dicts_are_as_their_tensors_one_by_one(seed, value_dtype):
    """The dicts change in members and in order, so the groups are split and joined."""
    rng = np.random.default_rng(seed)
    shapes = [(), (0, 3), (1,), (7,), (7,), (30, 40), (30, 40), (66_000,), (2, 1, 500)]
    options = {"momentum": 0.5, "warmup_steps": 2, "value_dtype": value_dtype, "whole": ["*3"]}
    together, alone = compressor(0.2, **options), compressor(0.2, **options)
    for _ in range(4):
        chosen = rng.permutation(len(shapes))[: rng.integers(len(shapes) + 1)]
        gradients = {
            f"layer{i}": rng.standard_normal(shapes[i], "f8" if i % 4 == 2 else "f4")
            for i in chosen
        }
        packets = together.compress(gradients)
        expected = {name: alone.compress(array, name) for name, array in gradients.items()}
        assert as_bytes(packets) == as_bytes(expected)
        for sent in packets, expected, dict(reversed(packets.items())):
            arrived = nmm.gradients_from_bytes(nmm.gradients_to_bytes(sent))
            assert as_bytes(arrived) == as_bytes(sent)
            means = nmm.average_gradients([packets, arrived])
            assert frozen(means) == frozen({n: p.to_dense() + 0 for n, p in packets.items()})
    assert frozen(together.state_dict()) == frozen(alone.state_dict())


def test_a_dict_may_change_its_layout_under_the_same_names(rng):
    ours, values = compressor(0.25, error_feedback=False), rng.standard_normal((4, 6), np.float32)
    for array in values, values.astype(">f4"), np.asfortranarray(values), values.astype("f2"):
        for packet in ours.compress({"a": values, "b": array}).values():
            assert_array_equal(packet.indices, np.sort(np.argsort(-abs(values), None)[:6]))
    assert ours.compress({"a": values, "b": values.view("i4")})["b"].values.size == 24
    for shape in (6, 4), (4, 6, 1), (24,):
        with pytest.raises(ValueError, match="but it had"):
            ours.compress({"a": values, "b": values.reshape(shape)})


@pytest.mark.parametrize(
    "statement",
    [
        *("d = {**d}", "d = dict(d)", "d = d.copy()", "d = {} | d", "d = d | {}", "d.clear()"),
        *("d = copy.copy(d)", "d = pickle.loads(pickle.dumps(d))", "d = type(d)(d.items())"),
        *("d |= {'a': one}", "d.update(c=one)", "d['a'] = one", "del d['a']", "d.popitem()"),
        *("d = {'x': d.pop('a')}", "d = {'x': d.get('b')}", "d = {'x': d.setdefault('b')}"),
        *("d.setdefault('c', one)", "d = dict(zip('xy', d.values()))", "d = (lambda **k: k)(**d)"),
        *("assert d != fresh()", "assert not dict.fromkeys(d) == d", "assert 'shape' in repr(d)"),
    ],
)
def test_packets_behave_as_a_plain_dict(statement):
    def fresh():
        return compressor(0.5).compress({"a": [1.0, 2.0], "b": [4.0, 3.0, 5.0]})

    messages, one = [], nmm.CompressedGradient([0], [7.0], (1,))
    for packets in fresh(), dict(fresh().items()):
        scope = {"d": packets, "one": one, "fresh": fresh, "copy": copy, "pickle": pickle}
        exec(statement, scope)
        assert isinstance(scope["d"], dict)
        messages.append(nmm.gradients_to_bytes(scope["d"]))
    assert messages[0] == messages[1]


def test_senders_may_have_grouped_their_tensors_differently(rng):
    gradients = {name: rng.standard_normal(20, np.float32) for name in "abc"}
    together, apart = compressor(0.2).compress(gradients), compressor(0.2)
    mixed = apart.compress({"b": gradients["b"] * 3, "c": gradients["c"] * 3})
    mixed["a"] = apart.compress(gradients["a"] * 3, "a")
    for name, mean in nmm.average_gradients([together, mixed]).items():
        np.testing.assert_allclose(mean, 2 * together[name].to_dense(), 1e-6)


def test_statistics_and_integers_are_sent_whole(rng):
    whole = {
        "layer1.0.bn1.running_mean": rng.standard_normal(64, np.float32),
        "running_var": rng.random(64, np.float32),
        "batch_normalization/moving_variance:0": rng.random(64, np.float32),
        "bn1.num_batches_tracked": np.array(2**53 + 1),
        "mask": rng.random((3, 3)) < 0.5,
        **{code: np.arange(-3, 4).astype(code) for code in ("i1", "i2", "i4", "u1", "u8")},
    }
    ours = compressor(0.01, value_dtype="int8", momentum=0.9)
    for _ in range(2):
        data = nmm.gradients_to_bytes(ours.compress(whole | {"weight": np.ones(300, np.float32)}))
        packets = nmm.gradients_from_bytes(data)
        assert packets.pop("weight").values.size == 3
        for name, packet in packets.items():
            again = nmm.CompressedGradient.from_bytes(packet.to_bytes())
            assert_array_equal(again.to_dense(), whole[name], strict=True)


def test_a_loss_scale_is_not_in_statistics():
    tensors = dict.fromkeys(["bn.bias", "bn.running_var"], np.float32([8]))
    packets = compressor(0.1, whole="bn.*").compress(tensors, loss_scale=4.0)
    assert [packet.values.item() for packet in packets.values()] == [2, 8]


def test_patterns_replace_the_default():
    gradients = dict.fromkeys(["a.bias", "a.Bias", "bn.running_var"], np.ones(4))
    for whole in ["*.bias"], "*.bias":
        packets = compressor(0.25, whole=whole).compress(gradients)
        assert [packet.values.size for packet in packets.values()] == [4, 1, 1]


def test_a_saved_residual_of_a_tensor_that_is_now_whole_is_sent_once():
    old, new = compressor(0.25, whole=()), compressor(0.25)
    old.compress({"bn.running_mean": [4, -3, 2, 1], "w": [1, 2]})
    new.load_state_dict(old.state_dict())
    sent = [new.compress([0] * 4, "bn.running_mean").values.tolist() for _ in range(2)]
    assert sent == [[0, -3, 2, 1], [0] * 4]
    assert new.state_dict()["residual/w"].tolist() == [1, 0]


def test_the_mean_of_integers_is_exact_where_they_agree():
    counts = [[*range(200), last] for last in (1, 2, 2)]
    packets = [compressor(0.1).compress(np.array(each), "counts") for each in counts]
    mean = nmm.average_gradients(packets, [0.3, 0.1, 7])
    assert_array_equal(mean[:-1], np.arange(200.0), strict=True)
    assert mean[-1] == pytest.approx(np.average([1, 2, 2], weights=[0.3, 0.1, 7]))


@pytest.mark.parametrize("shape", [(100,), (32, 32)])
def test_a_thousand_tensors_take_little_more_room_than_one(shape, rng):
    flat = rng.standard_normal((1000, *shape), np.float32)
    named = {f"model.layers.{i // 2}.{('up', 'down')[i % 2]}": g for i, g in enumerate(flat)}
    data = nmm.gradients_to_bytes(compressor(0.01).compress(named))
    assert len(data) < 1.25 * len(compressor(0.01).compress(flat, "w").to_bytes())


def test_any_names_and_very_many():
    one = nmm.CompressedGradient([], [], (2,))
    odd = ["", "a" * 300 + "b", "a" * 300 + "c", '"\0\\', "\udc80", "\U0001f600x", "\U0001f600y"]
    for names in [], odd, [f"{i}" + "x" * 3000 for i in range(500)]:
        data = nmm.gradients_to_bytes(dict.fromkeys(names, one))
        assert list(nmm.gradients_from_bytes(data)) == names


def test_the_stored_message_opens():
    packets = nmm.gradients_from_bytes(STORED.read_bytes())
    assert {name: packet.to_dense().tolist() for name, packet in packets.items()} == {
        "fc.weight": [[0, 254, 0, 0], [0, 0, -6, 0]],
        "bn.running_mean": [0.5, -1],
        "fc.bias": [0, 0, 127],
        "bn.num_batches_tracked": 7,
    }


def test_the_bytes_are_as_documented():
    rows = [[0, "ab", 0, 1, 1, 1, [3]], [1, "c", 1, 17, 17, 1, []], [0, "d", 0, 1, 1, 1, [1, 2]]]
    body = struct.pack("<2fBh", 1.5, -2, 0b10010, 300)
    packets = nmm.gradients_from_bytes(message(rows, body))
    dense = {name: packet.to_dense().tolist() for name, packet in packets.items()}
    assert dense == {"ab": [0, 1.5, 0], "ac": 300, "d": [[0, -2]]}
    assert nmm.gradients_to_bytes(packets)[:-4].endswith(body)


def test_every_cut_and_every_flipped_bit_is_refused():
    data = STORED.read_bytes()
    flips = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    cuts = [data[:length] for length in range(len(data))]
    for damaged in *cuts, *(sealed(cut) for cut in cuts[:-4]), *flips, sealed(data):
        with pytest.raises(nmm.FormatError, match="gradients_from_bytes"):
            nmm.gradients_from_bytes(damaged)


@pytest.mark.parametrize(
    ("rows", "body", "words"),
    [
        ([[0, "a", 0, 1, 1, 0, [2**31]]], b"", "give max_size"),
        ([[0, str(i), i, 1, 1, 0, [2**22]] for i in range(99)], b"", "give max_size"),
        ([[0, str(i), 0, 1, 1, 0, [2**59]] for i in range(32)], b"", "larger than any"),
        ([[0, "a", 0, 1, 1, 2**30, [2**30]]], b"", "declares"),
        ([[0, "a", 0, 1, 1, -1, [4]]], b"", "declares"),
        ([[0, "a", 0, 1, 1, 0, [-4]]], b"", "shape"),
        ([[0, "a", 0, 1, 9, 0, [4]]], b"", "unknown"),
        ([[0, "a", 0, 1, 1, 0, [4]], [1, "", 0, 1, 1, 0, [4]]], b"", "repeats"),
        ([[0, "a", 0, 1, 1, 1, [2]], [0, "b", 0, 1, 1, 0, [2]]], b"\0\0\0\0\x08", "disagree"),
        ([[0, "a", 0, 1, 1, 1, []]], struct.pack("<f", np.inf), "not finite"),
        ([[0, "a", 0, 1, 1, 0, [4.0]]], b"", "damaged"),
        ([[0, "a"]], b"", "damaged"),
        ({}, b"", "damaged"),
        pytest.param(b"[" * 100_000, b"", "damaged", id="deep"),
        pytest.param(b"[" + b" " * (1 << 24) + b"]", b"", "damaged", id="inflating"),
    ],
)
def test_impossible_messages_are_refused_with_no_large_allocation(rows, body, words):
    data = message(rows, body)
    tracemalloc.start()
    with pytest.raises(nmm.FormatError, match=words):
        nmm.gradients_from_bytes(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_max_size_counts_all_elements():
    assert len(nmm.gradients_from_bytes(STORED.read_bytes(), max_size=14)) == 4
    with pytest.raises(nmm.FormatError, match="max_size, 13"):
        nmm.gradients_from_bytes(STORED.read_bytes(), max_size=13)


@pytest.mark.parametrize("packets", [[], {"a": np.ones(2)}, {3: nmm.CompressedGradient([], [], 1)}])
def test_only_a_dict_of_packets_is_written(packets):
    with pytest.raises(TypeError, match="gradients_to_bytes"):
        nmm.gradients_to_bytes(packets)
