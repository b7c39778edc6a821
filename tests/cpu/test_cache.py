"""Compiling and the disk cache, as deployed: every case is a fresh process."""

import os
import shutil
import stat
import time

import pytest

from numbamm.codegen import cache
from tests.processes import ROOT, finish, run_python, start_python

LOGGED = """
import logging, sys
import numpy as np
import numbamm as nmm
log = logging.getLogger("numbamm")
log.setLevel(logging.DEBUG)
log.addHandler(logging.StreamHandler(sys.stdout))
"""
DECODE = (
    LOGGED
    + """
block = np.frombuffer(np.float16(2).tobytes() + bytes([0x0B] * 16), np.uint8)
print("value", nmm.dequantize(nmm.QuantizedArray.from_blocks(block, "q4_0"))[0])
"""
)


def compiled(output):
    return [
        line.split(" in ")[0][9:] for line in output.splitlines() if line.startswith("compiled")
    ]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    assert "value 6.0" in run_python(DECODE, NUMBAMM_CACHE_DIR=folder)
    return folder


@pytest.fixture
def warm(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "cache")


@pytest.fixture
def install(tmp_path):
    shutil.copytree(
        ROOT / "numbamm", tmp_path / "site/numbamm", ignore=shutil.ignore_patterns("*.pyc")
    )
    return tmp_path / "site"


def test_importing_compiles_nothing_and_loads_no_heavy_package(tmp_path):
    code = """
        import sys, threading, numbamm
        heavy = {"torch", "cupy", "mpi4py", "huggingface_hub", "gguf"}
        print(heavy & set(sys.modules), threading.active_count())
    """
    assert run_python(code, NUMBAMM_CACHE_DIR=tmp_path) == "set() 1\n"
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_one_call_compiles_only_its_kernels_and_only_once(warm):
    def multiply(*shapes):
        return run_python(
            LOGGED
            + f"""
for rows, width, blocks in {shapes}:
    q = nmm.QuantizedArray.from_blocks(np.zeros((width, 144 * blocks), np.uint8), "q4_k")
    assert not nmm.qmatmul(np.ones((rows, 256 * blocks), np.float32), q).any()
""",
            NUMBAMM_CACHE_DIR=warm,
        )

    assert compiled(multiply((1, 16, 1))) == [
        "qmatmul.activations.round_rows(q4_k, dtype('float32'))",
        "qmatmul.rounded._multiply(q4_k)",
    ]
    assert multiply((1, 16, 1), (2, 7, 3), (300, 1000, 5)) == ""


@pytest.mark.slow
def test_an_edit_to_an_inlined_function_gives_fresh_code(install, warm):
    assert run_python(DECODE, cwd=install, NUMBAMM_CACHE_DIR=warm) == "value 6.0\n"
    source = install / "numbamm/cpu/strips.py"
    stamp, original = source.stat().st_mtime_ns, source.read_text()
    source.write_text(
        original + "\n_number = Strip.number\nStrip.number = lambda *a: -_number(*a)\n"
    )
    os.utime(source, ns=(stamp, stamp))
    assert "value -6.0" in run_python(DECODE, cwd=install, NUMBAMM_CACHE_DIR=warm)


@pytest.mark.slow
def test_code_imported_before_an_edit_is_not_saved(install, tmp_path):
    edit = "import numbamm\nwith open('numbamm/cpu/strips.py', 'a') as file: file.write('# new')\n"
    assert "value 6.0" in run_python(edit + DECODE, cwd=install, NUMBAMM_CACHE_DIR=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_two_kinds_of_processor_share_a_folder(warm):
    files = len(os.listdir(warm))
    output = run_python(
        DECODE,
        NUMBAMM_CACHE_DIR=warm,
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="+sse2" if os.uname().machine == "x86_64" else "+neon",
    )
    assert "value 6.0" in output
    assert len(os.listdir(warm)) == 2 * files
    assert run_python(DECODE, NUMBAMM_CACHE_DIR=warm) == "value 6.0\n"


@pytest.mark.slow
def test_four_processes_fill_one_cache_and_a_fifth_reads_it(tmp_path):
    for process in [start_python(DECODE, NUMBAMM_CACHE_DIR=tmp_path / "new") for _ in range(4)]:
        assert "value 6.0" in finish(process)
    assert run_python(DECODE, NUMBAMM_CACHE_DIR=tmp_path / "new") == "value 6.0\n"
    assert {path.suffix for path in (tmp_path / "new").iterdir()} == {".o"}


@pytest.mark.slow
def test_damaged_files_are_compiled_again(warm):
    empty, flipped, swapped, good, *_ = sorted(warm.iterdir())
    empty.write_bytes(b"")
    content = bytearray(flipped.read_bytes())
    content[100] ^= 1
    flipped.write_bytes(content)
    swapped.write_bytes(good.read_bytes())
    output = run_python(DECODE, NUMBAMM_CACHE_DIR=warm)
    assert "value 6.0" in output
    assert len(compiled(output)) == 3


@pytest.mark.slow
def test_it_works_with_nowhere_to_write(install, tmp_path):
    home = tmp_path / "home"
    home.touch()  # a file, so that not even root can make a folder in it
    before = set(tmp_path.rglob("*"))
    unset = dict.fromkeys(["NUMBAMM_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
    output = run_python(
        DECODE + "nmm.show_config()", cwd=install, HOME=home, PYTHONDONTWRITEBYTECODE=1, **unset
    )
    assert "value 6.0" in output
    assert "not writable" in output
    assert set(tmp_path.rglob("*")) == before


def test_kernels_unused_for_a_month_go(warm):
    used = set(warm.iterdir())
    old, recent = (warm / f"dense_tiles__{32 * digit}.o" for digit in "12")
    foreign = warm / "notes.o", warm / f"{32 * '3'}.jpg"
    for path in *used, old, recent, *foreign:
        path.touch()
        os.utime(path, 2 * (time.time() - (29 if path == recent else 31) * 86400,))
    assert run_python(DECODE, NUMBAMM_CACHE_DIR=warm) == "value 6.0\n"
    assert set(warm.iterdir()) == {*used, recent, *foreign}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX users")
class TestOtherUsers:
    @pytest.fixture
    def kernels(self, tmp_path, monkeypatch):
        monkeypatch.setenv("NUMBAMM_CACHE_DIR", str(tmp_path / "kernels"))
        monkeypatch.setattr(cache, "_used", set())
        umask = os.umask(0o002)
        yield cache.Cache("cpu", ".o", None)
        os.umask(umask)

    def test_they_can_read_but_not_write(self, kernels):
        kernels.write("k", b"code")
        modes = [
            stat.S_IMODE(p.stat().st_mode) for p in (cache.folder(), *cache.folder().iterdir())
        ]
        assert modes == [0o755, 0o644]

    def test_they_find_what_root_precompiled(self, kernels, tmp_path, monkeypatch):
        monkeypatch.delenv("NUMBAMM_CACHE_DIR")
        monkeypatch.setattr("numba.config.CACHE_DIR", "")
        monkeypatch.setattr(cache, "_SYSTEM_FOLDER", tmp_path / "system")
        monkeypatch.setattr(cache, "folder", lambda: tmp_path / "root")
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        kernels.write("k", b"code")
        assert cache.share() == tmp_path / "system"
        for home in tmp_path / "user", None:
            monkeypatch.setattr(cache, "folder", lambda home=home: home)
            assert kernels.read("k") == b"code"

    def test_their_code_in_an_open_folder_is_not_run(self, kernels):
        if os.geteuid():
            pytest.skip("only root can give a file away")
        kernels.write("k", b"code")
        os.chown(*cache.folder().iterdir(), 1234, -1)
        assert kernels.read("k") == b"code"
        cache.folder().chmod(0o1777)
        assert kernels.read("k") is None


def test_a_disabled_jit_is_named(tmp_path):
    with pytest.raises(AssertionError, match="unset NUMBA_DISABLE_JIT"):
        run_python(DECODE, NUMBAMM_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1)
