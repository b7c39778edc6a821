"""The processor that kernels are compiled for: the host, unless Numba's settings name another."""

import llvmlite.binding as llvm
from numba import config
from numba.core.codegen import get_host_cpu_features

CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has_features(*names: str) -> bool:
    return {f"+{name}" for name in names} <= set(CPU_FEATURES.split(","))


def target_machine() -> llvm.TargetMachine:
    """A new machine each time, since an execution engine takes ownership of its own."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=CPU_NAME, features=CPU_FEATURES, opt=3, reloc=relocation, jit=True
    )
