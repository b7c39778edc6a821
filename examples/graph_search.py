"""Nearest neighbours by walking a graph of quantized vectors, all within one `@njit` function.

Each node keeps its neighbours' vectors side by side, as NGT-QG and SymphonyQG do, so a hop is one
small `qmatmul`. A query makes dozens of hops, which in Python would cost more than the products.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

import numbamm as nmm

DEGREE, FAR_LINKS, BEAM = 32, 4, 24


@numba.njit(nogil=True)
def search(query: NDArray[np.float32], links: NDArray[np.int64], codes: Any) -> NDArray[np.int64]:
    """The best nodes found, best first. `codes[node]` has the vectors of `links[node]`."""
    nodes, scores = np.zeros(BEAM + DEGREE, np.int64), np.full(BEAM + DEGREE, -np.inf, np.float32)
    is_seen, is_expanded = np.zeros(len(links), np.bool_), np.zeros(len(links), np.bool_)
    place = 0
    while place < BEAM:
        node = nodes[place]
        is_expanded[node] = True
        nmm.qmatmul(query, codes[node], scores[BEAM:])
        for slot, neighbour in enumerate(links[node]):
            nodes[BEAM + slot] = neighbour
            if is_seen[neighbour]:
                scores[BEAM + slot] = -np.inf
            is_seen[neighbour] = True
        scores[:BEAM], best = nmm.top_k(scores, BEAM)
        nodes[:BEAM] = nodes[best]
        place = 0
        while place < BEAM and is_expanded[nodes[place]]:
            place += 1
    return nodes[:BEAM]


@numba.njit(parallel=True)
def search_all(queries: NDArray[np.float32], links: NDArray[np.int64], codes: Any) -> Any:
    found = np.empty((len(queries), BEAM), np.int64)
    for row in numba.prange(len(queries)):
        found[row] = search(queries[row], links, codes)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=20_000)
    count, random = parser.parse_args().vectors, np.random.default_rng(0)
    # Like embeddings, these fill few of their 128 dimensions.
    points = random.standard_normal((count + 500, 12)) @ random.standard_normal((12, 128))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    vectors, queries = points[:count], points[count:]
    index = nmm.quantize(vectors, "q8_0")
    near = nmm.qmatmul_top_k(vectors, index, 1 + DEGREE - FAR_LINKS)[1][:, 1:]
    links = np.hstack([near, random.integers(0, count, (count, FAR_LINKS))])
    codes, truth = index[links], nmm.top_k(queries @ vectors.T, 10)[1]

    ways: dict[str, Callable[[], Any]] = {
        "Python": lambda: [search.py_func(query, links, codes) for query in queries],
        "@njit": lambda: [search(query, links, codes) for query in queries],
        "@njit and prange": lambda: search_all(queries, links, codes),
    }
    for name, run in ways.items():
        run()  # compiles
        start = time.perf_counter()
        found = np.array(run())
        rate = len(queries) / (time.perf_counter() - start)
        recall = (found[:, :10, None] == truth[:, None]).any(axis=1).mean()
        print(f"{name:<17}{rate:>8,.0f} queries a second, recall {recall:.3f}")


if __name__ == "__main__":
    main()
