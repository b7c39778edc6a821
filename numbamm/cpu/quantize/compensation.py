"""Drafts that pass each column's rounding error on to the columns that are rounded after it.

A column's position is its place in the order of rounding, which keeps groups and blocks whole.
Errors are held by position, so each trial of a group's scale overwrites those of the trial before.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...formats.feedback import TILE
from ..simd import Pointer, Value, Var, isa, loop, maximum, minimum
from ..strips import LANES, Strip
from .block import Draft
from .rounding import filled, ratio
from .search import Column, Group, at

_ALTERNATIVES = 24


class Errors(NamedTuple):
    """A strip's errors so far, and the arrays of a `Feedback` for rows of `columns` weights."""

    errors: Pointer
    order: Pointer
    positions: Pointer
    shares: Pointer
    columns: Value

    def place(self, position: Value, span: int) -> Value:
        """The place of a position's column within its run of `span` columns, a power of two."""
        index: Value = self.order[position] & span - 1
        return index

    def tile(self, target: Value, source: Value) -> Pointer:
        """The shares of one position's error that go to the tile of positions from `target`."""
        return self.shares + target * self.columns + source * TILE

    def subtract(
        self, weights: list[Value], target: Value, start: Value | int, stop: Value
    ) -> list[Value]:
        """A tile of weights, less its shares of the errors from `start` to `stop`."""
        totals = [Var(weight) for weight in weights]
        for source in loop(stop, start=start):
            error, shares = -at(self.errors, source).load(LANES), self.tile(target, source)
            for n, total in enumerate(totals):
                total.value = isa.fma(error, shares[n], total.value)
        return [total.value for total in totals]


class CompensatedGroup(Group):
    """A group whose `columns` and `error` are those of rounding with compensation."""

    def __init__(self, plain: Group, errors: Errors, position: Value) -> None:
        super().__init__(plain.layout, plain.weights, plain.importance, plain.rounding)
        self._errors, self.position = errors, position

    def columns(self, step: Value, offset: Value) -> Iterator[Column]:
        errors, inverse, width = self._errors, ratio(1, step), self.rounding.width
        for first in loop(self.position + self.size, start=self.position, step=TILE):
            indices = [errors.place(first + n, self.size) for n in range(TILE)]
            importance = [at(self.importance, index).load(LANES) for index in indices]
            weights = [self.load(index, offset) for index in indices]
            weights = errors.subtract(weights, first, self.position, first)
            for start in range(0, TILE, width):
                scaled = [weight * inverse for weight in weights[start : start + width]]
                rounded = self.rounding(scaled, importance[start : start + width])
                for n, (value, code) in enumerate(rounded, start):
                    miss, shares = isa.fma(-step, value, weights[n]), errors.tile(first, first + n)
                    at(errors.errors, first + n).store(miss)
                    for later in range(n + 1, TILE):
                        weights[later] = isa.fma(-miss, shares[later], weights[later])
                    yield Column(indices[n], importance[n], value, code, miss)

    def alternatives(self, step: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        """Move the ends of the range by up to a level, and any offset by up to half of one."""
        for trial in loop(_ALTERNATIVES):
            # With 7, the pairs spread evenly over the square from -1/2 to 1/2.
            u, v = (
                (n % _ALTERNATIVES).to(np.float32) / _ALTERNATIVES - 0.5 for n in (trial, 7 * trial)
            )
            change = step * (u * min(0.25, 2 / self.reach))
            moved = offset + change * (self.reach / 2) + step * v if self.layout.dmin else filled(0)
            yield step + change, moved


class CompensatedDraft(Draft):
    """The block at a position. Its weights are first moved by all earlier blocks' errors."""

    moves_weights = True

    def __init__(
        self,
        strip: Strip,
        weights: Pointer,
        importance: Pointer,
        work: Pointer,
        errors: Errors,
        position: Value,
        limits: tuple[float, float],
    ) -> None:
        super().__init__(strip, weights, importance, work)
        self._errors, self._start, self._stop = errors, position, position + self.layout.block_size
        self._limits = limits
        self._take_errors(0, position)

    def _take_errors(self, start: Value | int, stop: Value) -> None:
        """Move the block's weights from position `stop` on, by the errors from `start` to there."""
        errors, size = self._errors, self.layout.block_size
        for first in loop(self._stop, start=stop, step=TILE):
            places = [at(self.weights, errors.place(first + n, size)) for n in range(TILE)]
            moved = errors.subtract([place.load(LANES) for place in places], first, start, stop)
            for place, weight in zip(places, moved, strict=True):
                place.store(minimum(maximum(weight, self._limits[0]), self._limits[1]))

    def groups(self) -> Iterator[Value]:
        for position in loop(self._stop, start=self._start, step=self.group_size):
            yield self._errors.place(position, self.layout.block_size) // self.group_size

    def group(self, index: Value | int = 0) -> CompensatedGroup:
        left = self._errors.order[self._start] & -self.layout.block_size
        position = self._errors.positions[left + index * self.group_size]
        return CompensatedGroup(super().group(index), self._errors, position & -self.group_size)

    def set_codes(self, index: Value | int, step: Value, offset: Value) -> None:
        super().set_codes(index, step, offset)
        if self.group_size < self.layout.block_size:
            position = self.group(index).position
            self._take_errors(position, position + self.group_size)
