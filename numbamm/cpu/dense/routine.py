"""Routines: tiles that are compiled alone and called by address.

Each depends on one operand's dtype at most, so a new mixture of dtypes reuses most of its code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from .. import compiler
from ..simd import Int64s, Pointer, pointer_at, tile


def routine(body: Callable[..., None]) -> Callable[..., int]:
    """Turn `body(*constants, /, *arguments)` into a function from constants to an address.

    An argument is an int64 `Value`, or a `Pointer` to bytes if it is annotated as one.
    """
    parameters = inspect.signature(body).parameters.values()
    kinds = [p.annotation for p in parameters if p.kind is not p.POSITIONAL_ONLY]

    @functools.cache
    def address(*constants: Any) -> int:
        @tile
        def emit(words: Pointer) -> None:
            arguments = [
                pointer_at(words[place], np.uint8) if kind is Pointer else words[place]
                for place, kind in enumerate(kinds)
            ]
            body(*constants, *arguments)

        @njit
        def entry(words: Int64s, _index: int, _scratch: int) -> None:
            emit(words)

        name = f"dense.{body.__name__}({', '.join(map(str, constants))})"
        return compiler.entry_address(compiler.Entry(name, entry))

    return address


@intrinsic
def call(_context: Any, address: Any, *groups: Any) -> tuple[Any, Callable[..., Any]]:
    """In `@njit` code: call a routine with some tuples of int64, which are joined."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            words = builder.alloca(values[1].type)
        builder.store(values[1], words)
        word = values[0].type
        entry = ir.FunctionType(ir.VoidType(), [words.type, word, word])
        builder.call(builder.inttoptr(values[0], entry.as_pointer()), [words, word(0), word(0)])
        return context.get_dummy_value()

    arguments = [types.UniTuple(types.int64, len(group)) for group in groups]
    return types.none(types.int64, types.StarArgTuple.from_types(arguments)), emit
