import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.cli import bench, main

from ..io.writers import info, raw_gguf


def table(output):
    lines = (line.split() for line in output.splitlines())
    return {line[0]: line[1:] for line in lines if line and line[0] in {"float32", *nmm.FORMATS}}


@pytest.mark.slow
def test_bench_reports_size_error_and_speed(tmp_path, rng, capsys):
    tensors = {
        "a": rng.standard_normal((1000, 576), np.float32),
        "norm": np.ones(576, np.float32),
        "ids": np.ones((4, 4), np.int32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert main(["bench", str(tmp_path)]) == 0
    output, progress = capsys.readouterr()
    assert "1 matrices" in output
    assert not progress  # it is no terminal
    rows = table(output)
    assert {name: row[1] for name, row in rows.items()} == {
        "float32": "32.00",
        "q4_0": "4.50",
        "q4_k": "6.00",
        "q6_k": "8.75",
        "q8_0": "8.50",
    }
    errors = [float(row[2].rstrip("%")) for row in rows.values()]
    assert 9 > errors[1] > errors[2] > errors[3] > errors[4] > 0.3
    assert rows["q4_0"][5].endswith("x")


def test_bench_without_a_network_says_so_and_uses_random_weights(monkeypatch, capsys):
    def unreachable(model, **options):
        raise ConnectionError(f"no route to {model}")

    monkeypatch.setattr(bench, "load", unreachable)
    monkeypatch.setattr(bench, "_RANDOM_SHAPES", [(64, 576)])
    assert main(["bench", "--format", "Q4_0"]) == 0
    output, errors = capsys.readouterr()
    assert "No network" in errors
    assert bench.DEFAULT_MODEL in errors
    assert output.startswith("Random weights")
    assert list(table(output)) == ["float32", "q4_0"]


def test_bench_takes_the_first_part_of_a_large_model(tmp_path, monkeypatch, capsys):
    save_file({name: np.ones((100, 64), np.float16) for name in "abc"}, tmp_path / "m.safetensors")
    monkeypatch.setattr(bench, "_MOST_WEIGHTS", 10_000)
    assert main(["bench", str(tmp_path), "--format", "q4_0"]) == 0
    assert "(its first part): 2 matrices" in capsys.readouterr().out


def test_bench_takes_experts_and_passes_over_what_it_cannot_use(tmp_path, capsys):
    infos = [info(b"experts", [64, 4, 3], 0), info(b"conv", [4, 2, 8], 0, 3072)]
    infos.append(info(b"odd", [32, 2], 99, 3328))
    (tmp_path / "m.gguf").write_bytes(raw_gguf(infos=infos, data=bytes(3360)))
    (tmp_path / "other.gguf").touch()
    assert main(["bench", str(tmp_path), "--filename", "m.*", "--format", "q4_0"]) == 0
    assert ": 3 matrices" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [["./missing"], ["{}/empty.gguf"], ["{}/flat.safetensors"], ["--format=q9"], ["--format=gptq"]],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, capsys):
    (tmp_path / "empty.gguf").touch()
    save_file({"v": np.ones(3)}, tmp_path / "flat.safetensors")
    assert main(["bench", *(argument.format(tmp_path) for argument in arguments)]) == 1
    output, errors = capsys.readouterr()
    assert not output
    assert errors.startswith("numbamm bench: ")
    assert errors.count("\n") == 1


def test_info_is_show_config(capsys):
    nmm.show_config()
    shown = capsys.readouterr().out
    assert main(["info"]) == 0
    assert capsys.readouterr().out == shown
    assert f"threads          {nmm.get_num_threads()}\n" in shown
