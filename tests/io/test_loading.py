import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.io import hub

from .writers import assert_holds, assert_refused, write_gguf, write_shards


@pytest.fixture(autouse=True)
def local_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "open_repository", lambda *_: pytest.fail("went to the hub"))


def make(*names):
    """Models whose one tensor is named after the file."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({name: np.ones(1)}, name)
        else:
            write_gguf(Path(name), {name: np.ones(1)})


@pytest.mark.parametrize("name", ["a b é [1].gguf", "x.safetensors", "sub/x.GGUF", "sha256-12ab"])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_file(name, kind):
    make(name)
    assert list(nmm.load(kind(name))) == [name]


def test_the_home_folder(tmp_path, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    make("x.gguf")
    assert list(nmm.load("~/x.gguf")) == ["x.gguf"]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("x.gguf", ["._x.gguf", ".cache/y.gguf"]),
        ("q4/x.gguf", []),
        ("model.safetensors", ["codec.safetensors", "x.gguf"]),
    ],
)
def test_a_folder_with_one_model(chosen, others):
    make(chosen, *others)
    assert list(nmm.load(".")) == [chosen]


def test_an_index_with_another_name_in_a_subfolder():
    _, arrays = write_shards(Path("unet"), "diffusion")
    assert_holds(nmm.load("."), arrays)
    (index,) = Path("unet").glob("*.json")
    index.rename(index.with_suffix(".JSON"))
    assert_holds(nmm.load("."), arrays)


def test_filename_chooses_among_models():
    make("m-Q4_K.gguf", "m-Q8_0.gguf", "deep/er/m[1].gguf")
    for filename in None, "m-*":
        with pytest.raises(ValueError, match=r"filename=.*'m-Q4_K.gguf', 'm-Q8_0.gguf'"):
            nmm.load(".", filename=filename)
    assert list(nmm.load(".", filename="*q8_0*")) == ["m-Q8_0.gguf"]
    assert list(nmm.load(".", filename="deep/er/m[1].gguf")) == ["deep/er/m[1].gguf"]
    with pytest.raises(FileNotFoundError, match=r"matches '\*q2\*'; it has 'm-Q4_K.gguf'"):
        nmm.load(".", filename="*q2*")


def test_a_folder_without_weights():
    Path("pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors or \.gguf"):
        nmm.load(".")


@pytest.mark.parametrize(
    "where",
    ["", "lama", "models/lama", "modles/x.gguf", "./a/b", "a/b/c", "a/b/", "a\0", Path("a/b")],
)
def test_a_mistyped_path_never_goes_to_the_hub(where):
    make("models/llama/x.gguf")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        nmm.load(where)


def test_files_that_are_mistaken_for_weights():
    Path("x.gguf").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    assert_refused("x.gguf", "git lfs pull")
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    assert_refused("x.pt", "pickle")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_rather_than_waited_for():
    os.mkfifo("x.gguf")
    assert_refused("x.gguf", "regular file")


@pytest.mark.parametrize(
    ("error", "where", "options"),
    [
        (TypeError, None, {}),
        (TypeError, 3, {}),
        (TypeError, ".", {"filename": 3}),
        (TypeError, "a/b", {"revision": 3}),
        (ValueError, ".", {"revision": "main"}),
        (ValueError, "a/b", {"revision": "../x"}),
        (ValueError, ".", {"filename": "../x.gguf"}),
        (ValueError, "x.gguf", {"filename": "x.gguf"}),
    ],
)
def test_bad_arguments(error, where, options):
    make("x.gguf")
    with pytest.raises(error, match=r"^load: "):
        nmm.load(where, **options)
