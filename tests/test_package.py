"""What holds for the package as a whole."""

import ast
import doctest
import importlib
import inspect
import re
import runpy

import pytest

import numbamm as nmm
from asv_benchmarks.suites import quantized
from tests.processes import ROOT, run_python

PUBLIC = [
    (module, name)
    for module in ("numbamm", "numbamm.nn", "numbamm.io", "numbamm.llm", "numbamm.moshi")
    for name in importlib.import_module(module).__all__
]


@pytest.mark.slow  # it imports torch
def test_the_reference_is_up_to_date():
    tool = runpy.run_path(str(ROOT / "tools" / "reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run `make docs`"


def test_private_names_of_numba_are_in_one_file_for_each_device():
    private = re.compile(r"^\s*(from|import) numba\.(core|np|parfors|cuda\.\w)", re.MULTILINE)
    sources = {path: path.read_text("utf-8") for path in (ROOT / "numbamm").rglob("*.py")}
    users = {path.name for path, source in sources.items() if private.search(source)}
    assert users == {"lowering.py", "compiler.py"}


def test_each_public_function_and_class_has_an_example():
    things = {name: getattr(importlib.import_module(module), name) for module, name in PUBLIC}
    documented = {name: inspect.getdoc(thing) for name, thing in things.items() if callable(thing)}
    assert not [name for name, text in documented.items() if ">>>" not in (text or "")]


def test_pytest_finds_every_example():
    """A class that sets `__module__` is found in its package, but its methods are not."""
    written, found = set(), set()
    for path in (ROOT / "numbamm").rglob("*.py"):
        source = path.read_text("utf-8")
        if ">>>" in source:
            kinds = ast.Module | ast.ClassDef | ast.FunctionDef
            nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
            written |= {text for n in nodes if ">>>" in (text := ast.get_docstring(n) or "")}
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            for module in name, name.rpartition(".")[0], "numbamm":
                tests = doctest.DocTestFinder().find(importlib.import_module(module))
                found |= {inspect.cleandoc(test.docstring) for test in tests}
    assert len(written) > 30
    assert not written - found


def test_importing_loads_no_optional_package():
    code = """
        import sys, numbamm, numbamm.moshi, numbamm.cli
        heavy = "torch cupy numba.cuda mpi4py huggingface_hub soundfile av aiohttp sentencepiece"
        heavy += " numbamm.gpu.compiler numbamm.gpu.context"
        print([name for name in heavy.split() if name in sys.modules])
    """
    assert run_python(code) == "[]\n"


def test_a_list_is_read_without_loading_masked_arrays():
    code = """
        import sys
        from numbamm.ops.arguments import as_array
        as_array("call", "x", [1.0])
        print("numpy.ma" in sys.modules)
    """
    assert run_python(code) == "False\n"


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_nothing_needs_what_windows_and_macos_lack(suffix, tmp_path):
    code = f"""
        import mmap, os, sys, numba, numpy as np

        for name in "fork register_at_fork sched_getaffinity pread posix_fadvise getuid".split():
            vars(os).pop(name, None)
        for name in [name for name in vars(mmap) if name.startswith(("MADV_", "MAP_", "PROT_"))]:
            delattr(mmap, name)
        sys.modules["fcntl"] = sys.modules["resource"] = None
        import numbamm as nmm, numbamm.moshi, numbamm.cli

        path = {str(tmp_path / "model") + suffix!r}
        nmm.save(path, {{"w": nmm.quantize(np.ones((999, 1024), np.float32), "q4_0")}})
        print((np.ones((9, 1024), np.float32) @ nmm.load(path)["w"].T).mean().round())
    """
    assert run_python(code) == "1024.0\n"


def test_the_benchmarks_name_every_format_that_has_an_encoder():
    encodable = [name for name, format in nmm.FORMATS.items() if format.can_quantize]
    assert sorted(quantized.ENCODABLE) == sorted(encodable)
