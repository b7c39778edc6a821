"""Floats to a quantized array."""

import math
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import native
from .._checks import integer
from ..device.host import encode_panels, encoder_for
from ..formats.families import FAMILIES, WHOLE_SPANS, variant
from ..formats.layout import Layout
from ..formats.panels import empty_panels
from ..formats.storage import Storage
from ..formats.table import FORMATS, find_layout
from .arguments import as_float_array, as_real_array
from .array import QuantizedArray
from .compensation import checked_covariance, encode_compensated
from .magnitudes import NVFP4_LIMIT, check_not_erased, with_nvfp4_scale

# No column counts for less than this share of its group's most important one. A column that the
# calibration data never used may matter later, and the fit stays well conditioned.
_LEAST_IMPORTANCE = 1e-3


def quantize(
    w: ArrayLike,
    format: str,
    *,
    importance: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
) -> QuantizedArray:
    """Quantize weights, searching each block's scales for the least squared error.

    Parameters
    ----------
    w : float array of shape (..., N, K)
        Any K: rows are padded inside to whole blocks.
    format : str
        A name in `FORMATS`, in any case.
    importance : array of shape (K,), or (..., K) with a row for each matrix, optional
        How much each column's error counts, usually the mean square of its inputs.
    covariance : array of shape (K, K), or (..., K, K) with one for each matrix, optional
        Instead of `importance`: the mean of `x.T @ x` over the inputs. Each rounding error is then
        made up for in the columns that follow, as in GPTQ. It may be singular.
    bits, group_size : int, optional
        affine and hqq take 2, 3, 4 (the default), 5, 6 or 8 bits, and hqq also 1. They, nf4, fp4
        and fp8 take groups of 32, 64 or 128; the default is 64, or 128 for fp8. Where a format
        fixes these, they must be its own.

    Returns
    -------
    QuantizedArray of shape `w.shape`

    Raises
    ------
    ValueError
        If a weight is NaN, infinite or too large for the format's scales, or if the weights are
        so small that the format would mostly erase them.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> nmm.quantize(np.random.default_rng(0).normal(size=(8, 576)), "Q4_K")
    QuantizedArray(shape=(8, 576), format='q4_k')
    >>> q = nmm.quantize(np.ones((8, 576)), "affine", bits=3, group_size=32)
    >>> q.bits, q.group_size
    (3, 32)
    """
    layout = _choose_layout(format, bits, group_size)
    weights = as_float_array("quantize", "w", w)
    if weights.ndim < 2:
        raise ValueError(f"quantize: w must have shape (..., N, K), got {weights.shape}")
    if importance is not None and covariance is not None:
        raise ValueError("quantize: give importance or covariance, not both")
    covariances = None if covariance is None else checked_covariance(covariance, weights.shape)
    encode = partial(_encode, layout, _priorities(layout, importance, weights.shape), covariances)
    if not weights.size:
        return encode(weights)
    q = with_nvfp4_scale(encode, weights) if layout.name == "nvfp4" else encode(weights)
    if q is None:
        _refuse(layout, weights)
    check_not_erased(encode, weights, q)
    return q


def weight_limits(layout: Layout) -> tuple[float, float]:
    """The least and the greatest weight that `quantize` accepts."""
    return (-NVFP4_LIMIT, NVFP4_LIMIT) if layout.name == "nvfp4" else encoder_for(layout).limits


def _encode(
    layout: Layout,
    priorities: NDArray[np.float32],
    covariances: NDArray[Any] | None,
    weights: NDArray[Any],
) -> QuantizedArray:
    rows, columns = math.prod(weights.shape[:-1]), weights.shape[-1]
    panels = empty_panels(layout, rows, layout.blocks_in(columns))
    matrix = np.ascontiguousarray(weights, native(weights.dtype)).reshape(rows, columns)
    if covariances is None:
        encode = partial(encode_panels, layout, matrix, priorities)
    else:
        priorities_for = partial(_priorities, layout, shape=matrix.shape)
        encode = partial(encode_compensated, layout, matrix, covariances, priorities_for)
    if matrix.size and not encode(panels):
        _refuse(layout, weights)
    return QuantizedArray._over(Storage(layout, panels), weights.shape)


def _choose_layout(format: str, bits: int | None, group_size: int | None) -> Layout:
    usual = find_layout("quantize", format)
    if not usual.encodable:
        made = ", ".join(name for name, other in FORMATS.items() if other.can_quantize)
        raise ValueError(
            f"quantize: {usual.name} can be loaded and multiplied, but not made; it makes {made}"
        )
    family, chosen = FAMILIES.get(usual.name), {}
    widths = family.choices.get("bits") if family else None
    for name, given, parameter, allowed in (
        ("bits", bits, "bits", widths or (usual.bits,)),
        ("group_size", group_size, "span", WHOLE_SPANS if family else (usual.scale_span,)),
    ):
        if given is not None and integer("quantize", name, given) not in allowed:
            choices = " or ".join(map(str, allowed))
            raise ValueError(f"quantize: {usual.name} has {name}={choices}, got {given}")
        if given is not None and parameter in usual.parameters:
            chosen[parameter] = int(given)
    return variant(usual.name, **chosen) if family else usual


def _priorities(
    layout: Layout, importance: ArrayLike | None, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    """Importance as the encoder takes it: padded to whole blocks, peaking at 1 in each group."""
    columns = shape[-1]
    values = (
        np.ones(columns)
        if importance is None
        else as_real_array("quantize", "importance", importance)
    )
    allowed = dict.fromkeys([(columns,), (*shape[:-2], columns)])
    if values.shape not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"quantize: importance must have shape {shapes}, got {values.shape}")
    matrices, blocks = math.prod(values.shape[:-1]), layout.blocks_in(columns)
    padded = np.zeros((matrices, blocks * layout.block_size))
    padded[:, :columns] = values.reshape(matrices, columns)
    if not (np.isfinite(padded) & (padded >= 0)).all():
        raise ValueError("quantize: importance must be finite and not negative")
    groups = padded.reshape(-1, layout.scale_span)
    peaks = groups.max(axis=1, keepdims=True)
    with np.errstate(under="ignore"):
        shares = np.divide(groups, peaks, out=np.ones_like(groups), where=peaks > 0)
    return np.asarray(np.maximum(shares, _LEAST_IMPORTANCE), np.float32).reshape(padded.shape)


def _refuse(layout: Layout, weights: NDArray[Any]) -> NoReturn:
    (lowest, highest), shape = weight_limits(layout), weights.shape
    matrix = weights.reshape(-1, shape[-1])
    step = max(1, (1 << 20) // matrix.shape[1])
    for top in range(0, len(matrix), step):
        with np.errstate(invalid="ignore"):
            values = matrix[top : top + step].astype(np.float64).reshape(-1)
        outside = np.flatnonzero(~((values >= lowest) & (values <= highest)))
        if outside.size:
            place = np.unravel_index(top * matrix.shape[1] + outside[0], shape)
            raise ValueError(
                f"quantize: w[{', '.join(map(str, place))}] is {values[outside[0]]}, but"
                f" {layout.name} holds finite weights from {lowest:.0f} to {highest:.0f}"
            )
    raise ValueError("quantize: w changed while it was being read")
