import json
import os
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm

from .writers import (
    assert_holds,
    assert_refused,
    fuzz,
    posix,
    raw_safetensors,
    string,
    write_shards,
)

SMALL_FLOATS = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
DTYPES = [
    *map(np.dtype, ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"]),
    np.dtype(ml_dtypes.bfloat16),
    *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in SMALL_FLOATS),
]


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


@pytest.fixture
def sample(path):
    save_file({"a": np.ones((2, 3), np.float32), "b": np.ones(5, np.int8)}, path, {"k": "v"})
    return path


def test_every_dtype_and_rank(path, rng):
    arrays = {
        f"{dtype} {shape}": np.asarray(rng.uniform(1, 99, shape)).astype(dtype)
        for dtype in DTYPES
        for shape in [(), (0, 3), (7,), (2, 1, 3, 1, 5)]
    }
    save_file(arrays, path, {"naïve": "a\nb"})
    tensors = nmm.load(path)
    assert_holds(tensors, arrays)
    assert tensors.metadata == {"naïve": "a\nb"}
    assert not any(array.flags.writeable for array in tensors.values())


def test_packed_dtypes_and_unaligned_data(path):
    header = {
        "f4": entry("F4", [2, 2], 0, 2),
        "f6": entry("F6_E2M3", [4], 2, 5),
        "after": entry("F32", [1], 5, 9),
    }
    path.write_bytes(raw_safetensors(header, b"\x21\xf7" + bytes(3) + struct.pack("<f", 3)))
    tensors = nmm.load(path)
    assert tensors["f4"].astype(float).tolist() == [[0.5, 1], [6, -6]]
    assert not tensors["f4"].flags.writeable
    assert tensors["after"].tolist() == [3]
    with pytest.raises(nmm.FormatError, match="'f6' has dtype F6_E2M3"):
        tensors["f6"]


def test_tensors_are_not_copied(path):
    path.write_bytes(raw_safetensors({"w": entry("BF16", [2**15, 2**14], 0, 2**30)}))
    os.truncate(path, path.stat().st_size + 2**30)
    tracemalloc.start()
    try:
        assert nmm.load(path)["w"][-1, -1] == 0
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_cut_at_any_byte(sample):
    for size in reversed(range(sample.stat().st_size)):
        os.truncate(sample, size)
        assert_refused(sample)


DAMAGED = {
    "huge header": struct.pack("<Q", 2**60) + b"{}",
    "deep header": string(b"[" * 100_000),
    "huge shape": raw_safetensors({"w": entry("U8", [2**40, 2**40], 0, 0)}),
    "huge empty shape": raw_safetensors({"w": entry("U8", [0, 2**40, 2**40], 0, 0)}),
    "many axes": raw_safetensors({"w": entry("U8", [1] * 99, 0, 1)}, b"1"),
    "negative shape": raw_safetensors({"w": entry("U8", [-1], 0, 1)}, b"1"),
    "past the end": raw_safetensors({"w": entry("U8", [2**40], 0, 2**40)}),
    "gap": raw_safetensors({"w\x1b\n" * 999: entry("U8", [1], 1, 2)}, b"12"),
    "overlap": raw_safetensors({"a": entry("U8", [2], 0, 2), "b": entry("U8", [1], 1, 2)}, b"12"),
    "unknown dtype": raw_safetensors({"w": entry("\x1b[2J", [1], 0, 1)}, b"1"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damage_is_refused(path, case):
    path.write_bytes(DAMAGED[case])
    assert_refused(path)


def test_fuzz(sample, rng):
    fuzz(sample, rng, 1000, sample.stat().st_size)


def rename_shard(index, name):
    content = json.loads(index.read_text())
    content["weight_map"]["b"] = name
    index.write_text(json.dumps(content))


class TestShards:
    def test_the_index_or_the_folder_opens_all(self, tmp_path):
        index, arrays = write_shards(tmp_path)
        for where in index, tmp_path:
            assert_holds(nmm.load(where), arrays)
            assert nmm.load(where).metadata == {"format": "pt"}

    def test_one_shard_opens_alone(self, tmp_path):
        write_shards(tmp_path)
        assert list(nmm.load(tmp_path / "model-00002-of-00002.safetensors")) == ["b"]

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_an_index_saved_on_windows(self, tmp_path, encoding):
        index, arrays = write_shards(tmp_path)
        index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
        assert_holds(nmm.load(tmp_path), arrays)

    def test_the_index_settles_what_a_reused_shard_holds(self, tmp_path):
        _, arrays = write_shards(tmp_path)
        first = {"a": arrays["a"], "b": np.zeros(1), "unlisted": np.ones(1)}
        save_file(first, tmp_path / "model-00001-of-00002.safetensors")
        assert_holds(nmm.load(tmp_path), arrays)

    @pytest.mark.parametrize("name", ["lost.safetensors", "n" * 300])
    def test_a_missing_shard_is_named(self, tmp_path, name):
        rename_shard(write_shards(tmp_path)[0], name)
        with pytest.raises(FileNotFoundError, match=name):
            nmm.load(tmp_path)

    def test_a_tensor_missing_from_its_shard(self, tmp_path):
        rename_shard(write_shards(tmp_path)[0], "model-00001-of-00002.safetensors")
        assert_refused(tmp_path, "'b' is not in its shard")

    @pytest.mark.parametrize(
        "text",
        [b"", b"\xff", b"[]", b"{}", b'{"weight_map": []}', b'{"weight_map": {"a": 1}}'],
    )
    def test_a_damaged_index(self, tmp_path, text):
        write_shards(tmp_path)[0].write_bytes(text)
        assert_refused(tmp_path)

    def test_a_deep_or_huge_index(self, tmp_path):
        index, _ = write_shards(tmp_path)
        index.write_bytes(b"[" * 100_000)
        assert_refused(tmp_path, "not valid JSON")
        os.truncate(index, 2**30)
        assert_refused(tmp_path, "the limit")

    @pytest.mark.parametrize(
        "name", ["../m.safetensors", "a/../../m.safetensors", "{}", r"..\m", "C:m", "", ".", "a\0"]
    )
    def test_a_shard_path_outside_the_folder(self, tmp_path, sample, name):
        index, _ = write_shards(tmp_path / "model")
        rename_shard(index, name.format(sample))
        assert_refused(index, "not a path within")

    @posix
    def test_a_link_out_of_the_folder(self, tmp_path, sample):
        index, _ = write_shards(tmp_path / "model")
        (index.parent / "link").symlink_to(tmp_path)
        rename_shard(index, f"link/{sample.name}")
        assert_refused(index, "links out")

    @posix
    def test_a_folder_of_links_to_a_whole_model(self, tmp_path):
        index, arrays = write_shards(tmp_path / "store")
        for file in index.parent.iterdir():
            (tmp_path / "links").mkdir(exist_ok=True)
            (tmp_path / "links" / file.name).symlink_to(file)
        assert_holds(nmm.load(tmp_path / "links"), arrays)

    @posix
    @pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
    def test_links_into_the_hub_cache(self, tmp_path, store):
        index, arrays = write_shards(tmp_path / "models--a--b/snapshots/0123")
        (tmp_path / store).mkdir(parents=True)
        for number, shard in enumerate(list(index.parent.glob("*.safetensors"))):
            shard.symlink_to(shard.rename(tmp_path / store / str(number)))
        assert_holds(nmm.load(index.parent), arrays)
