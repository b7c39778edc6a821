"""From a Numba function to the address of its machine code, through the disk cache."""

import logging
import os
import time
from collections.abc import Callable

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from . import cache
from .simd import JIT_OPTIONS, PointerType
from .target import target_machine

# Every entry point is `void entry(int64 *words, intp index, intp scratch_address)`.
Entry = Callable[..., None]

_SYMBOL = "numbamm_entry"
_log = logging.getLogger("numbamm")
_engines: dict[str, llvm.ExecutionEngine] = {}  # never dropped: workers may be inside their code

if hasattr(os, "register_at_fork"):  # a child would wait for ever on a lock taken by a lost thread
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def entry_address(name: str, entry: Entry) -> int:
    """Load or compile an entry point. Its name must tell it from every other."""
    with global_compiler_lock:
        if name not in _engines:
            _engines[name] = _load(cache.read(name) or _compile(name, entry))
        return int(_engines[name].get_function_address(_SYMBOL))


def assembly(entry: Entry) -> str:
    """The assembly of an entry point, for tuning and for tests."""
    with global_compiler_lock:
        return str(target_machine().emit_assembly(_standalone_module(entry)))


def _compile(name: str, entry: Entry) -> bytes:
    start = time.perf_counter()
    code: bytes = target_machine().emit_object(_standalone_module(entry))
    _log.debug("compiled %s in %.2f s", name, time.perf_counter() - start)
    cache.write(name, code)
    return code


def _standalone_module(entry: Entry) -> llvm.ModuleRef:
    """Numba's optimised IR, cut down to one function that needs nothing of Numba's to run."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("numbamm's kernels can't run as Python: unset NUMBA_DISABLE_JIT")
    signature = numba.void(PointerType(np.int64), numba.intp, numba.intp)
    compiled = numba.cfunc(signature, forceinline=True, **JIT_OPTIONS)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = _SYMBOL
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    options = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(target_machine(), options))
    needed = [symbol.name for symbol in module.functions if symbol.is_declaration]
    if foreign := [name for name in needed if not name.startswith("llvm.")]:
        raise RuntimeError(f"a kernel must not allocate, raise or call a library: {foreign}")
    return module


def _load(code: bytes) -> llvm.ExecutionEngine:
    """Each kernel gets an engine of its own, so that symbols from two compilations never meet."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
