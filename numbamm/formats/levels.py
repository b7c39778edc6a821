"""A format's table of levels, for products in integers."""

import functools

import numpy as np


@functools.cache
def integer_levels(levels: tuple[float, ...]) -> tuple[list[int], float]:
    """A table as int8, and the worth of 1. Fractional levels take the multiple that rounds best."""
    values = np.array(levels, np.float64)
    units = np.append(1.0, abs(values).max() / np.linspace(96, 127, 1000))
    scaled = values / units[:, None]
    errors = ((scaled - scaled.round()) ** 2).sum(axis=1) * units**2
    best = 0 if errors[0] == 0 else errors[1:].argmin() + 1
    return scaled[best].round().astype(int).tolist(), float(units[best])
