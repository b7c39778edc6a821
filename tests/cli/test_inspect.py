import json
import os
import subprocess
import sys

import numpy as np
import pytest

import numbamm as nmm
from numbamm.cli import main

from ..dialects.makers import FIXTURES, MODELS, altered, expected, raw
from ..io.test_save import SAMPLE
from ..io.writers import info, raw_gguf, raw_safetensors, write_shards


@pytest.fixture
def inspect(capsys, monkeypatch):
    def run(*arguments):
        with monkeypatch.context() as patch:  # listing a tensor must not make it
            patch.setattr("numbamm.io.entries.Entry.__call__", None)
            assert main(["inspect", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        return json.loads(text, parse_constant=pytest.fail) if "--json" in arguments else text

    return run


@pytest.fixture
def model(tmp_path):
    q = nmm.QuantizedArray.from_blocks(np.zeros((3, 36), np.uint8), "q4_0")
    metadata = {"name": "é\x1b[2J\x9b", "eps": 1e-5, "odd": np.nan, "tokens": ["t"] * 1000}
    nmm.save(tmp_path / "m.gguf", {"w\n": q, "b": np.ones(8, "f4"), "e": np.ones(0)}, metadata)
    return tmp_path / "m.gguf"


def test_json(inspect, model):
    report = inspect(model, "--json")
    assert report["tensors"][0] == {
        **{"name": "w\n", "format": "q4_0", "shape": [3, 64], "supported": True},
        **{"weights": 192, "bytes": 108, "bits_per_weight": 4.5},
    }
    assert report["formats"]["float32"]["bits_per_weight"] == 32
    assert report["total"] == {"tensors": 3, "weights": 200, "bytes": 140, "bits_per_weight": 5.6}
    metadata = {"name": "é\x1b[2J\x9b", "eps": 1e-5, "odd": "nan", "tokens": ["t"] * 1000}
    assert report["metadata"] == metadata


def test_text_is_short_and_escaped(inspect, model):
    lines = inspect(model.parent).splitlines()
    assert all(line.isprintable() and len(line) < 80 for line in lines)
    words = [" ".join(line.split()) for line in lines]
    assert {r"w\n q4_0 (3, 64) 108 4.50", "eps = 1e-05", "total 3 200 140 5.60"} <= set(words)
    assert "1,000 in all" in words[3]


def test_a_terminal_that_is_not_utf8(model):
    command = [sys.executable, "-m", "numbamm", "inspect", model]
    assert rb"\xe9" in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )


def test_unsupported_types_are_listed(inspect, tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_gguf(infos=[info(b"odd", [7, 2], 99)], data=bytes(32)))
    assert "type 99 (unsupported)  (2, 7)" in inspect(tmp_path / "m.gguf")
    header = {"f6": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors(header, bytes(3)))
    (tensor,) = inspect(tmp_path, "--filename", "*.safetensors", "--json")["tensors"]
    assert (tensor["format"], tensor["supported"], tensor["bytes"]) == ("f6_e2m3", False, 3)


def test_a_quantized_array_in_safetensors_is_one_tensor(inspect):
    tensor = inspect(SAMPLE, "--json")["tensors"][1]
    assert (tensor["format"], tensor["shape"], tensor["bytes"]) == ("q8_0", [2, 40], 136)


def test_shards_are_listed_whatever_their_config_says(inspect, tmp_path):
    _, tensors = write_shards(tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    assert [t["name"] for t in inspect(tmp_path, "--json")["tensors"]] == list(tensors)


def test_a_damaged_file_is_one_line(model, capsys):
    model.write_bytes(b"GGUF")
    assert main(["inspect", str(model)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cut short" in line


def listed(capsys, *arguments):
    assert main(["inspect", "--json", *map(str, arguments)]) == 0
    output, errors = capsys.readouterr()
    return {tensor["name"]: tensor for tensor in json.loads(output)["tensors"]}, errors


@pytest.mark.filterwarnings("ignore:.*GPTQ v1")
@pytest.mark.parametrize("maker", MODELS)
def test_a_makers_layer_is_one_tensor_with_the_bytes_of_its_pieces(capsys, maker):
    tensors, errors = listed(capsys, FIXTURES / maker)
    assert not errors
    for name, weights in expected(maker).items():
        assert tensors[name]["shape"] == list(weights.shape)
        assert tensors[name]["format"] in nmm.FORMATS
    _, stored = raw(maker)
    assert sum(t["bytes"] for t in tensors.values()) == sum(a.nbytes for a in stored.values())
    assert listed(capsys, FIXTURES / maker, "--stored")[0].keys() == stored.keys()


def test_a_refused_dialect_is_named_and_listed_as_stored(capsys, tmp_path):
    marlin = altered(tmp_path, "awq-gemm", {"version": "marlin"})
    for folder, named in (marlin, "marlin"), (FIXTURES / "refused-hqq-axis-0", "axis 0"):
        tensors, errors = listed(capsys, folder)
        assert "layer.weight" not in tensors
        assert len(tensors) > 2
        assert named in errors
