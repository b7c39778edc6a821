"""Finding the step and the offset with which a group of weights has the least squared error."""

from collections.abc import Iterator

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa, loop, maximum, minimum, nearest_int, where
from ..strips import LANES

_TINY = 1e-30


def filled(number: float) -> Value:
    return constant(number, np.float32, LANES)


def ratio(a: Value | float, b: Value) -> Value:
    """`a / b`, or 0 where `b` is as good as 0."""
    return where(abs(b) > _TINY, a / b, 0)


def nearest(value: Value, low: float, high: float) -> Value:
    return nearest_int(minimum(maximum(value, low), high)).to(np.float32)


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
    """Weights that share a step and an offset: `weight = step * code - offset`, codes centred."""

    def __init__(self, layout: Layout, weights: Pointer, importance: Pointer) -> None:
        self._layout, self._weights, self._importance = layout, weights, importance
        self._low, self._high = -layout.zero, (1 << layout.bits) - 1 - layout.zero

    def columns(self, step: Value, offset: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over each column's place, weights plus `offset`, importance and codes."""
        inverse = ratio(1, step)
        for first in loop(self._layout.group_size, step=4):
            for place in ((first + i) * PANEL_ROWS for i in range(4)):
                weight = (self._weights + place).load(LANES)
                if self._layout.minimums:
                    weight += offset
                code = nearest(weight * inverse, self._low, self._high)
                yield place, weight, (self._importance + place).load(LANES), code

    def error(self, step: Value, offset: Value) -> Value:
        total = Var(filled(0))
        for _, weight, importance, code in self.columns(step, offset):
            miss = isa.fma(-step, code, weight)
            total.value = isa.fma(miss * importance, miss, total.value)
        return total.value

    def plain(self) -> tuple[Value, Value]:
        """The step and the offset at which the codes just span the weights."""
        least, most = Var(filled(0)), Var(filled(0))
        for _, weight, _, _ in self.columns(filled(0), filled(0)):
            least.value, most.value = minimum(least.value, weight), maximum(most.value, weight)
        if self._layout.minimums:
            return (most.value - least.value) / self._high, -least.value
        peak = where(-least.value > most.value, least.value, most.value)
        return peak / max(self._low, -127), filled(0)

    def fit(self) -> list[Value]:
        """Try steps around the plain one, refit each to the codes that it gives, keep the best."""
        step, offset = self.plain()
        best = Best(self.error(step, offset), step, offset)
        span = self._high if self._layout.minimums else self._layout.zero
        # From well inside the range of codes to one or two past it, which clips the peak.
        below, above, trials = max(1.0, span / 4), min(2.0, span / 5), 24
        for trial in loop(trials + 1):
            reach = trial.to(np.float32) * ((below + above) / trials) + (span - below)
            best.offer(*self._refit(step * (span / reach), offset))
        for _ in loop(2):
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
            if self._layout.minimums:
                ones.value += importance
                misses.value += miss * importance
                codes.value += weighted
        shift = filled(0)
        if self._layout.minimums:
            determinant = ones.value * squares.value - codes.value * codes.value
            shift = ratio(squares.value * misses.value - codes.value * products.value, determinant)
            solvable = determinant > 1e-4 * ones.value * squares.value
            shift = minimum(where(solvable, shift, 0), offset)  # an offset can't be negative
        remaining = products.value - shift * codes.value
        change = ratio(remaining, squares.value)
        gain = shift * (2 * misses.value - shift * ones.value) + change * remaining
        return error.value - gain, step + change, offset - shift
