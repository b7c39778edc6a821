"""Keeping small weights from vanishing below the least scale that a format's blocks can hold."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .array import QuantizedArray, dequantize

Encode: TypeAlias = Callable[[NDArray[Any]], QuantizedArray]

NVFP4_LIMIT = 1e15  # with a scale for the matrix, as for the formats whose scales are float32
_NVFP4_PEAK = 6 * 448  # without one
_NVFP4_LEAST_RMS = 0.018  # below which its subnormal scales take the error from 8% to over 9%
_LEAST_EXPONENT = -100  # of a matrix's scale, so that its products with the others stay normal
_SAFE = 2.0**-10  # no format has trouble with weights of this size
_SAMPLES, _SAMPLE_STRIDE = 256, 2654435761  # a large prime, which no shape resonates with
_MOST_ADDED_ERROR = 0.2  # as a share of the weights' norm
_STEP_WEIGHTS = 1 << 18


def with_nvfp4_scale(encode: Encode, weights: NDArray[Any]) -> QuantizedArray | None:
    """Scale each matrix that is too small or too large by a power of two, and encode it.

    None if a weight is NaN or beyond `NVFP4_LIMIT`.
    """
    matrices = weights.reshape(-1, *weights.shape[-2:])
    peaks, rms = np.array([_peak_and_rms(matrix) for matrix in matrices]).T
    if not (peaks <= NVFP4_LIMIT).all():
        return None
    is_outside = (peaks > _NVFP4_PEAK) | ((rms < _NVFP4_LEAST_RMS) & (peaks > 0))
    if not is_outside.any():
        return encode(weights)
    # Half the range is left free, since a block may do better with a larger scale than it needs.
    best = np.maximum(np.frexp(peaks / (_NVFP4_PEAK / 2))[1], _LEAST_EXPONENT)
    scale = np.exp2(best * is_outside).astype(np.float32).reshape(*weights.shape[:-2], 1, 1)
    with np.errstate(under="ignore"):
        return encode(weights / scale)._with_scale(scale)


def check_not_erased(encode: Encode, weights: NDArray[Any], q: QuantizedArray) -> None:
    """Raise if `q` has lost far more than `encode` loses of the same weights at a larger size."""
    places = np.arange(_SAMPLES) * _SAMPLE_STRIDE % weights.size
    sample = abs(weights[np.unravel_index(places, weights.shape)].astype(np.float64))
    if 2 * np.count_nonzero(sample >= _SAFE) > np.count_nonzero(sample):
        return
    peak = _peak_and_rms(weights.reshape(-1, weights.shape[-1]))[0]
    if not 0 < peak < 1 or (error := _error(weights, q, peak)) < _MOST_ADDED_ERROR:
        return
    with np.errstate(under="ignore"):
        larger = weights.astype(np.float64) / peak
    usual = _error(larger, encode(larger), 1.0)
    if error**2 - usual**2 > _MOST_ADDED_ERROR**2:
        raise ValueError(
            f"quantize: w is too small for the scales of {q.format}: its largest weight is"
            f" {peak:.3g}, and the error would be {error:.0%}, not {usual:.0%}; multiply it by a"
            " constant first, or use mxfp4, nvfp4, nf4 or fp8, whose scales reach further"
        )


def _peak_and_rms(matrix: NDArray[Any]) -> tuple[float, float]:
    peak, energy = np.float64(0), 0.0
    with np.errstate(all="ignore"):
        for rows in _steps(matrix):
            values = matrix[rows].astype(np.float64)
            peak, energy = np.maximum(peak, abs(values).max()), energy + np.square(values).sum()
    return float(peak), float(np.sqrt(energy / matrix.size))


def _error(weights: NDArray[Any], q: QuantizedArray, unit: float) -> float:
    """As a share of the weights' norm. Both are summed in `unit`s, so that neither underflows."""
    matrix = weights.reshape(-1, weights.shape[-1])
    flat, lost, energy = q._over(q._storage, matrix.shape), 0.0, 0.0
    with np.errstate(under="ignore"):
        for rows in _steps(matrix):
            values = matrix[rows].astype(np.float64) / unit
            lost += np.square(dequantize(flat[rows]) / np.float64(unit) - values).sum()
            energy += np.square(values).sum()
    return float(np.sqrt(lost / energy))


def _steps(matrix: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _STEP_WEIGHTS // matrix.shape[1])
    return (slice(top, top + step) for top in range(0, len(matrix), step))
