"""The processor that kernels are compiled for: the host, unless Numba's settings name another."""

import ctypes
import sys

import llvmlite.binding as llvm
from numba import config
from numpy._core._multiarray_umath import __cpu_features__ as _NUMPY_FOUND

_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13


def _host_features() -> str:
    try:
        found = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM can't tell on this system
        found = {}
    for name in found:
        found[name] &= bool(config.ENABLE_AVX) or not name.startswith("avx")
    # LLVM doesn't ask Linux for Arm's integer products, and asks macOS nothing.
    more = ["+dotprod"] if _NUMPY_FOUND.get("ASIMDDP") else []
    if more and sys.platform == "linux" and ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_I8MM:
        more.append("+i8mm")
    return ",".join([*(f"{'-+'[has]}{name}" for name, has in sorted(found.items())), *more])


TRIPLE: str = llvm.get_process_triple()
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = _host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has_features(*names: str) -> bool:
    return {f"+{name}" for name in names} <= set(CPU_FEATURES.split(","))


def target_machine() -> llvm.TargetMachine:
    """A new machine each time, since an execution engine takes ownership of its own."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    relocation = "static" if TRIPLE.startswith("x86") else "default"
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=CPU_NAME, features=CPU_FEATURES, opt=3, reloc=relocation, jit=True
    )
