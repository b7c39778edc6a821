"""`gather_qmatmul` beside a NumPy loop over float32 experts, and beside unrouted `qmatmul`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import numbamm as nmm

from .timing import print_table, race

_EXPERTS, _SLOTS, _SHAPE = 64, 8, (768, 2048)


def _numpy_experts(x: NDArray[Any], weights: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    result = np.empty((*indices.shape, weights.shape[1]), x.dtype)
    for expert in np.unique(indices):
        tokens, slots = np.nonzero(indices == expert)
        result[tokens, slots] = x[tokens] @ weights[expert].T
    return result


def _times(q: nmm.QuantizedArray, weights: NDArray[Any], tokens: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, _SHAPE[1]), np.float32)
    # Routes change from call to call, as in a model, or the experts would stay in the cache.
    routes = itertools.cycle(rng.random((32, tokens, _EXPERTS)).argsort()[..., :_SLOTS])
    # The same number of products in one call, with no routing.
    whole = nmm.QuantizedArray.from_blocks(
        q.to_blocks().reshape(_EXPERTS * _SHAPE[0], -1), q.format
    )
    rows = _SLOTS * _SHAPE[0]
    parts = itertools.cycle([whole[top : top + rows] for top in range(0, len(whole), rows)])
    return race(
        {
            "gather": lambda: nmm.gather_qmatmul(x, q, next(routes)),
            "numpy": lambda: _numpy_experts(x, weights, next(routes)),
            "unrouted": lambda: nmm.qmatmul(x, next(parts)),
        }
    )


def _rows() -> Iterator[list[object]]:
    weights = np.random.default_rng(0).standard_normal((_EXPERTS, *_SHAPE), np.float32)
    q = nmm.quantize(weights, "q4_0")
    for tokens in 1, 16, 512:
        yield [tokens, *(f"{1e3 * time:.2f}" for time in _times(q, weights, tokens).values())]


def report() -> None:
    header = "tokens", "`gather_qmatmul`, ms", "NumPy loop, float32, ms", "unrouted `qmatmul`, ms"
    print_table(header, _rows())
