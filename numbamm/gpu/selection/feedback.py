"""Gradient compression's error feedback, with the same roundings as on the CPU."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..context import Context
from ..kernel import Program, kernel
from ..simt import (
    BFLOAT16,
    FLOAT16,
    Int64,
    Int64s,
    Pointer,
    Value,
    block_index,
    minimum,
    register_dtype,
    return_if,
    thread_index,
    when,
    where,
)
from ..tensor import Tensor

_THREADS, _LOADS = 256, 4
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Carry(NamedTuple):
    """Contiguous arrays that are added to a flat gradient: float32, or float64 if it is."""

    residual: Tensor
    velocity: Tensor | None
    momentum: float


def totals(context: Context, gradient: Tensor, carry: Carry) -> Tensor:
    """The gradient plus its carry, which stays as it is."""
    out = context.empty(gradient.shape, carry.residual.dtype)
    _add(context, gradient, carry, out, None)
    return out


def commit(
    context: Context, gradient: Tensor, carry: Carry, indices: Tensor, unsent: Tensor | None
) -> None:
    """Add a flat gradient to its carry. At `indices`, leave only `unsent`, or zero."""
    _add(context, gradient, carry, carry.residual, carry.velocity)
    arguments = carry.residual, carry.velocity, indices, unsent, indices.size
    context.launch(_settle(carry.residual.dtype), -(-indices.size // _THREADS), *arguments)


def _add(
    context: Context, gradient: Tensor, carry: Carry, out: Tensor, out_velocity: Tensor | None
) -> None:
    blocks = -(-gradient.size // (_THREADS * _LOADS))
    arguments = gradient, *carry, out, out_velocity, gradient.size
    context.launch(_accumulate(gradient.dtype), blocks, *arguments)


@kernel({(FLOAT16,): "", (BFLOAT16,): "", (_FLOAT32,): "", (_FLOAT64,): "DADD"})
def _accumulate(dtype: np.dtype[Any]) -> Program:
    total = register_dtype(dtype)

    def body(
        gradient: Annotated[Pointer, dtype],
        residual: Annotated[Pointer, total],
        velocity: Annotated[Pointer, total],
        momentum: Annotated[Value, total],
        out: Annotated[Pointer, total],
        out_velocity: Annotated[Pointer, total],
        size: Int64,
    ) -> None:
        first = block_index().to(np.int64) * (_THREADS * _LOADS) + thread_index().to(np.int64)
        places, has_velocity = (
            [first + _THREADS * step for step in range(_LOADS)],
            ~velocity.is_null(),
        )
        loaded = [
            (
                gradient[minimum(place, size - 1)],
                (residual + place).load_if(place < size),
                (velocity + place).load_if((place < size) & has_velocity),
            )
            for place in places
        ]
        for place, (given, owed, moving) in zip(places, loaded, strict=True):
            return_if(place >= size)
            update = where(has_velocity, given + moving * momentum, given)
            out[place] = update + owed
            with when(~out_velocity.is_null()):
                out_velocity[place] = update

    return Program(body, _THREADS)


@kernel({(_FLOAT32,): "", (_FLOAT64,): ""})
def _settle(dtype: np.dtype[Any]) -> Program:
    def body(
        residual: Annotated[Pointer, dtype],
        velocity: Annotated[Pointer, dtype],
        indices: Int64s,
        unsent: Annotated[Pointer, dtype],
        count: Int64,
    ) -> None:
        place = block_index().to(np.int64) * _THREADS + thread_index().to(np.int64)
        return_if(place >= count)
        index = indices[place]
        residual[index] = (unsent + place).load_if(~unsent.is_null())
        with when(~velocity.is_null()):
            velocity[index] = 0

    return Program(body, _THREADS)
