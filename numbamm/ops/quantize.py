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
from ..formats.feedback import MAX_COLUMNS, plan_feedback
from ..formats.layout import Layout
from ..formats.panels import empty_panels, pack, unpack
from ..formats.storage import Storage
from ..formats.table import FORMATS, find_layout
from .arguments import as_float_array, as_real_array
from .array import QuantizedArray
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
    layout = choose_layout(format, bits, group_size)
    weights = as_float_array("quantize", "w", w)
    if weights.ndim < 2:
        raise ValueError(f"quantize: w must have shape (..., N, K), got {weights.shape}")
    if importance is not None and covariance is not None:
        raise ValueError("quantize: give importance or covariance, not both")
    importances = _importances(importance, weights.shape)
    covariances = None if covariance is None else _covariances(covariance, weights.shape)
    encode = partial(_encode, layout, _priorities(layout, importances), covariances)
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
        encode = partial(_compensate, layout, matrix, covariances)
    if matrix.size and not encode(panels):
        _refuse(layout, weights)
    return QuantizedArray._over(Storage(layout, panels), weights.shape)


def _compensate(
    layout: Layout, matrix: NDArray[Any], covariances: NDArray[Any], panels: NDArray[np.void]
) -> bool:
    """As `encode_panels`. Each covariance serves an equal run of the matrix's rows."""
    if len(covariances) > 1:  # runs may share a panel, so each is encoded apart
        rows, blocks = len(matrix) // len(covariances), []
        own = empty_panels(layout, rows, panels.shape[1])
        for part, h in zip(np.split(matrix, len(covariances)), covariances, strict=True):
            if not _compensate(layout, part, h[None], own):
                return False
            blocks.append(unpack(layout, own, np.arange(rows)))
        pack(layout, np.concatenate(blocks), panels)
        return True
    try:
        feedback, importance = plan_feedback(layout, covariances[0])
    except np.linalg.LinAlgError:
        raise ValueError(
            "quantize: covariance must be positive semi-definite, as the mean of x.T @ x is"
        ) from None
    return encode_panels(layout, matrix, _priorities(layout, importance[None]), panels, feedback)


def choose_layout(format: str, bits: int | None = None, group_size: int | None = None) -> Layout:
    """The layout that `quantize` makes with these arguments, which it checks."""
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


def _statistics(name: str, given: ArrayLike, shape: tuple[int, ...], axes: int) -> NDArray[Any]:
    """One for all the matrices or one for each, along a first axis. The others have length K."""
    values, own = as_real_array("quantize", name, given), shape[-1:] * axes
    allowed = dict.fromkeys([own, shape[:-2] + own])
    if values.shape not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"quantize: {name} must have shape {shapes}, got {values.shape}")
    return values.reshape(math.prod(values.shape[:-axes]), *own)


def _importances(importance: ArrayLike | None, shape: tuple[int, ...]) -> NDArray[np.float64]:
    given = np.ones(shape[-1]) if importance is None else importance
    values = _statistics("importance", given, shape, 1).astype(np.float64)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("quantize: importance must be finite and not negative")
    return values


def _covariances(covariance: ArrayLike, shape: tuple[int, ...]) -> NDArray[Any]:
    h = _statistics("covariance", covariance, shape, 2)
    if (columns := shape[-1]) > MAX_COLUMNS:
        raise ValueError(f"quantize: a covariance has at most {MAX_COLUMNS} columns, got {columns}")
    if not np.isfinite(h).all():
        raise ValueError("quantize: covariance must be finite, but it holds NaN or infinity")
    return h


def _priorities(layout: Layout, importances: NDArray[np.float64]) -> NDArray[np.float32]:
    """Importance as the encoder takes it: padded to whole blocks, peaking at 1 in each group."""
    matrices, columns = importances.shape
    padded = np.zeros((matrices, layout.blocks_in(columns) * layout.block_size))
    padded[:, :columns] = importances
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
