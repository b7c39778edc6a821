"""Finding the step and the offset with which a group of weights has the least squared error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa, loop, maximum, minimum, where
from ..strips import LANES
from .rounding import Rounding, filled, ratio, value_range

LARGEST_HALF = float(np.finfo(np.float16).max)


def at(columns: Pointer, index: Value | int) -> Pointer:
    """A column of an array that has one float32 for each of a panel's rows."""
    return columns + index * PANEL_ROWS


class Column(NamedTuple):
    place: Value  # in its group
    importance: Value
    value: Value
    code: Value
    miss: Value  # the weight, less what its code stands for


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


def _effort(layout: Layout) -> tuple[int, int]:
    """How many steps to try, and how often to refit the best of them."""
    if layout.dmin or 2 < layout.bits < 8:
        return 24, 3
    # With few values the error is smooth in the step, and with 8 bits little is at stake.
    return (2, 0) if layout.bits == 1 else (6, 2) if layout.bits == 2 else (10, 0)


class Group:
    """Weights that share a step and an offset: `weight = step * value - offset`."""

    def __init__(
        self, layout: Layout, weights: Pointer, importance: Pointer, rounding: Rounding
    ) -> None:
        self.layout, self.weights, self.importance = layout, weights, importance
        self.rounding, self.size = rounding, layout.scale_span
        self._low, self._high = value_range(layout)
        # The number of levels from the middle of the range to its end.
        self.reach = len(layout.levels) / 2 if layout.levels else max(-self._low, self._high)

    def columns(self, step: Value, offset: Value) -> Iterator[Column]:
        """A loop that rounds each column."""
        inverse, width = ratio(1, step), self.rounding.width
        unrolled = max(4, width)
        for first in loop(self.size, step=unrolled):
            for run in range(0, unrolled, width):
                indices = [first + (run + n) for n in range(width)]
                weights = [self.load(index, offset) for index in indices]
                importance = [at(self.importance, index).load(LANES) for index in indices]
                rounded = self.rounding([weight * inverse for weight in weights], importance)
                for n, (value, code) in enumerate(rounded):
                    miss = isa.fma(-step, value, weights[n])
                    yield Column(indices[n], importance[n], value, code, miss)

    def load(self, index: Value, offset: Value) -> Value:
        weight = at(self.weights, index).load(LANES)
        return weight + offset if self.layout.dmin else weight

    def error(self, step: Value, offset: Value) -> Value:
        total = Var(filled(0))
        for column in self.columns(step, offset):
            total.value = isa.fma(column.miss * column.importance, column.miss, total.value)
        return total.value

    def alternatives(self, step: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over more steps and offsets to try, where `fit` can't foresee the error."""
        return iter(())

    def extremes(self) -> tuple[Value, Value]:
        least, most = Var(filled(np.inf)), Var(filled(-np.inf))
        for index in loop(self.size):
            weight = at(self.weights, index).load(LANES)
            least.value, most.value = minimum(least.value, weight), maximum(most.value, weight)
        return least.value, most.value

    def plain(self) -> tuple[Value, Value]:
        """The step and the offset at which the values just span the weights."""
        least, most = self.extremes()
        if self.layout.dmin:
            least = minimum(least, 0 if self.layout.minimums else LARGEST_HALF)  # that is stored
            return (most - least) / self._high, -least
        peak = where(-least > most, least, most)
        if self._low == -self._high:
            return abs(peak) / self._high, filled(0)
        return peak / max(self._low, self._high, key=abs), filled(0)

    def fit(self) -> list[Value]:
        """Try steps around the plain one, refit each to the values that it gives, keep the best."""
        step, offset = self.plain()
        best, reach = Best(Group.error(self, step, offset), step, offset), self.reach
        # Place the peak from well inside the range of values to a level or two past it.
        below, above = reach / 4, min(2.0, max(1.0, reach / 5)) * (1 + (self.size > 32))
        trials, refits = _effort(self.layout)
        mirrored = self.layout.levels and self._low != -self._high  # uneven: try both ways round
        for trial in loop(trials * (2 if mirrored else 1)):
            stretch = (trial % trials).to(np.float32) * ((below + above) / (trials - 1)) + (
                reach - below
            )
            sign = where(trial < trials, constant(1, np.float32), -1)
            best.offer(*self.refit(step * (sign * reach / stretch), offset))
        for _ in loop(refits):
            best.offer(*self.refit(*best.choice))
        return best.choice

    def refit(self, step: Value, offset: Value) -> tuple[Value, Value, Value]:
        """The least-squares error, step and offset for the codes that these give.

        It fits the misses, not the weights, whose squares would drown the error in float32.
        """
        error, ones, misses, codes, squares, products = (Var(filled(0)) for _ in range(6))
        for _, importance, value, _, miss in Group.columns(self, step, offset):
            weighted = importance * value
            error.value = isa.fma(miss * importance, miss, error.value)
            squares.value = isa.fma(weighted, value, squares.value)
            products.value = isa.fma(weighted, miss, products.value)
            if self.layout.dmin:
                ones.value += importance
                misses.value += miss * importance
                codes.value += weighted
        shift = filled(0)
        if self.layout.dmin:
            determinant = ones.value * squares.value - codes.value * codes.value
            shift = ratio(squares.value * misses.value - codes.value * products.value, determinant)
            solvable = determinant > 1e-4 * ones.value * squares.value
            shift = where(solvable, shift, 0)
        if self.layout.minimums:  # they can't be negative
            shift = minimum(shift, offset)
        remaining = products.value - shift * codes.value
        change = ratio(remaining, squares.value)
        gain = shift * (2 * misses.value - shift * ones.value) + change * remaining
        return error.value - gain, step + change, offset - shift
