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
from ..selection.keys import Keys, key_rule, lane_numbers
from ..selection.threshold import end_of_ties, find_threshold, keep_top
from ..simd import Doubles, Floats, Int64s, Pointer, Value, Var, constant, tile, where
from .vectors import LANES, exp, largest_lane, spans

_RULE = key_rule(np.dtype(np.float32), "largest")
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


@tile
def _list(logits: Pointer, rule: Pointer, count: Value, keys: Pointer, pitch: Value) -> None:
    """Keys, logits and tokens, as `keep_top` takes them."""
    for i, lanes in spans(count):
        words = (logits.cast(np.int32) + i).load(lanes)
        (keys + i).store(Keys(rule, keys.dtype)(words))
        (keys + pitch + i).store(words)
        (keys + 2 * pitch + i).store(i.to(np.int32) + (lane_numbers(keys.dtype) if lanes else 0))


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
    low, high = -(1 << 31), (1 << 31) - 1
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
        temperature, k, top_p, unit = own[0], np.int64(own[1]), own[2], own[3]
        peak, drawn[row] = np.float64(_peak(logits, count)), 0
        if not abs(peak) < np.inf:
            own[3] = np.nan
            return
        if not temperature:
            best = 0
            while logits[best] != peak:
                best += 1
            drawn[row] = best
            return
        weights, tokens = (keys + pitch).cast(np.float32), keys + 2 * pitch
        _list(logits, rule, count, keys, pitch)
        counts = (keys + 3 * pitch).cast(np.int64)
        counts[0] = count
        bar, ties = find_threshold(keys, counts, 1, 0, k, spare)
        kept = keep_top(keys, count, pitch, bar, end_of_ties(keys, count, bar, ties))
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
