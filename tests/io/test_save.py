import errno
import gc
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
from gguf import GGUFValueType as Value
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies
from safetensors.numpy import save_file

import numbamm as nmm

from .test_safetensors import DTYPES
from .writers import GGML_TYPES, GGUF_FORMATS, assert_holds, assert_refused, fuzz, posix, write_gguf

SAMPLE = Path(__file__).parent / "samples" / "quantized-v1.safetensors"
GGUF_DTYPES = [*map(np.dtype, ["f2", "f4", "f8", "i1", "i2", "i4", "i8", ml_dtypes.bfloat16])]
KEY = "numbamm.quantized"


@pytest.fixture(params=["m.gguf", "m.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def random_quantized(rng, format, leading=(3,), shape=None):
    blocks = rng.integers(256, size=(*leading, 3 * GGML_TYPES[format][2]), dtype=np.uint8)
    return nmm.QuantizedArray.from_blocks(blocks, format, shape=shape)


def assert_same(got, expected):
    assert (got.format, got.shape) == (expected.format, expected.shape)
    np.testing.assert_array_equal(got.to_blocks(), expected.to_blocks())


@pytest.mark.slow
@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 17)])
def test_every_format_comes_back(path, rng, leading):
    arrays = {format: random_quantized(rng, format, leading) for format in GGUF_FORMATS}
    nmm.save(path, arrays)
    tensors = nmm.load(path)
    assert (set(tensors), dict(tensors.metadata)) == (set(arrays), {})
    for format, q in arrays.items():
        assert_same(tensors[format], q)


def test_any_strides_byte_order_or_array_like(path, rng):
    a = rng.normal(size=(6, 4)).astype(np.float32)
    views = {"t": a.T, "step": a[::2, ::-1], "wide": np.broadcast_to(a[0], (3, 4))}
    q = random_quantized(rng, "q4_0", (40,))[17:22]
    nmm.save(str(path), views | {"big": a.astype(">f4"), "list": [1, 2], "one": 2.5, "q": q})
    tensors = dict(nmm.load(path))
    assert_same(tensors.pop("q"), q)
    assert_holds(tensors, views | {"big": a, "list": np.array([1, 2]), "one": np.array(2.5)})


def test_saving_over_the_file_that_was_loaded(path, rng):
    q, dense = random_quantized(rng, "q8_0", (300,)), rng.normal(size=9999)
    nmm.save(path, {"q": q, "d": dense}, {"k": "v"})
    old = nmm.load(path)
    nmm.save(path, {"new": np.ones(5000), **old}, old.metadata)
    for tensors in old, nmm.load(path):
        assert_same(tensors["q"], q)
        np.testing.assert_array_equal(tensors["d"], dense)
        assert tensors.metadata == {"k": "v"}


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_windows_refuses_at_once_to_replace_a_mapped_file(path, monkeypatch):
    nmm.save(path, {"w": np.ones(1 << 18)})
    old = nmm.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: pytest.fail("the file was written first"))
        with pytest.raises(PermissionError, match="can't replace a file that is loaded"):
            nmm.save(path, old)
    copy = {"w": old["w"] + 1}
    del old
    gc.collect()
    nmm.save(path, copy)
    assert (nmm.load(path)["w"] == 2).all()


def test_a_checkpoint_brings_its_metadata_unless_told_otherwise(path, tmp_path):
    nmm.save(tmp_path / "in.gguf", {}, {"s": "é", "eps": np.float32(1e-5), "l": ["a"]})
    source = nmm.load(tmp_path / "in.gguf")
    nmm.save(path, source)
    as_text = {"s": "é", "eps": "1e-05", "l": '["a"]'}
    assert nmm.load(path).metadata == (source.metadata if path.suffix == ".gguf" else as_text)
    nmm.save(path, source, {})
    assert not nmm.load(path).metadata


class TestAnEditKeepsTheMetadata:
    @pytest.fixture(autouse=True)
    def model(self, path, rng):
        nmm.save(
            path, {"w": np.ones((2, 32), "f4"), "q": random_quantized(rng, "q4_0")}, {"k": "v"}
        )

    @pytest.mark.parametrize(
        "edit",
        [
            lambda old: {**old, "w": np.zeros(7)},
            lambda old: {"q": old["q"]},
            lambda old: {"renamed": old["q"]},
            lambda old: {"w": 2 * old["w"]},
        ],
    )
    def test_in_place(self, path, edit):
        nmm.save(path, edit(nmm.load(path)))
        assert nmm.load(path).metadata == {"k": "v"}

    def test_elsewhere_if_the_model_is_whole(self, path):
        old, copy = nmm.load(path), path.with_stem("copy")
        nmm.save(copy, {"w": old["w"]})
        assert not nmm.load(copy).metadata
        nmm.save(copy, {**old, "w": np.zeros(7)})
        assert nmm.load(copy).metadata == {"k": "v"}

    def test_but_other_tensors_do_not(self, path):
        with pytest.raises(ValueError, match="'w' has another shape; pass metadata="):
            nmm.save(path, {"w": np.zeros(7)})
        assert nmm.load(path).metadata == {"k": "v"}
        nmm.save(path, {"unrelated": np.zeros(7)})
        assert not nmm.load(path).metadata


@pytest.mark.parametrize(
    ("error", "match", "tensors", "metadata"),
    [
        (TypeError, "tensors must be a mapping", [np.ones(1)], None),
        (TypeError, "metadata must be a mapping", {}, "text"),
        (TypeError, "keys of tensors must be str, got int", {1: np.ones(1)}, None),
        (TypeError, "keys of metadata", {}, {None: "v"}),
        (TypeError, r"'w\\n' is object", {"w\n": None}, None),
        (TypeError, "'w' is complex128", {"w": np.ones(1, complex)}, None),
        (TypeError, "metadata 'k'", {}, {"k": None}),
        (ValueError, "33 axes", {"w": np.ones((1,) * 33)}, None),
        (ValueError, "is empty but has shape", {"w": np.empty((0, 1 << 32), "f4")}, None),
    ],
)
def test_bad_input_leaves_the_old_file(path, error, match, tensors, metadata):
    path.write_bytes(b"old")
    with pytest.raises(error, match=f"^save: .*{match}"):
        nmm.save(path, tensors, metadata)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_bad_paths(path, tmp_path):
    with pytest.raises(ValueError, match=r"end in \.gguf or \.safetensors"):
        nmm.save(tmp_path / "m.bin", {})
    with pytest.raises(TypeError, match="path must be"):
        nmm.save({}, path)
    with pytest.raises(FileNotFoundError, match=rf"absent\W+{path.name}'$"):
        nmm.save(tmp_path / "absent" / path.name, {})
    path.mkdir()
    with pytest.raises(IsADirectoryError):
        nmm.save(path, {})
    assert [*tmp_path.iterdir()] == [path]


@posix
class TestReplacing:
    def test_a_full_disk(self, path):
        import resource

        path.write_bytes(b"old")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
        try:
            with pytest.raises(OSError, match=path.name) as caught:
                nmm.save(path, {"w": np.zeros(1 << 20)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]

    def test_a_crash(self, path):
        nmm.save(path, {"old": np.ones(2)})
        code = (
            "import os, sys, numbamm; os.fsync = lambda _: os._exit(9);"
            "numbamm.save(sys.argv[1], {'new': [1.0]})"
        )
        assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
        assert list(nmm.load(path.parent)) == ["old"]

    def test_modes_and_links_are_as_for_an_ordinary_write(self, path, tmp_path):
        (tmp_path / "plain").touch()
        nmm.save(path, {})
        assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
        path.chmod(0o640)
        link = tmp_path / f"link{path.suffix}"
        link.symlink_to(path)
        nmm.save(link, {"w": np.ones(1)})
        assert link.is_symlink()
        assert (list(nmm.load(path)), stat.S_IMODE(path.stat().st_mode)) == (["w"], 0o640)

    @pytest.mark.slow
    def test_a_signal_leaves_no_draft(self, tmp_path):
        code = """if True:
            import os, pathlib, signal, sys
            from numbamm.io.atomic import replacing

            def die(number):
                with replacing(pathlib.Path(sys.argv[1])):
                    if not os.fork():  # a worker's end is not its parent's
                        signal.raise_signal(number)
                    os.wait()
                    print(len(os.listdir(os.path.dirname(sys.argv[1]))), flush=True)
                    signal.raise_signal(number)

            for number in signal.SIGTERM, signal.SIGHUP:
                signal.signal(number, signal.SIG_DFL)
                if not os.fork():
                    die(number)
                print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        """
        (path := tmp_path / "m.gguf").write_bytes(b"old")
        output = subprocess.check_output([sys.executable, "-c", code, path])
        assert [*map(int, output.split())] == [2, -signal.SIGTERM, 2, -signal.SIGHUP]
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]

    def test_signal_handlers_are_as_before(self, path):
        for handler in signal.SIG_IGN, signal.SIG_DFL:
            before = signal.signal(signal.SIGTERM, handler)
            nmm.save(path, {})
            assert signal.signal(signal.SIGTERM, before) == handler

    def test_the_owner_is_kept(self, path):
        if os.geteuid():
            pytest.skip("only root can give a file away")
        path.touch(0o640)
        os.chown(path, 1234, 5678)
        nmm.save(path, {})
        status = path.stat()
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o640)

    def test_macos_is_asked_to_flush_the_drive(self, path, monkeypatch):
        requests = []
        monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr("fcntl.fcntl", lambda _, code: requests.append((code, path.exists())))
        nmm.save(path, {})
        assert requests == [(51, False), (51, True)]  # the file, and after the rename its folder

    @pytest.mark.parametrize(
        "stored",
        [
            "models--a--b/blobs/e3",
            "models--a--b/snapshots/0f/copy.gguf",  # where the cache can't make links
            "ollama/blobs/sha256-" + 16 * "c0de",
        ],
    )
    def test_a_cached_download_is_not_replaced(self, path, tmp_path, stored):
        (tmp_path / "models--a--b/snapshots").mkdir(parents=True)
        (blob := tmp_path / stored).parent.mkdir(parents=True)
        blob.write_bytes(b"old")
        path.symlink_to(blob)
        with pytest.raises(ValueError, match="cache of downloads"):
            nmm.save(path, {})
        assert path.read_bytes() == b"old"

    def test_a_pipe_is_not_replaced(self, path):
        os.mkfifo(path)
        with pytest.raises(ValueError, match="not a regular file"):
            nmm.save(path, {})
        assert path.is_fifo()


class TestGguf:
    @pytest.fixture
    def path(self, tmp_path):
        return tmp_path / "m.GGUF"

    @pytest.mark.parametrize("alignment", [1, 32, 4096])
    def test_a_copy_has_the_bytes_that_gguf_wrote(self, path, tmp_path, rng, alignment):
        def prepare(writer):
            writer.add_custom_alignment(alignment)
            writer.add_array("tokens", [b"\xe2\x96", "é\0".encode(), b""])
            for kind in set(Value) - {Value.STRING, Value.ARRAY}:
                writer.add_key_value(f"one.{kind.name}", 1, kind)
                writer.add_key_value(f"many.{kind.name}", [0, 1], Value.ARRAY, kind)

        tensors = {
            name: (rng.integers(256, size=(3, 5 * size), dtype=np.uint8), name)
            for name, (_, weights, size) in GGML_TYPES.items()
            if name in GGUF_FORMATS or weights == 1
        }
        original = write_gguf(tmp_path / "original.gguf", tensors, prepare)
        nmm.save(path, nmm.load(original))
        assert path.read_bytes() == original.read_bytes()

    def test_dense_tensors(self, path, rng):
        arrays = {
            f"{dtype} {shape}": np.asarray(rng.uniform(1, 99, shape)).astype(dtype)
            for dtype in GGUF_DTYPES
            for shape in [(), (0, 3), (7,), (2, 1, 3, 5)]
        }
        nmm.save(path, arrays)
        assert list(nmm.load(path)) == list(arrays)
        assert_holds(nmm.load(path), arrays)

    @pytest.mark.parametrize(
        ("value", "types"),
        [
            (True, "BOOL"),
            (7, "UINT32"),
            (-7, "INT32"),
            (2**32, "INT64"),
            (2**63, "UINT64"),
            (0.5, "FLOAT32"),
            (np.float64(0.1), "FLOAT64"),
            (np.array(3, np.int16), "INT16"),
            ("", "STRING"),
            ([1, 2], "ARRAY INT32"),
            ([-1, 2**40], "ARRAY INT64"),
            ([1, 0.5], "ARRAY FLOAT32"),
            ([np.uint8(1)], "ARRAY UINT8"),
            (np.array([1, 2], ">u2"), "ARRAY UINT16"),
            (np.array(["a", "bc"]), "ARRAY STRING"),
        ],
    )
    def test_the_type_of_a_value(self, path, value, types):
        nmm.save(path, {}, {"k": value})
        field = gguf.GGUFReader(path).fields["k"]
        assert " ".join(kind.name for kind in field.types) == types
        assert field.contents() == np.asarray(value).tolist()

    def test_values_that_the_gguf_package_cannot_write(self, path):
        nmm.save(path, {}, {"strings": [], "numbers": np.ones(0)})
        metadata = nmm.load(path).metadata
        assert metadata["strings"] == []
        np.testing.assert_array_equal(metadata["numbers"], np.ones(0), strict=True)

    def test_names_that_ggml_cannot_open_are_refused(self, path):
        nmm.save(path, {"n" * 63: [1.0]})
        for name in "n" * 64, "é" * 32, "a\0b":
            with pytest.raises(ValueError, match="at most 63 bytes and no NUL"):
                nmm.save(path, {name: [1.0]})

    def test_a_part_of_a_split_model_is_not_replaced(self, tmp_path):
        parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
        for part in parts:
            write_gguf(part, {}, lambda writer: writer.add_uint16("split.count", 2))
        for part in parts:
            with pytest.raises(ValueError, match="part of a split model"):
                nmm.save(part, {})

    @pytest.mark.parametrize(
        ("error", "match", "metadata"),
        [
            (TypeError, "got int and str", {"k": [1, "a"]}),
            (TypeError, "got float16", {"k": np.float16(1)}),
            (TypeError, "got dict", {"k": {}}),
            (ValueError, "fit int64", {"k": 2**64}),
            (ValueError, "pass np.float64", {"k": 1e300}),
            (ValueError, "pass np.float64", {"k": [1e-300]}),
            (ValueError, "nested", {"k": np.eye(2)}),
            (ValueError, "nested", {"k": [["a"], ["b"]]}),
            (ValueError, "key has 0 bytes", {"": 1}),
            (ValueError, "power of two", {"general.alignment": 3}),
            (ValueError, "power of two", {"general.alignment": "32"}),
            (ValueError, "split file", {"split.count": 2}),
        ],
    )
    def test_bad_metadata(self, path, error, match, metadata):
        with pytest.raises(error, match=f"^save: .*{match}"):
            nmm.save(path, {}, metadata)

    @pytest.mark.parametrize("columns", [513, 576])
    def test_a_padded_k_names_the_formats_that_fit(self, path, rng, columns):
        with pytest.raises(ValueError, match=f"'w' is padded.*K = {columns}") as caught:
            nmm.save(path, {"w": random_quantized(rng, "q4_k", shape=(3, columns))})
        named = str(caught.value).partition(" are ")[2]
        assert "float16" in named
        assert "_k" not in named
        assert ("q4_0" in named) == ("q8_0" in named) == (columns == 576)


class TestSafetensors:
    @pytest.fixture
    def path(self, tmp_path):
        return tmp_path / "m.safetensors"

    @settings(max_examples=40)
    @given(
        st.dictionaries(
            st.text(max_size=5),
            st.tuples(st.sampled_from(DTYPES), strategies.array_shapes(min_dims=0, min_side=0)),
        )
    )
    def test_the_package_reads_what_it_would_write_and_all_is_aligned(
        self, tmp_path_factory, kinds
    ):
        rng, path = np.random.default_rng(0), tmp_path_factory.getbasetemp() / "m.safetensors"
        arrays = {k: np.asarray(rng.uniform(1, 99, s)).astype(t) for k, (t, s) in kinds.items()}
        nmm.save(path, arrays)
        expected = safetensors.deserialize(safetensors.numpy.save(arrays))
        assert dict(safetensors.deserialize(path.read_bytes())) == dict(expected)
        assert all(a.ctypes.data % a.itemsize == 0 for a in nmm.load(path).values() if a.size)

    def test_a_header_that_outgrows_its_room(self, path, rng):
        arrays = {"\x01" * 999: rng.normal(size=1_200_000), "b": np.arange(3, dtype=np.int8)}
        nmm.save(path, arrays)
        assert_holds(safetensors.numpy.load_file(path), arrays)

    def test_fp4_is_packed(self, path):
        values = np.array([[0.5, 1], [6, -6]], ml_dtypes.float4_e2m1fn)
        nmm.save(path, {"w": values})
        assert path.read_bytes().endswith(b"\x21\xf7")
        assert_holds(nmm.load(path), {"w": values})
        with pytest.raises(ValueError, match="odd size"):
            nmm.save(path, {"w": values[0, :1]})

    def test_a_padded_k(self, path, rng):
        q = random_quantized(rng, "q4_k", shape=(3, 576))
        nmm.save(path, {"w": q})
        assert_same(nmm.load(path)["w"], q)

    def test_what_would_be_misread_is_refused(self, path, rng):
        for match, tensors, metadata in [
            ("needed for a part", {"w": random_quantized(rng, "q4_0"), "w:blocks": [1]}, None),
            ("reserves", {"__metadata__": [1]}, None),
            ("reserved", {}, {KEY: "{}"}),
            ("only UTF-8", {"\udc80": [1]}, None),
            ("only UTF-8", {}, {"k": "\udc80"}),
        ]:
            with pytest.raises(ValueError, match=match):
                nmm.save(path, tensors, metadata)
        assert not [*path.parent.iterdir()]

    def test_the_sample_of_version_1(self, path):
        tensors = nmm.load(SAMPLE)
        assert (list(tensors), tensors.metadata) == (["bias", "weight"], {"note": "sample"})
        assert (tensors["weight"].format, tensors["bias"].tolist()) == ("q8_0", [1, 2])
        expected = np.arange(128).reshape(2, 64)[:, :40] / 2
        np.testing.assert_array_equal(nmm.dequantize(tensors["weight"]), expected)
        nmm.save(path, tensors)
        with safetensors.safe_open(path, "np") as new, safetensors.safe_open(SAMPLE, "np") as old:
            assert (new.keys(), new.metadata()) == (old.keys(), old.metadata())

    @staticmethod
    def described(path, text=None, name="w", parts=("blocks",), **changes):
        record = {"array": {"format": "q8_0", "shape": [1, 32]} | changes, "parts": parts}
        text = text or json.dumps({"version": 1, "tensors": {name: record}})
        save_file({"w:blocks": np.zeros((1, 34), np.uint8), "d": np.ones(1)}, path, {KEY: text})
        return path

    @pytest.mark.parametrize(
        ("match", "changes"),
        [
            ("not valid JSON", {"text": "[" * 9999}),
            ("has version 2", {"text": '{"version": 2}'}),
            ("needs 'tensors'", {"text": '{"version": 1}'}),
            ("needs a format", {"shape": [-1]}),
            ("needs a format", {"format": None}),
            ("needs a format", {"parts": []}),
            ("dense tensor too", {"name": "d"}),
            ("'w:scales' is missing", {"parts": ["scales"]}),
            ("used twice", {"parts": ["blocks", "blocks"]}),
        ],
    )
    def test_a_damaged_description(self, path, match, changes):
        assert_refused(self.described(path, **changes), match)

    @pytest.mark.parametrize("changes", [{"format": "q9"}, {"shape": [2**40, 32]}, {"new": 1}])
    def test_an_array_that_cannot_be_made_spoils_only_itself(self, path, changes):
        tensors = nmm.load(self.described(path, **changes))
        assert tensors["d"] == 1
        with pytest.raises(nmm.FormatError, match="'w' can't be read"):
            tensors["w"]

    def test_fuzz(self, path, rng):
        path.write_bytes(SAMPLE.read_bytes())
        fuzz(path, rng, 1000, path.read_bytes().index(b'"bias"'))
