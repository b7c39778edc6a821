"""Numba's front end alone: from a Python function to LLVM IR.

Calling an `@njit` function would go on to optimise it twice and to make machine code that nothing
runs, which doubles the time to compile, and aborts on instructions that Numba doesn't know the host
to have. This is the one file that uses private names of Numba's to compile for the CPU.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from numba import types
from numba.core import codegen, compiler, ir, registry, rewrites
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, is_jitted
from numba.np.numpy_support import as_dtype

from ..._integers import ceildiv, round_up

__all__ = [
    "JIT_OPTIONS",
    "as_dtype",
    "bracket_parallel_functions",
    "clear_python_error",
    "global_compiler_lock",
    "intrinsic_like",
    "lower",
]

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
    body = _with_inlined_callees(getattr(function, "py_func", function))
    return compiler.compile_extra(*contexts, body, argument_types, None, flags, {}, library)


def _with_inlined_callees(function: Any) -> FunctionType:
    """A copy of a function, in which the `@njit` functions that it calls go through `lower` too."""

    def inlined(value: Any) -> Any:
        is_callee = is_jitted(value) or value is ceildiv or value is round_up
        return _inlined(value) if is_callee else value

    names = {name: inlined(value) for name, value in function.__globals__.items()}
    cells = tuple(CellType(inlined(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(function.__code__, names, None, function.__defaults__, cells)


@functools.cache
def _inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    def typer(_context: Any, *argument_types: Any) -> tuple[Any, Callable[..., Any]]:
        lowered = lower(function, tuple(map(types.unliteral, argument_types)))

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal(builder, lowered.fndesc, signature, arguments)

        return lowered.signature, emit

    return intrinsic_like(function, typer)


def intrinsic_like(body: Callable[..., Any], typer: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic with the name and the parameters of `body`."""
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = ["_context", *inspect.signature(body).parameters]
    signature = inspect.Signature([inspect.Parameter(name, positional) for name in names])
    typer.__signature__ = signature  # type: ignore[attr-defined]
    typer.__name__ = body.__name__
    compiled: Callable[..., Any] = intrinsic(typer)
    return compiled


def bracket_parallel_functions(applies: Callable[..., bool], enter: Any, leave: Any) -> None:
    """Have each `parallel=True` function end with `leave(enter())`, if `applies(function, types)`.

    `enter` is called as the function starts. It and `leave` are `@njit` functions.
    """

    def call(scope: Any, place: Any, function: Any, *arguments: Any) -> list[Any]:
        callee, result = (scope.redefine("$bracket", place) for _ in range(2))
        return [
            ir.Assign(ir.Global(function.__name__, function, place), callee, place),
            ir.Assign(ir.Expr.call(callee, list(arguments), (), place), result, place),
        ]

    @rewrites.register_rewrite("before-inference")
    class Bracket(rewrites.Rewrite):
        def __init__(self, state: Any) -> None:
            is_parallel = (
                "flags" in state and state.flags.auto_parallel.enabled
            )  # closures lack them
            self._is_due = is_parallel and applies(state.func_id.func, state.args)

        def match(self, function: Any, block: Any, *_: Any) -> bool:
            self._blocks, self._block = function.blocks, block
            return bool(self._is_due)

        def apply(self) -> Any:
            self._is_due, first = False, self._blocks[min(self._blocks)]
            first.body[:0] = entering = call(first.scope, first.loc, enter)
            for block in self._blocks.values():
                if isinstance(block.terminator, ir.Return):
                    block.body[-1:-1] = call(block.scope, block.loc, leave, entering[-1].target)
            return self._block


@intrinsic
def clear_python_error(_context: Any) -> tuple[Any, Callable[..., Any]]:
    def emit(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        python = context.get_python_api(builder)
        held = python.gil_ensure()
        python.err_clear()
        python.gil_release(held)
        return context.get_dummy_value()

    return types.none(), emit
