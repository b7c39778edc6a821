"""Drawing a token: top-k, softmax, top-p and the draw, in one launch.

Between a model's passes the caches are cold, and each NumPy call costs tens of microseconds.
"""

from typing import Annotated, TypeAlias

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..kernel import Task, kernel
from ..selection.keys import Keys, key_rule, lane_numbers
from ..selection.threshold import end_of_ties, find_threshold, keep_top
from ..simd import Floats, Int64s, Pointer, Value, tile
from .vectors import LANES, exp, spans

_RULE = key_rule(np.dtype(np.float32), "largest")
_Words: TypeAlias = Annotated[Pointer, np.int32]


def draw(
    logits: NDArray[np.float32], peak: float, k: int, temperature: float, top_p: float, unit: float
) -> int:
    """The logits are contiguous, their largest is the finite `peak`, and 1 <= k <= their number.

    `unit` is uniform in [0, 1).
    """
    pitch = len(logits) + LANES
    work = np.empty(3 * pitch + 2, np.int32)
    _draw().run(1, logits, _RULE, work, len(logits), pitch, k, peak, temperature, top_p, unit)
    return int(work[0])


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
    @njit
    def task(
        _index: int,
        spare: _Words,
        logits: Floats,
        rule: Int64s,
        keys: _Words,
        count: int,
        pitch: int,
        k: int,
        peak: float,
        temperature: float,
        top_p: float,
        unit: float,
    ) -> None:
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
                keys[0] = tokens[i]
                left -= weights[i]

    return task
