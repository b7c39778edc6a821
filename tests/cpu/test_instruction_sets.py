"""The paths that this processor may lack: run through portable primitives, and compiled for real.

`make test-arm` runs NEON itself.
"""

import collections
import json
import platform

import llvmlite.binding as llvm
import pytest

from numbamm.cpu import compiler
from numbamm.cpu.simd import isa
from tests.processes import run_python

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")
X86 = "+avx2,+fma,+f16c"
AVX512 = f"{X86},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
AMX = f"{AVX512},+avx512vbmi,+amx-tile,+amx-int8,+amx-bf16"


def run_short_form(chosen, expected, **environment):
    arguments = ["-qx", "-p", "no:cacheprovider", "tests/cpu/test_short_form.py", "-k", chosen]
    code = f"import sys, pytest; pytest.main({arguments}) and sys.exit('failed')"
    run_python(code, NUMBAMM_TEST_EXPECTED_ISA=expected, **environment)


@pytest.mark.slow
@on_x86
def test_a_generic_processor():
    chosen = (
        "product and (q4_0 or q6_k or nvfp4) or fp8 or floats and q4_k or i1 or selection and f8"
    )
    run_short_form(chosen, "portable", NUMBA_CPU_NAME="generic", NUMBAMM_ISA=None)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("amx-emulated", "product and (q8_0 or q4_k or q6_k)"),
        ("avx512-zen-emulated", "product and (q4_0 or q4_k) or fp8 or floats and q4_k or f4"),
        ("avx-vnni-emulated", "q8_0"),
    ],
    ids=["amx", "avx512", "avx-vnni"],
)
@pytest.mark.slow
def test_tile_shapes(name, chosen):
    run_short_form(chosen, name, NUMBAMM_ISA=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "triple", "cpu", "features", "dot", "others"),
    [
        ("avx2", "x86_64", "haswell", X86, "vpmaddwd", "vpshufb"),
        ("avx-vnni", "x86_64", "alderlake", f"{X86},+avxvnni", "vpdpbusd", "vpshufb"),
        ("avx512", "x86_64", "cascadelake", AVX512, "vpdpbusd", "vpshufb"),
        ("neon", "aarch64", "neoverse-n1", "+dotprod", "sdot", "tbl fmla"),
        ("neon-i8mm", "aarch64", "neoverse-v1", "+dotprod,+i8mm", "smmla", "sdot"),
        pytest.param(
            "amx", "x86_64", "sapphirerapids", AMX, "vpdpbusd", "ldtilecfg tdpbssd", marks=on_x86
        ),
    ],
    ids=["avx2", "avx-vnni", "avx512", "neon", "neon-i8mm", "amx"],
)
def test_the_real_target_gets_its_instructions(name, triple, cpu, features, dot, others):
    code = f"""
        import ctypes, json, types, llvmlite.binding as llvm, numba
        ctypes.CDLL = lambda *_: types.SimpleNamespace(syscall=lambda *_: 0)  # AMX is allowed
        from numbamm.cpu import compiler
        from numbamm.cpu.qmatmul.rounded import _multiply
        from numbamm.cpu.simd import isa
        from numbamm.formats.table import LAYOUTS

        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        target = llvm.Target.from_triple("{triple}-unknown-linux-gnu")
        compiler.target_machine = lambda: target.create_target_machine({cpu!r}, {features!r}, 3)
        compiler.entry_address = lambda entry: 0
        from numbamm.cpu import pool
        pool.launcher = lambda: None
        print(json.dumps([isa.name, _multiply(LAYOUTS["iq4_nl"]).assembly()]))
    """
    # Numba itself compiles only scalar helpers, which never run.
    asked = name if name == "amx" else None
    found, assembly = json.loads(run_python(code, NUMBA_CPU_FEATURES=features, NUMBAMM_ISA=asked))
    assert found == name
    lines = assembly.replace("{vex}", "").splitlines()
    counts = collections.Counter(line.split()[0] for line in lines if line.split())
    assert counts[dot] > 100
    assert all(counts[instruction] for instruction in others.split())
    if name == "avx512":
        assert all("zmm" in line for line in lines if dot in line)


@on_x86
def test_amx_is_off_unless_it_is_asked_for():
    code = "from numbamm.cpu.simd import isa; print(isa.name)"
    assert run_python(code, NUMBA_CPU_FEATURES=AMX, NUMBAMM_ISA=None) == "avx512-vbmi\n"


def test_a_loop_that_fills_an_array_compiles_for_macos(monkeypatch):
    def fill(words, count, _scratch):
        for index in range(count):
            words[index] = 7

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("arm64-apple-darwin24.0.0")
    monkeypatch.setattr(compiler, "target_machine", target.create_target_machine)
    assert "_numbamm_entry:" in compiler.assembly(compiler.Entry("fill", fill))


def test_the_variable_forces_a_path_and_show_config_names_it():
    code = "import numbamm; numbamm.show_config()"
    assert "instruction set  portable " in run_python(code, NUMBAMM_ISA=" Portable")


def test_a_path_that_the_processor_lacks_is_refused():
    lacking = "avx2" if isa.name == "neon" else "neon"
    with pytest.raises(AssertionError, match=f"NUMBAMM_ISA is '{lacking}'.* only .*portable"):
        run_python("import numbamm", NUMBAMM_ISA=lacking)
