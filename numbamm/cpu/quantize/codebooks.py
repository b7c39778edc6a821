"""The point of a grid that lies nearest to eight weights, found exactly.

A point's error is that of its first half plus that of its second, and a half has at most 81 forms.
So a small table of errors is made, after which a point costs at most a load and a minimum. An error
is an integer whose low bits spell its half, so the least sum also spells the best point.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen.values import table_address
from ...formats.layout import Codebook
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa, loop, maximum, minimum, where
from ..strips import LANES
from .rounding import Rounded, filled, ratio
from .search import Best, at

FLAG = 8  # a weight's code is its place in the levels, plus this if its flag is set
_ENTRIES = 320  # the most in the table, which should stay in the first-level cache
_LEAST_USES = 3  # from which a pair saves more loads than it costs
_PASS = 3  # entries that are tried with one first half, in each pass of the loop
_FARTHEST = 4  # times the top level; weights beyond would take up all the bits of the errors


class _Search(NamedTuple):
    """A table's entries are the errors of `halves`, and then the lesser of each of `pairs`."""

    halves: list[tuple[tuple[int, int], ...]]  # each one's columns and their places
    pairs: NDArray[np.uint16]  # offsets of earlier entries
    passes: NDArray[np.uint16]  # offsets of a first half, and of entries that can follow it


@functools.cache
def _search(codebook: Codebook) -> _Search:
    """Second halves that follow many of the same first halves are compared once, as a pair."""
    points = codebook.points()
    middle = points.shape[1] // 2
    (firsts, first), (seconds, second) = (
        np.unique(part, axis=0, return_inverse=True) for part in np.hsplit(points, 2)
    )
    halves = [tuple(enumerate(half)) for half in firsts.tolist()]
    halves += [tuple(enumerate(half, middle)) for half in seconds.tolist()]
    follows = np.zeros((len(firsts), _ENTRIES), np.float32)
    follows[first.ravel(), len(firsts) + second.ravel()] = 1
    pairs = []
    for entry in range(len(halves), _ENTRIES):
        together = np.triu(follows.T @ follows, 1)
        if together.max() < _LEAST_USES:
            break
        pairs.append(pair := list(np.unravel_index(together.argmax(), together.shape)))
        follows[:, entry] = follows[:, pair].prod(axis=1)
        follows[:, pair] -= follows[:, [entry]]
    passes = [
        [half, *np.resize(entries[start : start + _PASS], _PASS)]
        for half, entries in enumerate(map(np.flatnonzero, follows))
        for start in range(0, len(entries), _PASS)
    ]
    return _Search(halves, *(np.array(a, np.uint16) * PANEL_ROWS for a in (pairs, passes)))


class ToGrid:
    """A `Rounding` to a codebook's points. `room` takes `_ENTRIES` columns.

    `shift` is the 1 or -1 that is added to every value, where that is settled for a whole group.
    """

    width = 8

    def __init__(self, codebook: Codebook, room: Pointer, shift: Value | None = None) -> None:
        self._codebook, self._table, self._shift = codebook, room.cast(np.uint32), shift
        self._levels, self._size = np.array(codebook.levels, np.float32), codebook.points().shape[1]
        self._place_bits = (len(self._levels) - 1).bit_length()

    def __call__(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        bound = _FARTHEST * float(self._levels[-1])
        scaled = [minimum(maximum(weight, -bound), bound) for weight in scaled]
        return (self._shifted if self._codebook.shift_span else self._signed)(scaled, importance)

    def _signed(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        flags = [weight < 0 for weight in scaled]
        if self._codebook.even_signs:  # if they are odd, flip the sign that costs least
            odd, cheapest = functools.reduce(Value.__xor__, flags), Best(filled(np.inf), filled(0))
            for n, weight in enumerate(scaled):
                cheapest.offer(abs(weight) * importance[n], filled(n))
            flags = [flag ^ (odd & (cheapest.choice[0] == n)) for n, flag in enumerate(flags)]
        sizes = [where(flag, -weight, weight) for flag, weight in zip(flags, scaled, strict=True)]
        places: list[Value] = []
        for part in (slice(n, n + self._size) for n in range(0, self.width, self._size)):
            places += self._nearest(sizes[part], importance[part])
        levels = (isa.take(self._levels, place) for place in places)
        return [
            Rounded(where(flag, -level, level), _code(place, flag))
            for flag, level, place in zip(flags, levels, places, strict=True)
        ]

    def _shifted(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        best = Best(filled(np.inf), filled(0), *[constant(0, np.uint32, LANES)] * self.width)
        for shift in both_shifts() if self._shift is None else [self._shift]:
            targets, error = [weight - shift for weight in scaled], filled(0)
            places = self._nearest(targets, importance)
            for target, weight, place in zip(targets, importance, places, strict=True):
                miss = target - isa.take(self._levels, place)
                error = isa.fma(miss * weight, miss, error)
            best.offer(error, shift, *places)
        shift, *places = best.choice
        return [
            Rounded(isa.take(self._levels, place) + shift, _code(place, shift < 0))
            for place in places
        ]

    def _nearest(self, targets: Sequence[Value], importance: Sequence[Value]) -> list[Value]:
        """The places of the point that has the least weighted squared distance."""
        errors = [
            [(target - level) * (target - level) * weight for level in self._codebook.levels]
            for target, weight in zip(targets, importance, strict=True)
        ]
        bits, key_bits = self._place_bits, self._place_bits * self._size
        largest = functools.reduce(maximum, [maximum(row[0], row[-1]) for row in errors])
        unit = ratio((1 << 32 - key_bits) // self._size - 2, largest)

        @functools.cache
        def key(form: tuple[tuple[int, int], ...]) -> Value:
            if len(form) > 1:
                return key(form[: len(form) // 2]) + key(form[len(form) // 2 :])
            ((column, place),) = form
            whole = (errors[column][place] * unit).to(np.int32).view(np.uint32)
            result: Value = whole << key_bits | place << bits * column
            return result

        halves, pairs, passes = _search(self._codebook)
        for entry, half in enumerate(halves):
            at(self._table, entry).store(key(half))
        for number, pair in self._look_up(pairs):
            at(self._table, len(halves) + number).store(minimum(*pair))
        least = Var(constant(2**32 - 1, np.uint32, LANES))
        for _, (first, *seconds) in self._look_up(passes):
            least.value = minimum(least.value, first + functools.reduce(minimum, seconds))
        return [least.value >> bits * column & (1 << bits) - 1 for column in range(self._size)]

    def _look_up(self, offsets: NDArray[np.uint16]) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over rows of offsets, which gives each row's number and its entries."""
        stored = Pointer(table_address(offsets.view(np.uint8)), np.uint16)
        for number in loop(len(offsets)):
            row = stored + number * offsets.shape[1]
            yield number, [(self._table + row[n]).load(LANES) for n in range(offsets.shape[1])]


def both_shifts() -> Iterator[Value]:
    """A loop over -1 and 1."""
    for sign in loop(2, start=-1, step=2):
        yield sign.to(np.float32).splat(LANES)


def _code(place: Value, flag: Value) -> Value:
    return where(flag, place + FLAG, place).view(np.int32)
