"""Dot products by an instruction that multiplies small matrices, as Arm's i8mm has.

A vector holds two rows of eight bytes, and a product is a square of four sums: two rows of x by two
outputs. That is twice a dot product's work.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..simd import ByteDot, Pointer, Value, isa, shuffle


def interleave(operands: list[Value]) -> list[Value]:
    """Each two steps of four outputs become both steps of the first two, and of the last two."""
    pairs = zip(operands[0::2], operands[1::2], strict=True)
    return [shuffle(*pair, lanes) for pair in pairs for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]


def square_dots(
    dot: ByteDot,
    starts: Sequence[Value],
    rows: Sequence[Pointer],
    operand: Callable[[int, int], Value],
    strips: int,
) -> list[list[Value]]:
    """A span's sums, by row and then by strip. `operand(strip, step)` is an interleaved one."""
    pairs = [(row, min(row + 1, len(rows) - 1)) for row in range(0, len(rows), 2)]
    # For each pair of rows, a square for each half of each strip.
    squares = [[shuffle(starts[a], starts[b], [0, 1, 4, 5])] * (2 * strips) for a, b in pairs]
    for first in range(0, dot.span // 4, 4):
        words = [(row + first).load(4) for row in rows]
        for step in 0, 2:
            lanes = [step, step + 1, step + 4, step + 5]
            x = [shuffle(words[a], words[b], lanes) for a, b in pairs]
            for half in range(2 * strips):
                weights = operand(half // 2, first + step + half % 2)
                for sums, activations in zip(squares, x, strict=True):
                    sums[half] = isa.pin(dot.add_square(sums[half], weights, activations))

    def row_of(row: int, strip: int) -> Value:
        left, right = (half.view(np.uint64) for half in squares[row // 2][2 * strip :][:2])
        return shuffle(left, right, [row % 2, row % 2 + 2]).view(np.uint32)

    return [[row_of(row, strip) for strip in range(strips)] for row in range(len(rows))]
