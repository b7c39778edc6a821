"""Gradient compression's error feedback: adding a gradient to what is owed, and settling it."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import njit

from ..._integers import ceildiv
from ...codegen.values import builder
from ..kernel import Task, kernel
from ..plan import Plan
from ..simd import Int64s, Pointer, Value, address_of, constant, isa, loop, register_dtype, tile
from .keys import lanes_of
from .sparse import is_null

_SPAN = 1 << 15  # elements to a task
_LONG_SPAN = 1 << 19  # a huge page, which the thread that first writes to it must clear
_PAST_CACHES = 16 * _LONG_SPAN  # elements: more would be evicted before they are read again
_INDICES_PER_TASK = 1 << 12
_STREAMS, _RUN = 2, 32  # memory is fastest in a few far-apart streams, a few lines at a time


def plan_accumulation(size: int, dtype: np.dtype[Any], momentum: float, loss_scale: float) -> Plan:
    span = _LONG_SPAN if size > _PAST_CACHES else _SPAN
    return _accumulate(dtype, momentum > 0).plan(
        ceildiv(size, span), momentum, loss_scale, size, span
    )


def plan_settling(count: int, dtype: np.dtype[Any]) -> Plan:
    return _settle(dtype).plan(ceildiv(count, _INDICES_PER_TASK), count)


def _store_past_caches(place: Pointer, vector: Value) -> None:
    """A non-temporal store to an aligned address, which spares the read of its line."""
    store = builder().store(vector.ir, place.typed(place.dtype, vector.lanes), isa.vector_bytes)
    store.set_metadata("nontemporal", builder().module.add_metadata([constant(1, np.int32).ir]))


@functools.cache
def accumulation(has_velocity: bool, is_large: bool = False) -> Callable[..., None]:
    """A tile of `Device.accumulate` for elements `start` to `stop`, which `gradient` begins with.

    Nothing is fused, so that every processor gives the same bits. If `is_large`, the new arrays
    must be aligned to a vector at `start`.
    """

    @tile
    def accumulate(
        gradient: Pointer,
        residual: Pointer,
        velocity: Pointer,
        new_residual: Pointer,
        new_velocity: Pointer,
        momentum: Value,
        loss_scale: Value,
        start: Value,
        stop: Value,
    ) -> None:
        total, vector = residual.dtype, lanes_of(residual.dtype)

        def add(offset: Value, lanes: int) -> None:
            store = _store_past_caches if is_large and lanes else Pointer.store
            update, place = (gradient + offset).load(lanes) / loss_scale.to(total), start + offset
            if has_velocity:
                update += (velocity + place).load(lanes) * momentum.to(total)
                store(new_velocity + place, update)
            store(new_residual + place, update + (residual + place).load(lanes))

        length = (stop - start) // _STREAMS & -_RUN
        for run in loop(length, step=_RUN):
            for stream, lane in itertools.product(range(_STREAMS), range(0, _RUN, vector)):
                add(length * stream + run + lane, vector)
        whole = (stop - start) & -vector
        for offset in loop(whole, start=_STREAMS * length, step=vector):
            add(offset, vector)
        for offset in loop(stop - start, start=whole):
            add(offset, 0)

    return accumulate


@kernel
def _accumulate(dtype: np.dtype[Any], has_velocity: bool) -> Task:
    """`Device.accumulate` for a span of flat arrays."""
    total = register_dtype(dtype)
    accumulate, accumulate_large = (accumulation(has_velocity, large) for large in (False, True))

    @tile
    def are_aligned(first: Pointer, second: Pointer) -> Value:
        return (address_of(first) | address_of(second)) % isa.vector_bytes == 0

    @njit
    def task(
        index: int,
        _scratch: Int64s,
        gradient: Annotated[Pointer, dtype],
        residual: Annotated[Pointer, total],
        velocity: Annotated[Pointer, total],
        new_residual: Annotated[Pointer, total],
        new_velocity: Annotated[Pointer, total],
        momentum: float,
        loss_scale: float,
        size: int,
        span: int,
    ) -> None:
        arrays, start = (residual, velocity, new_residual, new_velocity), index * span
        numbers = momentum, loss_scale, start, min(start + span, size)
        if size > _PAST_CACHES and are_aligned(new_residual, new_velocity):
            accumulate_large(gradient + start, *arrays, *numbers)
        else:
            accumulate(gradient + start, *arrays, *numbers)

    return task


@kernel
def _settle(dtype: np.dtype[Any]) -> Task:
    """`Device.settle` for a run of the indices."""

    @njit
    def task(
        index: int,
        _scratch: Int64s,
        residual: Annotated[Pointer, dtype],
        velocity: Annotated[Pointer, dtype],
        indices: Int64s,
        unsent: Annotated[Pointer, dtype],
        count: int,
    ) -> None:
        for place in range(index * _INDICES_PER_TASK, min((index + 1) * _INDICES_PER_TASK, count)):
            residual[indices[place]] = 0.0 if is_null(unsent) else unsent[place]
            if not is_null(velocity):
                velocity[indices[place]] = 0.0

    return task
