"""The mean of many packets."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..device.host import weighted_mean
from ..ops.arguments import as_real_array
from .batch import Batch
from .packet import CompressedGradient
from .partition import Partition
from .runs import Run, batch_of, one_by_one, runs_of
from .values import is_integer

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
        float32 if every packet is, and otherwise float64, as NumPy's mean of integers is.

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
        return next(_average([runs_of(_CALL, [packet]) for packet in packets], shares))
    names = list(packets[0])
    means = _average([runs_of(_CALL, _in_order(named, names)) for named in packets], shares)
    return dict(zip(names, means, strict=True))


def mean_of(batches: Sequence[Batch], weights: NDArray[np.float64] | None = None) -> NDArray[Any]:
    """The flat mean of batches of one size, with weights from `_scaled_weights`."""
    weights = _scaled_weights(None, len(batches)) if weights is None else weights
    dtypes = {batch.values.dtype for batch in batches}
    dtype = np.dtype(np.float32 if dtypes == {np.dtype(np.float32)} else np.float64)
    values = [batch.values.astype(dtype, copy=False) for batch in batches]
    indices, size = [batch.indices for batch in batches], batches[0].extents.size
    if not all(map(is_integer, dtypes)):
        return weighted_mean(indices, values, weights, math.fsum(weights), size)
    # From the differences, so that a counter on which all agree comes back exactly.
    base = values[weights.argmax()]
    differences = [each - base for each in values]
    mean: NDArray[Any] = weighted_mean(indices, differences, weights, math.fsum(weights), size)
    mean += base
    return mean


def _in_order(named: Mapping[str, Any], names: list[str]) -> Iterable[Any]:
    if list(named) == names:
        return named
    if odd := named.keys() ^ set(names):
        raise ValueError(f"{_CALL}: the dicts must have the same names; not all have {odd}")
    return [named[name] for name in names]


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


def _average(runs: list[list[Run]], weights: NDArray[np.float64]) -> Iterator[NDArray[Any]]:
    """Each tensor's mean. Tensors that share a batch, for every sender, are averaged together."""
    if len({tuple(run.stop - run.first for run in each) for each in runs}) > 1:
        runs = [*map(one_by_one, runs)]
    owners = [*zip(*([run.batch for run in each] for each in runs), strict=True)]
    partition = Partition(owners)
    groups = zip(partition.keys, *map(partition.split, runs), strict=True)
    means = {key: iter(_means(group, weights)) for key, *group in groups}
    return itertools.chain.from_iterable(
        itertools.islice(means[key], run.stop - run.first)
        for key, run in zip(owners, runs[0], strict=True)
    )


def _means(runs: list[list[Run]], weights: NDArray[np.float64]) -> list[NDArray[Any]]:
    first, *others = batches = [*map(batch_of, runs)]
    for batch in others:
        if batch.extents.shapes != first.extents.shapes:
            pairs = zip(first.extents.shapes, batch.extents.shapes, strict=True)
            got = next(f"{one} and {other}" for one, other in pairs if one != other)
            raise ValueError(f"{_CALL}: the packets must have one shape, got {got}")
    return first.extents.split(mean_of(batches, weights))
