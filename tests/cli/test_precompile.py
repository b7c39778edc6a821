import shutil

import numpy as np
import pytest

import numbamm as nmm
from numbamm.cli import main
from numbamm.codegen import cache
from tests.dialects.makers import FIXTURES
from tests.processes import run_python

MODEL = str(FIXTURES / "awq-gemm")


@pytest.mark.slow
def test_a_later_process_compiles_nothing(tmp_path):
    # The kernels of other formats are borrowed, to spare the time of compiling them again.
    nmm.top_k(nmm.matmul(*np.ones((2, 2, 2), np.float32)), 1)
    for pattern in "dense*.o", "selection*.o", "scheduler*.o":
        for path in cache.folder().glob(pattern):
            shutil.copy(path, tmp_path)
    arguments = ["precompile", "--format", "Q8_0", "--model", MODEL]
    code = f"from numbamm.cli import main; main({arguments})"
    assert "q8_0, awq, float32" in run_python(code, NUMBAMM_CACHE_DIR=tmp_path)
    code = f"""
        import numpy as np, numbamm as nmm
        from numbamm.cpu import compiler

        compiler._compile = None
        for q in nmm.quantize(np.ones((99, 700)), "q8_0"), nmm.load({MODEL!r})["layer.weight"]:
            for rows in 1, 300:
                x = np.ones((rows, q.shape[1]), np.float32)
                x @ q.T, nmm.qmatmul(x, q, exact=True), nmm.matmul(x, nmm.dequantize(q).T)
        print(nmm.top_k(np.arange(1e5, dtype=np.float32), 1)[1])
    """
    assert run_python(code, NUMBAMM_CACHE_DIR=tmp_path) == "[99999]\n"


@pytest.mark.parametrize(
    ("arguments", "words"), [(["--format", "q9"], "unknown format 'q9'"), ([], "can't be written")]
)
def test_refusals(arguments, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBAMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["precompile", *arguments]) == 1
    assert words in capsys.readouterr().err
