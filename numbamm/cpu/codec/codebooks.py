"""Choosing and looking up codes. A codebook is a `Matrix` with an output for each centroid."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..kernel import Task, kernel
from ..simd import Bytes, Floats, Int64s
from ..transformer.rows import Rows
from ..transformer.vectors import LANES
from .product import Matrix, multiply, output_start


def codebook(centroids: Rows) -> Matrix:
    """With this bias, the largest output belongs to the nearest centroid."""
    return Matrix(centroids, -0.5 * np.einsum("ij,ij->i", centroids, centroids, dtype=np.float64))


def choose(x: Rows, book: Matrix, scores: Rows, codes: NDArray[np.int64]) -> None:
    """The code of the centroid that is nearest to each row. Of equals, the first."""
    multiply(x, book, scores)
    _first_largest().run(len(codes), scores, codes, book.outputs)


def add_centroids(
    book: Matrix, codes: NDArray[np.int64], sign: int, out: Rows, *, fresh: bool = False
) -> None:
    """Add or subtract each row's centroid. A `fresh` row starts from zero."""
    _add_centroids().run(len(codes), book.streams, codes, out, sign, fresh, book.groups, book.depth)


@kernel
def _first_largest() -> Task:
    @njit
    def task(row: int, _scratch: Bytes, scores: Floats, codes: Int64s, count: int) -> None:
        scores += row * count
        best, largest = 0, scores[0]
        for code in range(1, count):
            if scores[code] > largest:
                best, largest = code, scores[code]
        codes[row] = best

    return task


@kernel
def _add_centroids() -> Task:
    @njit
    def task(
        row: int,
        _scratch: Bytes,
        streams: Floats,
        codes: Int64s,
        out: Floats,
        sign: int,
        fresh: int,
        groups: int,
        depth: int,
    ) -> None:
        centroid = output_start(streams, groups, depth, codes[row])
        out += row * depth
        for i in range(depth):
            out[i] = (np.float32(0) if fresh else out[i]) + np.float32(sign) * centroid[i * LANES]

    return task
