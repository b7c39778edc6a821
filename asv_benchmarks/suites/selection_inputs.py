"""Inputs that the top-k and compression benchmarks share."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
_ROW = 4096


def gaussian(size: int, seed: int = 0) -> Floats:
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def unlike_rows(size: int, seed: int = 0) -> Floats:
    """Gaussian rows whose scales are log-normal, spanning some six orders of magnitude."""
    rows = math.ceil(size / _ROW)
    scales = np.random.default_rng(1).lognormal(0, 2, (rows, 1)).astype(np.float32)
    return (gaussian(rows * _ROW, seed).reshape(rows, _ROW) * scales).reshape(-1)[:size]


def mostly_zeros(size: int) -> Floats:
    return gaussian(size) * (np.random.default_rng(1).random(size) < 0.001)


def spikes(size: int) -> Floats:
    values = gaussian(size)
    values[::128] += 100
    return values


GRADIENTS: dict[str, Callable[..., Floats]] = {"Gaussian": gaussian, "unlike rows": unlike_rows}
ORDERS: dict[str, Callable[[int], Floats]] = {
    "random": gaussian,
    "constant": lambda size: np.ones(size, np.float32),
    "rising": lambda size: np.arange(size, dtype=np.float32),
    "falling": lambda size: np.arange(size, 0, -1, dtype=np.float32),
    "99.9% zeros": mostly_zeros,
    "spikes": spikes,
}
