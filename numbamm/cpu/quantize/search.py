"""Finding the step and the offset with which a group of weights has the least squared error."""

import itertools
from collections.abc import Iterator

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa, loop, maximum, minimum, nearest_int, where
from ..strips import LANES

_TINY = 1e-30

LARGEST_HALF = float(np.finfo(np.float16).max)


def filled(number: float) -> Value:
    return constant(number, np.float32, LANES)


def ratio(a: Value | float, b: Value) -> Value:
    """`a / b`, or 0 where `b` is as good as 0."""
    return where(abs(b) > _TINY, a / b, 0)


def nearest(value: Value, low: float, high: float) -> Value:
    return nearest_int(minimum(maximum(value, low), high)).to(np.float32)


def value_range(layout: Layout) -> tuple[float, float]:
    """The values that an encoder uses: fewer than the bits allow where ggml's kernels expect it."""
    lowest, highest = layout.value_range
    return max(lowest, -127), 1 if layout.name == "tq2_0" else highest


class Best:
    """Lane by lane, the choice with the least error of those offered; the first among equals."""

    def __init__(self, error: Value, *choice: Value) -> None:
        self._error, self._choice = Var(error), [Var(part) for part in choice]

    def offer(self, error: Value, *choice: Value) -> None:
        better = error < self._error.value
        for held, new in zip((self._error, *self._choice), (error, *choice), strict=True):
            held.value = where(better, new, held.value)

    @property
    def choice(self) -> list[Value]:
        return [part.value for part in self._choice]


class Group:
    """Weights that share a step and an offset: `weight = step * value - offset`."""

    def __init__(self, layout: Layout, weights: Pointer, importance: Pointer, size: int) -> None:
        self._layout, self._weights, self._importance = layout, weights, importance
        self._size, (self._low, self._high) = size, value_range(layout)

    def columns(
        self, step: Value, offset: Value, *, as_codes: bool = False
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over each column's place, weights plus `offset`, importance and nearest values."""
        inverse, unrolled = ratio(1, step), 1 if self._layout.levels else 4
        for first in loop(self._size, step=unrolled):
            for place in ((first + i) * PANEL_ROWS for i in range(unrolled)):
                weight = (self._weights + place).load(LANES)
                if self._layout.dmin:
                    weight += offset
                value = self._nearest(weight * inverse, as_codes)
                yield place, weight, (self._importance + place).load(LANES), value

    def _nearest(self, scaled: Value, as_code: bool) -> Value:
        levels = self._layout.levels
        if not levels:
            value = nearest(scaled, self._low, self._high)
            return value + self._layout.zero if as_code else value
        rising = sorted(set(levels))
        answer = levels.index if as_code else float
        chosen = filled(answer(rising[0]))
        for below, above in itertools.pairwise(rising):
            chosen = where(scaled >= (below + above) / 2, answer(above), chosen)
        return chosen

    def error(self, step: Value, offset: Value) -> Value:
        total = Var(filled(0))
        for _, weight, importance, code in self.columns(step, offset):
            miss = isa.fma(-step, code, weight)
            total.value = isa.fma(miss * importance, miss, total.value)
        return total.value

    def plain(self) -> tuple[Value, Value]:
        """The step and the offset at which the values just span the weights."""
        highest_floor = 0 if self._layout.minimums else LARGEST_HALF  # that a block can store
        least, most = Var(filled(highest_floor)), Var(filled(-np.inf))
        for _, weight, _, _ in self.columns(filled(0), filled(0)):
            least.value, most.value = minimum(least.value, weight), maximum(most.value, weight)
        if self._layout.dmin:
            return (most.value - least.value) / self._high, -least.value
        peak = where(-least.value > most.value, least.value, most.value)
        if self._low == -self._high:
            return abs(peak) / self._high, filled(0)
        return peak / max(self._low, self._high, key=abs), filled(0)

    def fit(self) -> list[Value]:
        """Try steps around the plain one, refit each to the values that it gives, keep the best."""
        step, offset = self.plain()
        best = Best(self.error(step, offset), step, offset)
        # Place the peak from well inside the range of values to a level or two past it.
        reach = (
            max(-self._low, self._high) if not self._layout.levels else len(self._layout.levels) / 2
        )
        below, above, trials = (
            reach / 4,
            min(2.0, max(1.0, reach / 5)) * (1 + (self._size > 32)),
            24,
        )
        mirrored = self._layout.levels and self._low != -self._high  # uneven: try both ways round
        for trial in loop(trials * (2 if mirrored else 1)):
            stretch = (trial % trials).to(np.float32) * ((below + above) / (trials - 1)) + (
                reach - below
            )
            sign = where(trial < trials, constant(1, np.float32), -1)
            best.offer(*self._refit(step * (sign * reach / stretch), offset))
        for _ in loop(3):
            best.offer(*self._refit(*best.choice))
        return best.choice

    def _refit(self, step: Value, offset: Value) -> tuple[Value, Value, Value]:
        """The least-squares error, step and offset for the codes that these give.

        It fits the misses, not the weights, whose squares would drown the error in float32.
        """
        error, ones, misses, codes, squares, products = (Var(filled(0)) for _ in range(6))
        for _, weight, importance, code in self.columns(step, offset):
            miss, weighted = isa.fma(-step, code, weight), importance * code
            error.value = isa.fma(miss * importance, miss, error.value)
            squares.value = isa.fma(weighted, code, squares.value)
            products.value = isa.fma(weighted, miss, products.value)
            if self._layout.dmin:
                ones.value += importance
                misses.value += miss * importance
                codes.value += weighted
        shift = filled(0)
        if self._layout.dmin:
            determinant = ones.value * squares.value - codes.value * codes.value
            shift = ratio(squares.value * misses.value - codes.value * products.value, determinant)
            solvable = determinant > 1e-4 * ones.value * squares.value
            shift = where(solvable, shift, 0)
        if self._layout.minimums:  # they can't be negative
            shift = minimum(shift, offset)
        remaining = products.value - shift * codes.value
        change = ratio(remaining, squares.value)
        gain = shift * (2 * misses.value - shift * ones.value) + change * remaining
        return error.value - gain, step + change, offset - shift
