"""Inline PTX. Every instruction that LLVM has no word for goes through here."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ...codegen.values import Operand, Value, builder, constant, ir_type


def ptx(text: str, dtype: DTypeLike, *inputs: Value, pure: bool = True) -> Value:
    """An instruction with one result, `$0`; the inputs are `$1` onwards."""
    return ptx_many(text, [dtype], inputs, pure=pure)[0]


def ptx_effect(text: str, *inputs: Value) -> None:
    """An instruction with no result."""
    ptx_many(text, [], inputs, pure=False)


def ptx_many(
    text: str, dtypes: Sequence[DTypeLike], inputs: Sequence[Value], *, pure: bool
) -> list[Value]:
    """Whatever touches memory or other lanes is not `pure`: it stays where it was written."""
    results = [ir_type(dtype) for dtype in dtypes]
    rules = [f"={_register(dtype)}" for dtype in dtypes] + [_register(v.dtype) for v in inputs]
    result = ir.LiteralStructType(results) if len(results) > 1 else (*results, ir.VoidType())[0]
    signature = ir.FunctionType(result, [value.ir.type for value in inputs])
    code = ir.InlineAsm(signature, text, ",".join(rules + ["~{memory}"] * (not pure)), not pure)
    attributes = ("readnone",) if pure else ("convergent",)
    call = builder().call(code, [value.ir for value in inputs], attrs=attributes)
    if len(results) == 1:
        return [Value(call, dtypes[0])]
    return [Value(builder().extract_value(call, i), dtype) for i, dtype in enumerate(dtypes)]


def registers(first: int, count: int) -> str:
    """A run of operands as a PTX vector."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def as_value(operand: Operand, dtype: DTypeLike = np.uint32) -> Value:
    """A `Value` as it is, or a Python number as a constant."""
    return operand if isinstance(operand, Value) else constant(operand, dtype)


def _register(dtype: DTypeLike) -> str:
    dtype = np.dtype(dtype)
    return ({4: "f", 8: "d"} if dtype.kind == "f" else {2: "h", 4: "r", 8: "l"})[dtype.itemsize]
