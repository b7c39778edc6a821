"""Copying a block of an operand into the form that tiles read.

An operand is seen as lines that run in depth: A's rows, or B's columns. Strides, byte order and
widening all end here. Packed A is rows of words. Packed B is panels as wide as a vector, each of
which holds its lines' first words, then their second words, and so on.
"""

import numpy as np

from ..simd import Pointer, Value, Var, constant, loop, minimum, transpose, when, where
from .arithmetic import DType, Reader
from .routine import routine
from .sizes import TRANSPOSED_LINES

_AHEAD = 8  # runs of adjacent elements between the one being read and the one being fetched


@routine
def pack_lines(
    reader: Reader,
    in_panels: bool,
    dtype: DType,
    /,
    source: Pointer,
    line_stride: Value,
    depth_stride: Value,
    lines: Value,
    depth: Value,
    target: Pointer,
    target_stride: Value,
) -> None:
    """To panels or to rows, `target_stride` bytes apart, with words stored as `dtype`."""
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    lanes, word_depth = arithmetic.lanes, arithmetic.word_depth
    words, whole_words = arithmetic.words(depth), depth // word_depth

    def place(line: Value, word: Value) -> Pointer:
        if in_panels:  # unsigned, so that the division is a shift and a mask
            index = line.to(np.uint64)
            line, word = (index // lanes).to(np.int64), word * lanes + (index % lanes).to(np.int64)
        return (target + line * target_stride).cast(dtype) + word

    def store(vectors: list[Value], line: Value, word: Value) -> None:
        corner = place(line, word)
        for index, vector in enumerate(transpose(vectors) if len(vectors) > 1 else vectors):
            step = lanes * dtype.itemsize if in_panels else target_stride
            (corner.cast(np.uint8) + step * index).cast(dtype).store(vector)

    if in_panels:
        with when(lines % lanes != 0):  # stale bytes could be subnormal, and so slow
            for word in loop(words):
                place(lines - lines % lanes, word).store(arithmetic.zeros())

    # Vectors cover a corner of the block, in squares if they have to be transposed.
    done_lines, done_words = Var(constant(0, np.int64)), Var(constant(0, np.int64))
    with when(depth_stride == size):
        side = lanes if in_panels else 1
        done_lines.value, done_words.value = lines, where(whole_words < lanes, 0, whole_words)
        for line in loop(lines, step=side):
            # The last line fills up its square, and the last square overlaps its neighbour.
            starts = [source + minimum(line + n, lines - 1) * line_stride for n in range(side)]
            for first in loop(done_words.value, step=lanes):
                word = minimum(first, whole_words - lanes)
                runs = [start + word * (word_depth * size) for start in starts]
                for run in runs:
                    (run + line_stride * max(side, _AHEAD)).prefetch(level=2)
                store([reader.along(run) for run in runs], line, word)
    with when((depth_stride != size) & (line_stride == size)):
        side = 1 if in_panels else lanes
        done_lines.value, done_words.value = lines // lanes * lanes, whole_words // side * side
        word_stride = depth_stride * word_depth
        band = lines if in_panels else constant(TRANSPOSED_LINES, np.int64)
        for first in loop(done_lines.value, step=band):
            for word in loop(done_words.value, step=side):
                for line in loop(minimum(first + band, done_lines.value), start=first, step=lanes):
                    corner = source + line * size + word * word_stride
                    runs = [corner + depth_stride * index for index in range(side * word_depth)]
                    for run in runs:
                        (run + word_stride * _AHEAD).prefetch()
                    by_word = (runs[n : n + word_depth] for n in range(0, len(runs), word_depth))
                    store([reader.across(each, lanes) for each in by_word], line, word)

    # Scalars cover the edges, and all of a block that has no adjacent elements.
    for line in loop(lines, start=where(done_words.value == words, done_lines.value, 0)):
        for word in loop(words, start=where(line < done_lines.value, done_words.value, 0)):
            depths = [word * word_depth]
            depths += [minimum(depths[0] + n, depth - 1) for n in range(1, word_depth)]
            runs = [source + line * line_stride + n * depth_stride for n in depths]
            value = reader.across(runs, 0)
            if word_depth > 1:  # a last word that is short ends in zeros
                missing = (word + 1) * word_depth - 1 - depths[-1]
                mask = constant(0xFFFFFFFF, np.int64) >> missing * (32 // word_depth)
                value = (value.view(np.uint32) & mask.to(np.uint32)).view(arithmetic.sum)
            place(line, word).store(value)
