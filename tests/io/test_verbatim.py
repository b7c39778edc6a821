"""What `save` was given comes back whole, and a maker's pieces never become bare weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
from ml_dtypes import float8_e4m3fn as e4m3
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.cli import main
from tests.dialects.makers import FIXTURES, MODELS, decode, expected, write

from .writers import assert_holds, write_gguf

SAMPLES = Path(__file__).parent / "samples"
KEY = "numbamm.verbatim"
OWN = {"a.weight": np.arange(8, dtype=np.int8).reshape(2, 4), "a.scale": np.float32([0.5, 2])}
MODEL = {"general.architecture": "test"}


@pytest.fixture(params=["m.gguf", "m.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def nvfp4_of_96():
    blocks = np.full((2, 36), 0x77, np.uint8)
    blocks[:, :4] = np.array(16, e4m3).view(np.uint8)
    return blocks


@pytest.mark.parametrize("metadata", [{}, MODEL])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, e4m3, np.float16])
@pytest.mark.parametrize(
    "names", [("a.weight", "a.scale"), ("a.qweight", "a.scales"), ("weight", "step")]
)
def test_a_users_own_pair(path, metadata, dtype, names, caplog):
    own = dict(zip(names, [np.ones((2, 4), dtype), np.float32([0.5])], strict=True))
    nmm.save(path, own, metadata)
    for stored in False, True, False:
        tensors = nmm.load(path, stored=stored)
        assert_holds(tensors, own)
        assert tensors.metadata == metadata
        nmm.save(path, tensors)
    assert not caplog.text


@pytest.mark.parametrize("other", ["a.scale", "a.gain"])
def test_a_users_own_number_beside_nvfp4(path, other):
    plain = nmm.QuantizedArray.from_blocks(nvfp4_of_96(), "nvfp4")
    scaled = nmm.QuantizedArray.from_blocks(nvfp4_of_96(), "nvfp4", scale=0.25)
    half = np.float32([0.5])
    nmm.save(path, {"a.weight": plain, other: half, "b.weight": scaled, "b.gain": half}, MODEL)
    tensors = nmm.load(path)
    assert sorted(tensors) == sorted(["a.weight", other, "b.weight", "b.gain"])
    assert (np.asarray(tensors["a.weight"]) == 96).all()
    assert (np.asarray(tensors["b.weight"]) == 24).all()


@pytest.mark.parametrize("version", ["0.1.0", "v1"])
def test_the_samples(path, version):
    tensors = nmm.load(SAMPLES / f"own-{version}{path.suffix}")
    assert_holds(tensors, OWN)
    assert tensors.metadata == {"note": "é"}


@pytest.mark.slow
def test_the_command_line_keeps_them(path):
    main(["quantize", str(SAMPLES / "own-0.1.0.safetensors"), str(path), "--format=q8_0"])
    assert_holds(nmm.load(path), OWN)


def test_an_ordinary_file_gets_no_key(tmp_path):
    nmm.save(tmp_path / "m.safetensors", {"a.weight": np.ones((2, 4)), "ids": OWN["a.weight"]})
    with safetensors.safe_open(tmp_path / "m.safetensors", "np") as file:
        assert not file.metadata()


def test_another_writers_padding_is_not_taken_for_ours(tmp_path):
    header = {
        "a.scale": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "a.weight": {"dtype": "I8", "shape": [2, 2], "data_offsets": [4, 8]},
    }
    text = json.dumps(header).encode().ljust(256)
    (tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(nmm.FormatError, match="no config explains"):
        nmm.load(tmp_path)["a.weight"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda old: old,
        lambda old: {**old, "a.weight": old["a.weight"] + 1},
        lambda old: {f"model.{name}": tensor for name, tensor in old.items()},
    ],
)
def test_a_refused_layer_stays_refused(path, tmp_path, edit):
    source = write(tmp_path / "in", None, OWN)
    with pytest.raises(nmm.FormatError, match="not understood"):
        nmm.save(path, nmm.load(source))
    own = {"own.weight": OWN["a.weight"], "own.scale": OWN["a.scale"]}
    for extra in {}, own:
        pieces = edit(nmm.load(source, stored=True))
        nmm.save(path, {**pieces, **extra})
        tensors = nmm.load(path)
        assert_holds({name: tensors[name] for name in extra}, extra)
        with pytest.raises(nmm.FormatError, match="not understood"):
            tensors[next(name for name in pieces if name.endswith("weight"))]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_copy_without_the_config_is_right_or_refused(tmp_path, model, stored):
    original = nmm.load(FIXTURES / model)
    nmm.save(tmp_path / "m.safetensors", nmm.load(FIXTURES / model, stored=stored))
    copy = nmm.load(tmp_path)
    for name in expected(model):
        try:
            q = copy[name]
        except nmm.FormatError:
            assert stored
        else:
            np.testing.assert_array_equal(decode(q), decode(original[name]))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("metadata", [None, {}])
def test_a_scaled_layer_stays_scaled(path, tmp_path, stored, metadata):
    pieces = {"a.weight": (nvfp4_of_96(), "nvfp4"), "a.scale": np.float32([2**-12])}
    nmm.save(path, nmm.load(write_gguf(tmp_path / "in.gguf", pieces), stored=stored), metadata)
    assert (np.asarray(nmm.load(path)["a.weight"]) == 96 * 2**-12).all()


def test_a_rotated_model_stays_refused(path, tmp_path):
    rotate = lambda writer: writer.add_uint32("prism.hadamard.version", 1)  # noqa: E731
    source = write_gguf(tmp_path / "in.gguf", {"a.weight": np.ones((2, 4), "f4")}, rotate)
    nmm.save(path, nmm.load(source, stored=True))
    with pytest.raises(nmm.FormatError, match="rotated"):
        nmm.load(path)


def test_a_config_makes_the_file_a_checkpoint(tmp_path):
    write(tmp_path, {"quantization_config": {"quant_method": "bitsandbytes"}}, {})
    nmm.save(tmp_path / "model.safetensors", OWN)
    with pytest.raises(nmm.FormatError, match="the config doesn't explain"):
        nmm.load(tmp_path)["a.weight"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "is not valid JSON"),
        ('{"version":2,"tensors":[]}', "has version 2; version 1 is read"),
        ('{"version":1,"tensors":[[]]}', "needs 'tensors', a list of names"),
    ],
)
def test_a_damaged_list(tmp_path, text, message):
    save_file(OWN, tmp_path / "m.safetensors", {KEY: text})
    with pytest.raises(nmm.FormatError, match=f"{KEY} {message}"):
        nmm.load(tmp_path)


def test_the_key_is_reserved(path):
    with pytest.raises(ValueError, match="reserved"):
        nmm.save(path, {}, {KEY: "{}"})
