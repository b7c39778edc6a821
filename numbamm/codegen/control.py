"""Loops, branches and variables that exist when a tile runs. Python's own are unrolled."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .values import Value, builder, constant


class Var:
    """A value that changes inside a `loop` or a `when`. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Value) -> None:
        self._dtype = initial.dtype
        with builder().goto_entry_block():
            self._slot = builder().alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.ir, self._slot)


def loop(
    stop: "Value | Var | int",
    *,
    start: Value | int = 0,
    step: Value | int = 1,
    dtype: DTypeLike = np.intp,
) -> Iterator[Value]:
    """Use as `for index in loop(count)`. The body is emitted once, and must not `break`.

    If `stop` is a `Var`, the body may move it.
    """
    emit = builder()
    index = Var(constant(0, dtype) + start)
    test, body, done = (emit.append_basic_block(name) for name in ("test", "body", "done"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch((index.value < (stop.value if isinstance(stop, Var) else stop)).ir, body, done)
    emit.position_at_end(body)
    yield index.value
    index.value += step
    emit.branch(test).set_metadata("llvm.loop", _leave_as_written(emit.module))
    emit.position_at_end(done)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the block only if a scalar condition holds."""
    with builder().if_then(condition.ir):
        yield


def cases(selector: Value, options: Iterable[int]) -> Iterator[int]:
    """Use as `for n in cases(count, range(1, 5))`: the body is emitted for each, and one runs."""
    for option in options:
        with when(selector == option):
            yield option


def _leave_as_written(module: ir.Module) -> ir.MDValue:
    """Tiles are unrolled by their shape; more of it from LLVM costs registers and compile time."""
    options = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *options)  # LLVM wants a loop's node to name itself first
    return node
