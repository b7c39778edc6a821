"""What is known about the kernel that is being compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llvmlite import ir

from ...codegen.values import emitting_into


@dataclass
class Frame:
    threads: int  # in a block
    end: ir.Block
    shared_bytes: int = 0


_frame: ContextVar[Frame] = ContextVar("frame")
frame = _frame.get


@contextmanager
def kernel_frame(builder: ir.IRBuilder, threads: int) -> Iterator[Frame]:
    new = Frame(threads, builder.append_basic_block("end"))
    token = _frame.set(new)
    try:
        with emitting_into(builder):
            yield new
    finally:
        _frame.reset(token)
    builder.branch(new.end)
    builder.position_at_end(new.end)
