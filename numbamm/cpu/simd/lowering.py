"""Numba's front end alone: from a Python function to LLVM IR.

`numba.njit` would go on to optimise it twice and to make machine code that nothing runs, which
doubles the time to compile, and aborts on instructions that Numba doesn't know the host to have.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import codegen, compiler, registry

# Kernels are saved as bare machine code, so they must neither allocate nor raise.
JIT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


class Modules(codegen.CodeLibrary):
    """The IR of a function and of all that it calls, as text."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        self.texts: dict[str, None] = {}  # a set in order

    def add_ir_module(self, module: Any) -> None:
        self.texts[str(module)] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, Modules):
            self.texts |= library.texts
        else:  # one of Numba's own, such as `min`
            library._ensure_finalized()
            self.texts[library.get_llvm_str()] = None

    def _not_made(self, *_: Any) -> None:
        raise NotImplementedError("this library holds only IR")

    finalize = get_function = get_llvm_str = get_asm_str = _not_made


@functools.cache
def lower(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Numba's `CompileResult` for a function that is to be inlined. Its library is `Modules`."""
    target, flags = registry.cpu_target, compiler.Flags()
    options = JIT_OPTIONS | {"nopython": True, "forceinline": True}
    target.options.parse_as_flags(flags, options)
    flags.no_compile = True
    library = Modules(target.target_context.codegen(), function.__qualname__)
    contexts = target.typing_context, target.target_context
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library)
