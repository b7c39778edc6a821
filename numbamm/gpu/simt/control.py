"""Control flow beyond `when` and `cases`."""

from collections.abc import Callable, Iterator

import numpy as np

from ...codegen import control
from ...codegen.values import Value, builder
from .frame import frame


def loop(stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    """Use as `for index in loop(count)`. The index has its bounds' dtype, by default int32."""
    dtypes = [bound.dtype for bound in (stop, start, step) if isinstance(bound, Value)]
    return control.loop(stop, start=start, step=step, dtype=dtypes[0] if dtypes else np.int32)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Use as `for _ in loop_while(lambda: left.value > 0)`."""
    emit = builder()
    test, body, done = (emit.append_basic_block(name) for name in ("test", "body", "done"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().ir, body, done)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(done)


def either(condition: Value) -> Iterator[bool]:
    """Use as `for holds in either(condition)`: the body is emitted for True and for False."""
    with builder().if_else(condition.ir) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


def return_if(condition: Value) -> None:
    """End this thread."""
    rest = builder().append_basic_block("rest")
    builder().cbranch(condition.ir, frame().end, rest)
    builder().position_at_end(rest)
