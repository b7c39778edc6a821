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
    "bracket_parallel_calls",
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


def bracket_parallel_calls(
    applies: Callable[[Any], bool], enter: Any, before: Any, after: Any, leave: Any
) -> None:
    """In `parallel=True` functions, put `mark = before(entered)` and `after(mark)` around calls.

    That is for the calls and operators in which `applies` holds for the type of the callee or of
    an operand. A function that has any starts with `entered = enter()`, and ends with
    `leave(entered)`. All four are `@njit` functions.
    """

    @rewrites.register_rewrite("after-inference")
    class Bracket(rewrites.Rewrite):
        def __init__(self, state: Any) -> None:
            self._state = state
            # Closures lack flags. A `prange` body is compiled again, with its brackets in place.
            is_parallel = "flags" in state and state.flags.auto_parallel.enabled
            self._is_due = is_parallel and types.Dispatcher(before) not in state.typemap.values()

        def match(self, _function: Any, block: Any, *_: Any) -> bool:
            self._block = block
            return bool(self._is_due) and any(map(self._is_chosen, block.body))

        def apply(self) -> Any:
            self._is_due, blocks = False, self._state.func_ir.blocks
            entering = self._call(enter)
            entered = entering[-1].target
            for block in blocks.values():
                statements, block.body = block.body, []
                for statement in statements:
                    if isinstance(statement, ir.Return):
                        block.body += *self._call(leave, entered), statement
                    elif self._is_chosen(statement):
                        marking = self._call(before, entered)
                        block.body += *marking, statement, *self._call(after, marking[-1].target)
                    else:
                        block.body.append(statement)
            blocks[min(blocks)].body[:0] = entering
            return self._block

        def _is_chosen(self, statement: Any) -> bool:
            value: Any = statement.value if isinstance(statement, ir.Assign) else None
            is_call = isinstance(value, ir.Expr) and value.op in ("call", "binop")
            return is_call and any(applies(self._state.typemap[v.name]) for v in value.list_vars())

        def _call(self, function: Any, *arguments: Any) -> list[Any]:
            state, scope, place = self._state, self._block.scope, self._block.loc
            callee, result = (scope.redefine("$bracket", place) for _ in range(2))
            call, kind = (
                ir.Expr.call(callee, list(arguments), (), place),
                types.Dispatcher(function),
            )
            kinds = tuple(state.typemap[argument.name] for argument in arguments)
            state.calltypes[call] = state.typingctx.resolve_function_type(kind, kinds, {})
            state.typemap[callee.name] = kind
            state.typemap[result.name] = state.calltypes[call].return_type
            naming = ir.Assign(ir.Global(function.__name__, function, place), callee, place)
            return [naming, ir.Assign(call, result, place)]


@intrinsic
def clear_python_error(_context: Any) -> tuple[Any, Callable[..., Any]]:
    def emit(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        python = context.get_python_api(builder)
        held = python.gil_ensure()
        python.err_clear()
        python.gil_release(held)
        return context.get_dummy_value()

    return types.none(), emit
