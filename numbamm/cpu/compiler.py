"""From an `@njit` function to the address of its machine code, through the disk cache.

Every entry point is the C function `void entry(int64 *words, intp index, intp scratch_address)`.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir

from .._interrupts import uninterrupted
from ..codegen.cache import Cache
from ..codegen.values import Value, emitting_into, ir_type
from .simd import isa
from .simd.bridge import numba_type_of
from .simd.lowering import global_compiler_lock, lower
from .simd.memory import ADDRESS, Pointer
from .target import CPU_FEATURES, CPU_NAME, TRIPLE, target_machine

_SYMBOL = "numbamm_entry"
# LLVM's own names, and the call that it makes of a loop that fills an array on macOS.
_ALWAYS_THERE = "llvm.", "memset_pattern16"
# Kernels read Python objects, whose header is larger in a free-threaded build.
_cache = Cache("cpu", ".o", (TRIPLE, CPU_NAME, CPU_FEATURES, isa.name, object.__basicsize__))
_log = logging.getLogger("numbamm")
_engines: dict[str, llvm.ExecutionEngine] = {}  # never dropped: workers may be inside their code

if hasattr(os, "register_at_fork"):  # a child would wait for ever on a lock taken by a lost thread
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Entry(NamedTuple):
    """A function to compile, and the tile that makes its arguments from an entry point's."""

    name: str  # tells it from every other, in the cache too
    function: Callable[..., None]
    arguments: Callable[..., tuple[Pointer | Value, ...]] = lambda *given: given


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time, and no Ctrl-C, which would leave Numba's tables half filled."""
    with uninterrupted(), global_compiler_lock:
        yield


def entry_address(entry: Entry) -> int:
    with compiling():
        if entry.name not in _engines:
            _engines[entry.name] = _load(_cache.read(entry.name) or _compile(entry))
        return int(_engines[entry.name].get_function_address(_SYMBOL))


def assembly(entry: Entry) -> str:
    """The assembly of an entry point, for tuning and for tests."""
    with compiling():
        machine = target_machine()
        return str(machine.emit_assembly(_standalone_module(entry, machine)))


def _compile(entry: Entry) -> bytes:
    start, machine = time.perf_counter(), target_machine()
    code: bytes = machine.emit_object(_standalone_module(entry, machine))
    _log.debug("compiled %s in %.2f s", entry.name, time.perf_counter() - start)
    _cache.write(entry.name, code)
    return code


def _standalone_module(entry: Entry, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The optimised IR behind an entry point, needing nothing of Numba's to run."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("numbamm's kernels can't run as Python: unset NUMBA_DISABLE_JIT")
    c_signature = ir.FunctionType(ir.VoidType(), [ADDRESS, ir_type(np.intp), ir_type(np.intp)])
    wrapper = ir.Function(ir.Module(), c_signature, _SYMBOL)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    words, *integers = wrapper.args
    with emitting_into(builder):
        arguments = entry.arguments(
            Pointer(words, np.int64), *(Value(i, np.intp) for i in integers)
        )

    lowered = lower(entry.function, tuple(map(numba_type_of, arguments)))
    # Numba's calling convention puts slots for the result and for an exception first.
    values = [*(builder.alloca(ADDRESS) for _ in range(2)), *(item.ir for item in arguments)]
    numba_signature = ir.FunctionType(ir.IntType(32), [value.type for value in values])
    task = ir.Function(wrapper.module, numba_signature, lowered.fndesc.mangled_name)
    status = builder.call(task, values)
    with builder.if_then(builder.icmp_signed(">", status, status.type(0))):  # unless optimised away
        builder.call(ir.Function(wrapper.module, ir.FunctionType(ir.VoidType(), []), "raise"), [])
    builder.ret_void()

    module = llvm.parse_assembly(str(wrapper.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for text in lowered.library.texts:
        part = llvm.parse_assembly(text)
        part.triple, part.data_layout = module.triple, module.data_layout
        module.link_in(part)
    _optimise(module, machine)
    _refuse_outside_needs(module)
    return module


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != _SYMBOL and not symbol.is_declaration:
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


def _refuse_outside_needs(module: llvm.ModuleRef) -> None:
    declared = [function.name for function in module.functions if function.is_declaration]
    called = [name for name in declared if not name.startswith(_ALWAYS_THERE)]
    if called:
        raise RuntimeError(f"a kernel must not allocate, raise or call a library: {called}")


def _load(code: bytes) -> llvm.ExecutionEngine:
    """Each kernel gets an engine of its own, so that symbols from two compilations never meet."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
