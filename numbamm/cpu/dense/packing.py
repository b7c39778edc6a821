"""Copying a block of an operand into the form that tiles read.

An operand is seen as lines that run in depth: A's rows, or B's columns. Strides, byte order and
widening all end here. Packed A is rows of words. Packed B is panels as wide as a tile, each of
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
    width: int,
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
    """To panels of `width` lines, or to rows if that is 0, with words stored as `dtype`.

    `target_stride` is the bytes from panel to panel, or from row to row.
    """
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    lanes, word_depth = arithmetic.lanes, arithmetic.word_depth
    in_panels = width > 0
    words, whole_words = arithmetic.words(depth), depth // word_depth

    def place(line: Value, word: Value) -> Pointer:
        if in_panels:  # unsigned, so that the division is a shift and a mask
            index = line.to(np.uint64)
            line, word = (index // width).to(np.int64), word * width + (index % width).to(np.int64)
        return (target + line * target_stride).cast(dtype) + word

    def store(vectors: list[Value], line: Value, word: Value) -> None:
        corner = place(line, word)
        for index, vector in enumerate(transpose(vectors) if len(vectors) > 1 else vectors):
            step = width * dtype.itemsize if in_panels else target_stride
            (corner.cast(np.uint8) + step * index).cast(dtype).store(vector)

    if in_panels:
        with when(lines % width != 0):  # stale bytes could be subnormal, and so slow
            for word in loop(words):
                for vector in range(width // lanes):
                    (place(lines - lines % width, word) + vector * lanes).store(arithmetic.zeros())

    # Vectors cover a corner of the block, in squares if they have to be transposed.
    done_lines, done_words = Var(constant(0, np.int64)), Var(constant(0, np.int64))
    with when(depth_stride == size):
        side = lanes if in_panels else 1
        done_lines.value, done_words.value = lines // side * side, whole_words // lanes * lanes
        for line in loop(done_lines.value, step=side):
            for word in loop(done_words.value, step=lanes):
                corner = source + line * line_stride + word * (word_depth * size)
                runs = [corner + line_stride * index for index in range(side)]
                for run in runs:
                    (run + line_stride * _AHEAD).prefetch()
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
                    runs = [corner + word_stride * index for index in range(side)]
                    for run in runs:
                        for half in range(word_depth):
                            (run + word_stride * _AHEAD + depth_stride * half).prefetch()
                    store([reader.across(r, r + depth_stride, lanes) for r in runs], line, word)

    # Scalars cover the edges, and all of a block that has no adjacent elements.
    for line in loop(lines, start=where(done_words.value == words, done_lines.value, 0)):
        for word in loop(words, start=where(line < done_lines.value, done_words.value, 0)):
            run, paired = source + line * line_stride, word < whole_words
            run += word * word_depth * depth_stride
            value = reader.across(run, run + where(paired, depth_stride, 0), 0)
            place(line, word).store(
                where(paired, value, value & 0xFFFF) if word_depth > 1 else value
            )
