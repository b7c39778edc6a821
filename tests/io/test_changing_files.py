"""Files that are replaced, overwritten or merely numerous while they are loaded."""

import os
import shutil

import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats import mapped
from numbamm.io import safetensors

from .writers import posix

LARGE = 600  # rows that make a file large enough to be mapped


@pytest.fixture(params=["m.gguf", "m.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def blocks(value, rows):
    return np.full((rows, 34 * 32), value, np.uint8)


def model(value, rows):
    q = nmm.QuantizedArray.from_blocks(blocks(value, rows), "q8_0")
    return {"norm": np.full(8, value, "f4"), "dense": np.full((rows, 256), value, "f4"), "q": q}


def overwrite(path, value, rows):
    """As `cp -p` does, from a file of the same age."""
    status = path.stat()
    nmm.save(other := path.with_stem("other"), model(value, rows))
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@posix
def test_a_file_replaced_while_it_is_being_opened_gives_one_version(tmp_path, monkeypatch):
    path, a, b = tmp_path / "m.safetensors", np.zeros(4), np.ones(4)
    nmm.save(path, {"a": a, "b": b})
    nmm.save(tmp_path / "next.safetensors", {"b": b, "a": a})
    safe_open = safetensors.safe_open

    def replace_and_open(*arguments):
        os.replace(tmp_path / "next.safetensors", path)
        return safe_open(*arguments)

    monkeypatch.setattr(safetensors, "safe_open", replace_and_open)
    assert {name: t.tolist() for name, t in nmm.load(path).items()} == {"a": [0] * 4, "b": [1] * 4}


def test_a_small_file_keeps_its_values(path):
    nmm.save(path, model(1, 100))
    tensors = nmm.load(path)
    overwrite(path, 2, 3)
    nmm.save(path, {})
    assert (tensors["dense"] == 1).all()
    assert (tensors["q"].to_blocks() == 1).all()


@posix
@pytest.mark.parametrize("descriptors", [0, 1 << 20])
@pytest.mark.parametrize("rows", [3, LARGE], ids=["shorter", "as long"])
def test_an_overwritten_file_is_never_read(path, rows, descriptors, monkeypatch):
    monkeypatch.setattr(mapped, "_MOST_DESCRIPTORS", descriptors)
    nmm.save(path, model(1, LARGE))
    unread, tensors = nmm.load(path), dict(nmm.load(path))
    if descriptors:
        path = path.rename(path.with_stem("moved"))
    overwrite(path, 2, rows)
    for use in (
        lambda: nmm.dequantize(tensors["q"]),
        lambda: tensors["q"][[5, 1]],
        tensors["q"].to_blocks,
        lambda: unread["dense"],
        lambda: nmm.save(path.with_stem("copy"), {"dense": tensors["dense"]}),
    ):
        with pytest.raises(nmm.FormatError, match="overwritten after it was loaded"):
            use()
    assert (tensors["norm"] == 1).all()


@posix
def test_metadata_outlives_an_overwritten_file(tmp_path):
    nmm.save(path := tmp_path / "m.gguf", {}, {"scores": np.ones(300_000, "f4")})
    metadata = nmm.load(path).metadata
    path.write_bytes(bytes(path.stat().st_size))
    assert (metadata["scores"] == 1).all()


@posix
def test_an_overwritten_memmap_is_never_read(tmp_path):
    blocks(1, 4).tofile(path := tmp_path / "blocks")
    q = nmm.QuantizedArray.from_blocks(np.memmap(path, np.uint8, "r").reshape(4, -1), "q8_0")
    blocks(2, 4).tofile(path)
    with pytest.raises(nmm.FormatError, match="overwritten"):
        q.to_blocks()


@posix
@pytest.mark.parametrize("descriptors", [0, 1 << 20])
@pytest.mark.parametrize("change", [os.unlink, lambda p: p.chmod(0o400), lambda p: nmm.save(p, {})])
def test_changes_that_spare_the_bytes_are_no_error(path, change, descriptors, monkeypatch):
    monkeypatch.setattr(mapped, "_MOST_DESCRIPTORS", descriptors)
    nmm.save(path, model(1, LARGE))
    tensors = nmm.load(path)
    change(path)
    assert (tensors["dense"] == 1).all()
    assert (tensors["q"].to_blocks() == 1).all()


@posix
@pytest.mark.parametrize("rows", [3, LARGE])
def test_more_files_than_a_process_may_open(path, rows):
    import resource

    nmm.save(path, model(1, rows))
    limits, in_use = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 100, limits[1]))
    try:
        loaded = [dict(nmm.load(path)) for _ in range(300)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(tensors["dense"][-1, -1] == 1 for tensors in loaded)
    del loaded
    assert len(os.listdir("/dev/fd")) <= in_use
