import math
import pickle
import struct
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import numbamm as nmm

from_bytes = nmm.CompressedGradient.from_bytes
SAMPLES = Path(__file__).parent / "samples"
# name: indices, values, shape
STORED = {
    "sparse-float32": ([3, 4, 70, 199], [0.5, -1, 2, 1e30], (10, 20)),
    "bitmap-float64": ([0, 2, 9], [0.1, -0.2, 0.3], (10,)),
    "whole-float16": ([0, 1], [1, -60000], (1, 2)),
    "sparse-bfloat16": ([999], [-3], (1000,)),
    "bitmap-int8": ([1, 2], [254, -6], (4,)),
}


def stored(name):
    return (SAMPLES / f"v1-{name}.packet").read_bytes()


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def header(count, shape, version=1, decoded=1, code=1):
    return struct.pack(
        f"<4s4BQ{len(shape)}Q", b"NMGC", version, decoded, code, len(shape), count, *shape
    )


@pytest.mark.parametrize("name", STORED)
def test_stored_packets_open_and_are_written_alike(name):
    (indices, values, shape), packet = STORED[name], from_bytes(stored(name))
    assert (packet.indices.tolist(), packet.shape) == (indices, shape)
    dtype = np.float64 if "64" in name else np.float32
    assert_array_equal(packet.values, np.array(values, dtype), strict=True)
    assert packet.to_bytes() == stored(name)


@pytest.mark.parametrize("size", [1000, 100_003, 2**45])
@pytest.mark.parametrize("count", [1, 4, 63, 64, 65, 249, 250, 999])
def test_the_bytes_are_as_documented(size, count, rng):
    indices = sorted(rng.choice(size, count, replace=False).tolist())
    if size <= 4 * count:
        bits = [place in indices for place in range(size)]
    else:
        low = math.floor(math.log2(size / count))
        marks = {(index >> low) + place for place, index in enumerate(indices)}
        bits = [index >> bit & 1 for bit in range(low) for index in indices]
        bits += [place in marks for place in range(count + (size - 1 >> low))]
    values = struct.pack(f"<{count}f", *range(count))
    body = header(count, [size]) + values + np.packbits(bits, bitorder="little").tobytes()
    packet = nmm.CompressedGradient(indices, np.arange(count, dtype=np.float32), size)
    assert packet.to_bytes() == sealed(body)


def test_an_array_that_has_no_buffer_is_a_type_error():
    with pytest.raises(TypeError, match="from_bytes: data must be bytes-like"):
        from_bytes(np.ones(40, ml_dtypes.bfloat16))


@given(
    st.integers(0, 2**32),
    st.integers(0, 40) | st.integers(0, 2**59),
    st.integers(0, 300),
    st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32, np.float64]),
)
def test_round_trip(seed, size, count, dtype):
    rng = np.random.default_rng(seed)
    indices = np.sort(rng.choice(size, min(count, size), replace=False))
    values = rng.standard_normal(indices.size).astype(dtype)
    packet = from_bytes(nmm.CompressedGradient(indices, values, (size,)).to_bytes(), size)
    assert_array_equal(packet.indices, indices)
    assert_array_equal(packet.values, values)


@pytest.mark.parametrize("fraction", [1e-4, 0.001, 0.01, 0.1, 0.249, 0.25, 0.5, 0.51, 0.999, 1])
@pytest.mark.parametrize("clustered", [False, True])
def test_indices_are_within_two_bits_of_the_entropy_bound(fraction, clustered, rng):
    size = 10**6
    k = round(size * fraction)
    indices = np.arange(size - k, size) if clustered else np.sort(rng.permutation(size)[:k])
    data = nmm.CompressedGradient(indices, np.ones(k, np.float32), (size,)).to_bytes()
    bound = (math.lgamma(size + 1) - math.lgamma(k + 1) - math.lgamma(size - k + 1)) / math.log(2)
    assert 8 * (len(data) - 28 - 4 * k) <= bound + 2 * k


@pytest.mark.parametrize("name", STORED)
def test_every_cut_and_every_flipped_bit_is_refused(name):
    data = stored(name)
    number = int.from_bytes(data)
    cuts = [data[:length] for length in range(len(data))]
    flips = [(number ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in *cuts, *flips, data + b"\0":
        with pytest.raises(nmm.FormatError, match="from_bytes"):
            from_bytes(damaged)


@pytest.mark.parametrize("name", STORED)
def test_fuzz_behind_a_valid_checksum(name, rng):
    """Whatever is accepted is a sound packet, and the only way to write that packet."""
    accepted = 0
    for _ in range(3000):
        body = np.frombuffer(stored(name)[:-4], np.uint8).copy()
        for place in rng.integers(4, body.size, rng.integers(1, 4)):
            body[place] = rng.choice(
                [0, 255, rng.integers(256), body[place] ^ 1 << rng.integers(8)]
            )
        data = sealed(body.tobytes())
        try:
            packet = from_bytes(data, max_size=10**4)
        except nmm.FormatError:
            continue
        accepted += 1
        nmm.CompressedGradient(packet.indices, packet.values, packet.shape)
        assert packet.to_bytes() == data
        assert_array_equal(nmm.average_gradients([packet]), packet.to_dense())
    assert 0 < accepted < 3000


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (header(0, (2**31 + 1,)), "max_size"),
        (header(0, (2**16, 2**15)), "36 bytes stand for 2147483648 elements"),
        (header(0, (2**22 + 1,)), "give max_size"),
        (header(1, (2**30,)) + struct.pack("<fI", 1, 1 << 30), "give max_size"),
        (header(0, (4,), decoded=19, code=19), "0 int64 values for 4"),
        (header(1, (1,), decoded=24, code=24) + b"\2", "neither 0 nor 1"),
        (header(0, (2**40, 2**40)), "larger than any"),
        (header(0, (0, 2**63)), "larger than any"),
        (header(0, (1,) * 65), "larger than any"),
        (header(2**30, (2**31,)), "declares"),
        (header(2**60, (4,)), "declares"),
        (header(0, (4,), version=2), "version 2"),
        (header(0, (4,), code=9), "unknown"),
        (header(0, (4,), code=2), "don't fit"),
        (header(1, (1,)) + struct.pack("<f", np.nan), "not finite"),
        (header(1, (1,), code=5) + struct.pack("<fb", 3e38, 127), "not finite"),
        (header(1, (3,)) + struct.pack("<fB", 1, 0b1000), "below 3"),
        (header(2, (16,)) + struct.pack("<2fH", 1, 1, 0b11_00_00_00), "must rise"),
    ],
)
def test_impossible_packets_are_refused_with_no_large_allocation(body, words):
    tracemalloc.start()
    with pytest.raises(nmm.FormatError, match=words):
        from_bytes(sealed(body))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize(("size", "count"), [(2**22, 1), (10**9, 10**4)])
def test_very_sparse_packets_open_by_default(size, count):
    packet = nmm.CompressedGradient(np.arange(count), np.ones(count, np.float16), size)
    assert from_bytes(packet.to_bytes()).shape == (size,)


def test_the_stored_integers_open_and_are_written_alike():
    packet = from_bytes(stored("whole-int64"))
    assert_array_equal(packet.to_dense(), np.int64([[2**53 + 1, -1]]), strict=True)
    assert packet.to_bytes() == sealed(header(2, (1, 2), 1, 19, 19) + packet.values.tobytes())


def test_max_size_counts_elements():
    assert from_bytes(stored("sparse-float32"), max_size=200).shape == (10, 20)
    with pytest.raises(nmm.FormatError, match="max_size, 199"):
        from_bytes(stored("sparse-float32"), max_size=199)


def test_any_buffer_is_read_and_none_is_kept():
    buffer = bytearray(stored("bitmap-float64"))
    packets = [from_bytes(buffer), from_bytes(np.repeat(np.frombuffer(buffer, np.uint8), 2)[::2])]
    buffer[:] = bytes(len(buffer))
    assert [packet.to_bytes() for packet in packets] == [stored("bitmap-float64")] * 2
    with pytest.raises(TypeError, match="bytes-like"):
        from_bytes("text")


def test_packets_are_read_only_and_pickle():
    packet = pickle.loads(pickle.dumps(from_bytes(stored("bitmap-int8"))))
    assert packet.to_bytes() == stored("bitmap-int8")
    for array in packet.indices, packet.values:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize(
    ("indices", "values", "shape", "error"),
    [
        ([1, 0], [1.0, 1.0], (4,), ValueError),
        ([1, 1], [1.0, 1.0], (4,), ValueError),
        ([-1], [1.0], (4,), ValueError),
        ([4], [1.0], (4,), ValueError),
        ([2**64 - 1], [1.0], (4,), ValueError),
        ([0], [1.0, 2.0], (4,), ValueError),
        ([0], [np.inf], (4,), ValueError),
        ([], [], (-1,), ValueError),
        ([0.0], [1.0], (4,), TypeError),
        ([0], [1.0], (4.0,), TypeError),
    ],
)
def test_the_constructor_checks(indices, values, shape, error):
    with pytest.raises(error, match="CompressedGradient"):
        nmm.CompressedGradient(indices, values, shape)
