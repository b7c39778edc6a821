"""Gradient compression's error feedback, with the same roundings as on the CPU."""

from typing import Annotated, Any

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from ..._integers import ceildiv
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import Int64, Int64s, Pointer, Value

_THREADS, _LOADS = 256, 4


def accumulate(
    context: Context,
    size: int,
    dtype: np.dtype[Any],
    momentum: float,
    loss_scale: float,
    *buffers: Any,
) -> None:
    blocks = ceildiv(size, _THREADS * _LOADS)
    context.launch(_accumulate(dtype), blocks, *buffers, momentum, loss_scale, size)


def settle(context: Context, count: int, dtype: np.dtype[Any], *buffers: Any) -> None:
    context.launch(_settle(dtype), ceildiv(count, _THREADS), *buffers, count)


@kernel({(FLOAT16,): "", (BFLOAT16,): "", (FLOAT32,): "", (FLOAT64,): "DADD"})
def _accumulate(dtype: np.dtype[Any]) -> Program:
    """`Device.accumulate`. Each thread takes a few elements, a block's width apart."""
    total = simt.register_dtype(dtype)

    def body(
        gradient: Annotated[Pointer, dtype],
        residual: Annotated[Pointer, total],
        velocity: Annotated[Pointer, total],
        out: Annotated[Pointer, total],
        out_velocity: Annotated[Pointer, total],
        momentum: Annotated[Value, total],
        loss_scale: Annotated[Value, total],
        size: Int64,
    ) -> None:
        first = simt.block_index().to(np.int64) * (_THREADS * _LOADS) + simt.thread_index().to(
            np.int64
        )
        places = [first + _THREADS * step for step in range(_LOADS)]
        has_velocity = ~velocity.is_null()
        loaded = [
            (
                gradient[simt.minimum(place, size - 1)],
                (residual + place).load_if(place < size),
                (velocity + place).load_if((place < size) & has_velocity),
            )
            for place in places
        ]
        for place, (given, owed, moving) in zip(places, loaded, strict=True):
            simt.return_if(place >= size)
            unscaled = given / loss_scale
            update = simt.where(has_velocity, unscaled + moving * momentum, unscaled)
            out[place] = update + owed
            with simt.when(~out_velocity.is_null()):
                out_velocity[place] = update

    return Program(body, _THREADS)


@kernel({(FLOAT32,): "", (FLOAT64,): ""})
def _settle(dtype: np.dtype[Any]) -> Program:
    """`Device.settle`. Each thread takes one index."""

    def body(
        residual: Annotated[Pointer, dtype],
        velocity: Annotated[Pointer, dtype],
        indices: Int64s,
        unsent: Annotated[Pointer, dtype],
        count: Int64,
    ) -> None:
        place = simt.block_index().to(np.int64) * _THREADS + simt.thread_index().to(np.int64)
        simt.return_if(place >= count)
        index = indices[place]
        residual[index] = (unsent + place).load_if(~unsent.is_null())
        with simt.when(~velocity.is_null()):
            velocity[index] = 0

    return Program(body, _THREADS)
