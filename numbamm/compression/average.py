"""The mean of many packets."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cpu.selection.sparse import weighted_mean
from ..ops.arguments import as_real_array
from .packet import CompressedGradient

_CALL = "average_gradients"


@overload
def average_gradients(
    packets: Iterable[CompressedGradient], weights: ArrayLike | None = None
) -> NDArray[Any]: ...
@overload
def average_gradients(
    packets: Iterable[Mapping[str, CompressedGradient]], weights: ArrayLike | None = None
) -> dict[str, NDArray[Any]]: ...
def average_gradients(packets: Iterable[Any], weights: ArrayLike | None = None) -> Any:
    """The dense, weighted mean of packets of one shape. What a packet left out counts as zero.

    Sums are in float64 and in the order given, so the result is the same on every machine.

    Parameters
    ----------
    packets : sequence of CompressedGradient, or of dicts of them with the same names
    weights : array_like, optional
        One for each packet, such as its client's number of samples. None may be negative, and one
        must be positive.

    Returns
    -------
    ndarray, or a dict of them
        float32, or float64 if any packet is.

    Examples
    --------
    >>> import numbamm as nmm
    >>> first = nmm.CompressedGradient([0], [4.0], (3,))
    >>> second = nmm.CompressedGradient([0, 2], [8.0, -4.0], (3,))
    >>> nmm.average_gradients([first, second], weights=[1, 3])
    array([ 7.,  0., -3.])
    """
    if not isinstance(packets, Iterable) or isinstance(packets, Mapping):
        raise TypeError(f"{_CALL}: packets must be a sequence, got {type(packets).__name__}")
    packets = list(packets)
    if not packets:
        raise ValueError(f"{_CALL}: there must be at least one packet")
    shares = _scaled_weights(weights, len(packets))
    if not all(isinstance(packet, Mapping) for packet in packets):
        return _average(packets, shares)
    for named in packets:
        if odd := named.keys() ^ packets[0].keys():
            raise ValueError(f"{_CALL}: the dicts must have the same names; not all have {odd}")
    return {name: _average([named[name] for named in packets], shares) for name in packets[0]}


def _scaled_weights(weights: ArrayLike | None, count: int) -> NDArray[np.float64]:
    """Weights times a power of two, which rounds nothing, so that no sum can overflow."""
    given = np.ones(count) if weights is None else as_real_array(_CALL, "weights", weights)
    given = given.astype(np.float64)
    if given.shape != (count,):
        raise ValueError(f"{_CALL}: weights must have shape ({count},), got {given.shape}")
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise ValueError(f"{_CALL}: weights must be finite, not negative, and not all zero")
    with np.errstate(under="ignore"):
        scaled: NDArray[np.float64] = np.ldexp(given, -math.frexp(given.max())[1])
        return np.ldexp(scaled, -math.ceil(math.log2(scaled.sum())))


def _average(packets: list[Any], weights: NDArray[np.float64]) -> NDArray[Any]:
    for packet in packets:
        if not isinstance(packet, CompressedGradient):
            got = type(packet).__name__
            raise TypeError(f"{_CALL}: each packet must be a CompressedGradient, got {got}")
        if packet.shape != packets[0].shape:
            got = f"{packets[0].shape} and {packet.shape}"
            raise ValueError(f"{_CALL}: the packets must have one shape, got {got}")
    out = np.empty(packets[0].shape, np.result_type(*{packet.values.dtype for packet in packets}))
    values = [packet.values.astype(out.dtype, copy=False) for packet in packets]
    indices = [packet._indices for packet in packets]
    weighted_mean(indices, values, weights, math.fsum(weights), out)
    return out
