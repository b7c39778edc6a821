import gc
import os
import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

import numbamm as nmm

from .writers import (
    GGML_TYPES,
    GGUF_FORMATS,
    assert_holds,
    assert_refused,
    fuzz,
    info,
    key,
    raw_gguf,
    string,
    write_gguf,
)

NUMBERS = [kind for kind in Value if kind not in (Value.STRING, Value.ARRAY)]
Q8_0 = (gguf.quants.quantize(np.arange(64, dtype=np.float32).reshape(2, 32), Type.Q8_0), Type.Q8_0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.fixture
def sample(path):
    def prepare(writer):
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_float32("eps", 0.5)
        writer.add_custom_alignment(32)

    return write_gguf(path, {"q": Q8_0, "f": np.ones((2, 8), np.float32)}, prepare)


@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 17)])
@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_quantized_tensors_keep_their_blocks(path, rng, format, leading):
    _, size, block_bytes = GGML_TYPES[format]
    blocks = rng.integers(256, size=(*leading, 2 * block_bytes), dtype=np.uint8)
    q = nmm.load(write_gguf(path, {"first": np.ones(3, np.int8), "w": (blocks, format)}))["w"]
    assert (q.format, q.shape) == (format, (*leading, 2 * size))
    np.testing.assert_array_equal(q.to_blocks(), blocks)


@pytest.mark.slow
def test_a_tensor_outlives_its_checkpoint_and_dequantizes_as_in_gguf(sample):
    q = nmm.load(sample)["q"]
    gc.collect()
    np.testing.assert_array_equal(nmm.dequantize(q), gguf.quants.dequantize(*Q8_0))


@pytest.mark.parametrize("alignment", [1, 8, 32, 4096])
def test_dense_tensors(path, rng, alignment):
    dtypes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
    arrays = {dtype: rng.uniform(-99, 99, (3, 5)).astype(dtype) for dtype in dtypes}
    arrays |= {"empty": np.ones((0, 4), "f4"), "scalar": np.array(2, "f4")}
    bf16 = rng.normal(size=(3, 7)).astype(ml_dtypes.bfloat16)
    written = arrays | {"bf16": (bf16.view(np.uint8), Type.BF16)}
    tensors = nmm.load(write_gguf(path, written, lambda w: w.add_custom_alignment(alignment)))
    assert list(tensors) == list(written)
    assert_holds(tensors, arrays | {"bf16": bf16})
    assert not any(array.flags.writeable for array in tensors.values())


@pytest.mark.parametrize("kind", NUMBERS, ids=lambda kind: kind.name)
def test_metadata_numbers_keep_their_types(path, kind):
    dtype = np.dtype(kind.name.lower())
    value = np.iinfo(dtype).max if dtype.kind in "iu" else dtype.type(0.1).item()

    def prepare(writer):
        writer.add_key_value("one", value, kind)
        writer.add_key_value("many", [value] * 3, Value.ARRAY, kind)

    metadata = nmm.load(write_gguf(path, {}, prepare)).metadata
    assert type(metadata["one"]) is dtype.type
    assert metadata["one"] == value
    np.testing.assert_array_equal(metadata["many"], np.full(3, value, dtype), strict=True)


def test_metadata_strings_and_nested_arrays(sample):
    metadata = nmm.load(sample).metadata
    assert metadata["general.architecture"] == "test"
    assert metadata["tokens"] == ["a", "bc"]
    assert [inner.tolist() for inner in metadata["nested"]] == [[1, 2], [3]]


def test_tokens_that_are_not_utf8_keep_their_bytes(path):
    tokens = [b"\xe2\x96", "é\0".encode(), b""]
    write_gguf(path, {}, lambda writer: writer.add_array("tokens", tokens))
    assert [t.encode(errors="surrogateescape") for t in nmm.load(path).metadata["tokens"]] == tokens


def test_a_name_gives_one_object_even_to_racing_threads(sample):
    tensors = nmm.load(sample)
    with ThreadPoolExecutor(4) as pool:
        assert all(q is tensors["q"] for q in pool.map(tensors.get, ["q"] * 16))


def test_the_mapping_is_read_only(sample):
    tensors = nmm.load(sample)
    with pytest.raises(TypeError):
        tensors["q"] = None
    with pytest.raises(TypeError):
        tensors.metadata["eps"] = None
    with pytest.raises(KeyError, match="absent"):
        tensors["absent"]
    assert tensors.get("absent") is None


def test_an_unknown_type_spoils_only_its_tensor(path):
    infos = [info(b"odd\x1b[2J", [7], kind=99), info(b"good", [8], offset=64)]
    path.write_bytes(raw_gguf(infos=infos, data=bytes(64) + np.arange(8, dtype="f4").tobytes()))
    tensors = nmm.load(path)
    assert list(tensors) == ["odd\x1b[2J", "good"]
    assert len(tensors) == 2
    assert "odd\x1b[2J" in tensors
    assert tensors["good"].tolist() == list(range(8))
    with pytest.raises(nmm.FormatError, match=r"'odd\\x1b\[2J' has GGUF type 99 \(unknown\)"):
        tensors["odd\x1b[2J"]


def test_every_type_of_gguf_loads_or_is_refused_by_name(path):
    written = {name: (np.zeros((3, t[2]), np.uint8), name) for name, t in GGML_TYPES.items()}
    tensors = nmm.load(write_gguf(path, written))
    for name, (kind, size, _) in GGML_TYPES.items():
        if name in GGUF_FORMATS or size == 1:
            assert tensors[name].shape == (3, size)
        else:
            with pytest.raises(nmm.FormatError, match=rf"{kind} \({name}\)"):
                tensors[name]


def test_version_2_long_names_and_no_last_padding(path):
    path.write_bytes(raw_gguf(infos=[info(b"n" * 127, [1])], data=struct.pack("<f", 3), version=2))
    assert nmm.load(path)["n" * 127].tolist() == [3]


def test_a_file_cut_at_any_byte(sample):
    for size in reversed(range(sample.stat().st_size)):
        os.truncate(sample, size)
        assert_refused(sample)


def alignment(value, kind=Value.UINT32):
    return raw_gguf([key(b"general.alignment", kind, struct.pack("<I", value))])


def array_of(kind, count):
    return raw_gguf([key(b"k", Value.ARRAY, struct.pack("<IQ", kind, count))])


BYTE = key(b"k\n", Value.UINT8, b"\1")
DAMAGED = [
    ("starts with", b"GGML" + bytes(60)),
    ("version 1", raw_gguf(version=1)),
    ("version 4", raw_gguf(version=4)),
    ("big-endian", raw_gguf(version=3 << 24)),
    ("tensors; the limit", b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0)),
    ("keys; the limit", b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60)),
    ("power of two", alignment(0)),
    ("power of two", alignment(3)),
    ("got int32", alignment(32, Value.INT32)),
    ("cut short", raw_gguf([key(b"k", Value.STRING, struct.pack("<Q", 2**60))])),
    ("cut short", array_of(Value.FLOAT64, 2**61)),
    ("cut short", array_of(Value.STRING, 2**20)),
    ("strings; the limit", array_of(Value.STRING, 2**60)),
    ("inner arrays; the limit", array_of(Value.ARRAY, 2**60)),
    ("type 13", array_of(13, 0)),
    ("nested", raw_gguf([key(b"k", Value.ARRAY, struct.pack("<IQ", Value.ARRAY, 1) * 2000)])),
    ("key has 0 bytes", raw_gguf([key(b"", Value.UINT8, b"\1")])),
    (r"'k\\n' appears twice", raw_gguf([BYTE, BYTE])),
    ("'w' appears twice", raw_gguf(infos=[info(b"w", [0])] * 2)),
    ("name has 1025 bytes", raw_gguf(infos=[info(b"w" * 1025, [0])])),
    ("33 axes", raw_gguf(infos=[info(b"w", [1] * 33)], data=bytes(32))),
    ("cut short", raw_gguf(infos=[info(b"w", [2**40, 2**40])])),
    ("is empty", raw_gguf(infos=[info(b"w", [0, 2**40, 2**40])])),
    ("multiple of 32", raw_gguf(infos=[info(b"w", [16, 2], Type.Q4_0)], data=bytes(32))),
    ("multiple of 32", raw_gguf(infos=[info(b"w", [], Type.Q4_0)], data=bytes(32))),
    ("offset", raw_gguf(infos=[info(b"w", [8], offset=2**63)], data=bytes(32))),
    ("offset 0", raw_gguf(infos=[info(b"a", [8]), info(b"b", [8])], data=bytes(64))),
    ("offset 4", raw_gguf(infos=[info(b"a", [1], 99), info(b"b", [1], 0, 4)], data=bytes(64))),
    ("cut short", raw_gguf(infos=[info(b"a", [1], 99), info(b"b", [1], 99, 2**40)])),
    ("padding", raw_gguf(infos=[info(b"w", [1])], data=bytes(31))),
    ("must be an integer", raw_gguf([key(b"split.count", Value.STRING, string(b"2"))])),
    ("one of 2 parts", raw_gguf([key(b"split.count", Value.UINT16, b"\2\0")])),
]


@pytest.mark.parametrize(("match", "data"), DAMAGED, ids=[match for match, _ in DAMAGED])
def test_damage_is_refused(path, match, data):
    path.write_bytes(data)
    assert_refused(path, match)


def test_a_large_file_does_not_excuse_a_large_header(path):
    path.write_bytes(raw_gguf([key(b"k", Value.STRING, struct.pack("<Q", 2**29))]))
    os.truncate(path, 2**30)
    assert_refused(path, "the limit is")


def test_fuzz(sample, rng):
    fuzz(sample, rng, 3000, gguf.GGUFReader(sample).data_offset)


@pytest.fixture
def large(path):
    """150,000 strings, and a hole that stands for a tensor of over 1 GB."""
    tokens = b"".join(string(b"token%d" % n) for n in range(150_000))
    keys = [key(b"tokens", Value.ARRAY, struct.pack("<IQ", Value.STRING, 150_000) + tokens)]
    path.write_bytes(raw_gguf(keys, [info(b"w", [2**15, 2**15], Type.Q8_0)]))
    os.truncate(path, path.stat().st_size + 2**25 * 34)
    return path


def test_a_large_model_opens_with_little_allocation(large):
    tracemalloc.start()
    try:
        tensors = nmm.load(large)
        assert tensors["w"].shape == (2**15, 2**15)
        assert tensors.metadata["tokens"][-1] == "token149999"
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_local_model_needs_neither_gguf_nor_the_hub_client(sample):
    code = (
        "import sys, numbamm; dict(numbamm.load(sys.argv[1]));"
        "print({'gguf', 'huggingface_hub', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, sample], text=True) == "set()\n"


class TestSplit:
    @pytest.fixture
    def arrays(self):
        return {f"t{n}": np.full(5, n, np.float32) for n in range(4)}

    @pytest.fixture
    def parts(self, path, arrays):
        write_gguf(path, arrays, split_max_tensors=2, small_first_shard=True)
        parts = sorted(path.parent.iterdir())
        assert [len(gguf.GGUFReader(part).tensors) for part in parts] == [0, 2, 2]
        return parts

    def test_any_part_or_the_folder_opens_all(self, parts, arrays):
        for where in *parts, parts[0].parent:
            tensors = nmm.load(where)
            assert_holds(tensors, arrays)
            assert tensors.metadata == {"general.architecture": "test"}

    @pytest.mark.parametrize("lost", range(3))
    def test_a_missing_part_is_named(self, parts, lost):
        parts[lost].unlink()
        with pytest.raises(FileNotFoundError, match=f"needs '{parts[lost].name}'"):
            nmm.load(parts[0].parent)

    def test_a_part_in_the_wrong_place(self, parts):
        parts[2].write_bytes(parts[1].read_bytes())
        assert_refused(parts[0], "split.no")

    def test_a_tensor_in_two_parts(self, parts):
        parts[2].write_bytes(parts[2].read_bytes().replace(b"t2", b"t0"))
        assert_refused(parts[0], "'t0' is in an earlier part")

    def test_parts_of_different_models(self, path, parts, arrays):
        first = parts[0].read_bytes()
        del arrays["t3"]
        write_gguf(path, arrays, split_max_tensors=2, small_first_shard=True)
        parts[0].write_bytes(first)
        assert_refused(parts[0], "3 tensors, not 4")


def test_five_axes_as_video_models_have(tmp_path):
    arrays = {"patch": np.arange(48, dtype=np.float32).reshape(2, 3, 2, 2, 2), "b": np.ones(2)}
    assert_holds(nmm.load(write_gguf(tmp_path / "m.gguf", arrays)), arrays)


def test_type_43_is_fp8_unless_a_fork_wrote_larger_blocks(tmp_path):
    path, codes = tmp_path / "m.gguf", np.arange(64, dtype=np.uint8).reshape(2, 32)
    path.write_bytes(raw_gguf(infos=[info(b"w", [32, 2], 43)], data=codes.tobytes()))
    assert_holds(nmm.load(path), {"w": codes.view(ml_dtypes.float8_e4m3fn)})
    path.write_bytes(raw_gguf(infos=[info(b"w", [32, 2], 43)], data=bytes(2 * 33)))
    assert_refused(path, "more bytes than F8_E4M3")


def test_rotated_weights(tmp_path):
    arrays = {"a.weight": np.ones((2, 2), np.float32)}
    write_gguf(tmp_path / "m.gguf", arrays, lambda w: w.add_uint32("prism.hadamard.version", 1))
    assert_refused(tmp_path, "prism.hadamard.version is set")
    assert_holds(nmm.load(tmp_path, stored=True), arrays)
