"""Drawing a token: top-k, softmax, top-p and the draw, in one launch.

Between a model's passes the caches are cold, and each NumPy call costs tens of microseconds.
"""

import functools
from typing import Annotated, TypeAlias

import numpy as np
from numba import njit

from ..._integers import round_up
from ..kernel import Task, kernel
from ..plan import WORK, Plan, arguments
from ..selection.collect import list_candidates
from ..selection.keys import key_rule
from ..selection.sources import Row
from ..selection.threshold import end_of_ties, find_threshold, keep_top
from ..simd import (
    Doubles,
    Floats,
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    loop,
    maximum,
    tile,
    where,
)
from .vectors import LANES, exp, largest_lane, spans

_RULE = key_rule(np.dtype(np.float32), "largest", nan_first=True)
_LEAST_KEY = -(1 << 31)
_GROUPS_PER_TOKEN = 4  # that is kept; about a seventh more than k are then listed
_Words: TypeAlias = Annotated[Pointer, np.int32]


@functools.lru_cache(256)
def plan_sampling(rows: int, vocabulary: int) -> Plan:
    pitch = round_up(vocabulary + LANES, 16)
    job = _draw().job(rows, *arguments(3), _RULE, WORK, vocabulary, pitch)
    return Plan([job], 4 * rows * (3 * pitch + 16))


@tile
def _peak(logits: Pointer, count: Value) -> Value:
    """The largest, or NaN if there is one."""
    peaks = Var(constant(-np.inf, np.float32, LANES))
    for i, lanes in spans(count):
        more = (logits + i).load(lanes).splat(LANES)
        peaks.value = where((more > peaks.value) | (more != more), more, peaks.value)
    has_nan = (peaks.value != peaks.value).view(np.intp) != 0
    return where(has_nan, np.nan, largest_lane(peaks.value))


def _row(logits: Pointer, rule: Pointer) -> Row:
    return Row(logits.cast(np.int32), rule, constant(4, np.int64))


@tile
def _group_peaks(logits: Pointer, rule: Pointer, count: Value, size: Value, out: Pointer) -> Value:
    """Write the largest key of each group of `size` logits, a vector apart, and give how many."""
    row, groups = _row(logits, rule), count // (size * LANES) * LANES
    for first in loop(groups, step=LANES):
        peaks = Var(constant(_LEAST_KEY, np.int32, LANES))
        for i in loop((first + LANES) * size, start=first * size, step=LANES):
            peaks.value = maximum(peaks.value, row.keys(row.words(i, LANES)))
        (out + first).store(peaks.value)
    return groups


@tile
def _list(
    logits: Pointer, rule: Pointer, count: Value, floor: Value, keys: Pointer, pitch: Value
) -> Value:
    start = constant(0, np.int64)
    return list_candidates(_row(logits, rule), start, start, count, floor, keys, pitch)


@tile
def _weigh(logits: Pointer, count: Value, peak: Value, temperature: Value) -> None:
    for i, lanes in spans(count):
        scaled = ((logits + i).load(lanes).to(np.float64) - peak) / temperature
        (logits + i).store(exp(scaled.to(np.float32)))


@njit
def _mass_from(keys: _Words, weights: Floats, count: int, least: int) -> float:
    mass = 0.0
    for i in range(count):
        mass += np.float64(weights[i]) * (keys[i] >= least)
    return mass


@njit
def _keep_nucleus(keys: _Words, weights: Floats, count: int, needed: float) -> float:
    """Zero all but the fewest largest weights that add up to `needed`, and give their sum."""
    low, high = _LEAST_KEY, ~_LEAST_KEY
    while low < high:
        middle = (low + high + 1) >> 1
        mass = _mass_from(keys, weights, count, middle)
        low, high = (middle, high) if mass >= needed and mass > 0 else (low, middle - 1)
    mass = _mass_from(keys, weights, count, low + 1)
    for i in range(count):
        if keys[i] == low and (mass < needed or mass == 0):
            mass += weights[i]
        elif keys[i] <= low:
            weights[i] = 0
    return mass  # type: ignore[no-any-return]


@kernel
def _draw() -> Task:
    """A task draws one row's token, with three rows of `pitch` words to list its candidates in."""

    @njit
    def task(
        row: int,
        spare: _Words,
        logits: Floats,
        settings: Doubles,
        drawn: Int64s,
        rule: Int64s,
        keys: _Words,
        count: int,
        pitch: int,
    ) -> None:
        logits, own, keys = logits + row * count, settings + 4 * row, keys + row * (3 * pitch + 16)
        temperature, k, top_p, unit = own[0], int(own[1]), own[2], own[3]
        weights, tokens = (keys + pitch).cast(np.float32), keys + 2 * pitch
        counts, k = (keys + 3 * pitch).cast(np.int64), k if temperature else 1
        # At least k logits reach the k-th of the groups' peaks, and few more do.
        floor, size = _LEAST_KEY, count // (_GROUPS_PER_TOKEN * k + LANES)
        if size > 1:
            counts[0] = _group_peaks(logits, rule, count, size, keys)
            floor, _ = find_threshold(keys, counts, 1, 0, k, spare)
        counts[0] = _list(logits, rule, count, floor, keys, pitch)
        bar, ties = find_threshold(keys, counts, 1, 0, k, spare)
        kept = keep_top(keys, counts[0], pitch, bar, end_of_ties(keys, counts[0], bar, ties))
        peak, drawn[row] = np.float64(_peak(weights, kept)), 0
        if not abs(peak) < np.inf:
            own[3] = np.nan
            return
        if not temperature:
            drawn[row] = tokens[0]
            return
        _weigh(weights, kept, peak, temperature)
        mass = _mass_from(keys, weights, kept, bar)
        if top_p < 1:
            mass = _keep_nucleus(keys, weights, kept, top_p * mass)
        left = unit * mass
        for i in range(kept):
            if weights[i] > 0 and left >= 0:
                drawn[row] = tokens[i]
                left -= weights[i]

    return task
