"""The mean over all ranks of a batch, dense or sparse. Every rank gets the same bits."""

import itertools
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from ..device.host import weighted_mean
from . import indices as index_code
from . import wire
from .average import mean_of
from .batch import Batch, Extents
from .collectives import Bytes, Collectives
from .values import Encoded, is_integer, offsets

SAME_INDICES = 100  # a spread: the mean's nonzero elements, as a percentage of one rank's
_PIECE = struct.Struct("<BBQQ")
_MOST_SHARE, _BALANCING_ROUNDS = 1.25, 8  # a range's share of the indices, over the mean share
_CUTS = 32  # of the range of magnitudes, in each round of the search for a threshold


def dense_mean(peers: Collectives, values: NDArray[Any]) -> NDArray[Any]:
    """By the library's own all-reduce. Floats are overwritten."""
    mean = values.astype(np.float64) if is_integer(values.dtype) else values
    share = 2.0 ** -(peers.size - 1).bit_length()  # rounds nothing, and no sum can overflow
    with np.errstate(under="ignore"):
        mean *= share
        peers.add(mean)
        if share * peers.size != 1:
            mean /= share * peers.size
    return mean


def sparse_mean(
    peers: Collectives, batch: Batch, global_top_k: bool, spread: int
) -> tuple[NDArray[Any], int]:
    """The flat mean, and its spread, from which the next step guesses its own.

    Each rank averages one range of indices, and all gather the results. Where the ranks' indices
    would overlap so little that gathering the packets moves fewer bytes, they are gathered
    instead. Either way the sums are in float64 and in order of rank.
    """
    size, indices = batch.extents.size, batch.places()
    if not size:
        return batch.values, spread
    quantiles = indices[np.arange(peers.size) * indices.size // peers.size]
    length = _length(batch.encoded.codes.itemsize, size, indices.size)
    totals = np.append(quantiles, [indices.size, length, spread])
    peers.add(totals)
    *starts, count, length, spread = ceildiv(totals, peers.size).tolist()
    reduced_length = _length(batch.values.itemsize, size, min(size, count * spread // 100))
    if not global_top_k and (peers.size - 1) * length <= reduced_length:
        messages = peers.gather(_write(batch, 0, size))
        mean = mean_of(
            [batch if rank == peers.rank else _read(m, size) for rank, m in enumerate(messages)]
        )
        nonzero = np.count_nonzero(mean.view(f"i{mean.itemsize}")) if peers.size > 2 else count
    else:
        bounds = _balanced(peers, indices, np.array([0, *starts[1:], size]))
        mean, nonzero = _by_ranges(peers, batch, bounds, count if global_top_k else None)
    return mean, max(SAME_INDICES, 100 * int(nonzero) // count)


def _balanced(
    peers: Collectives, indices: NDArray[np.int64], bounds: NDArray[np.int64]
) -> list[int]:
    """Bounds that share all ranks' indices about equally, from a first guess.

    The mean of the ranks' quantiles is right if they choose alike. If each favours a region of its
    own, two ranges would get nearly everything, so the bounds move by interpolating the counts.
    """
    places, counts = np.empty((2, 0), np.int64)
    for _ in range(_BALANCING_ROUNDS):
        peers.add(before := indices.searchsorted(bounds))
        share = before[-1] / peers.size
        if np.diff(before).max() <= _MOST_SHARE * share + peers.size:
            break
        places, counts = np.sort(np.append(places, bounds)), np.sort(np.append(counts, before))
        wanted = np.arange(1, peers.size) * share
        high = counts.searchsorted(wanted)
        # Not `np.interp`, which some processors fuse: all ranks must get the same bounds.
        part = (wanted - counts[high - 1]) / (counts[high] - counts[high - 1])
        bounds[1:-1] = places[high - 1] + part * (places[high] - places[high - 1])
    return [*map(int, bounds)]


def _by_ranges(
    peers: Collectives, batch: Batch, bounds: list[int], k: int | None
) -> tuple[NDArray[Any], int]:
    sizes = np.diff(bounds).tolist()
    messages = peers.exchange([_write(batch, *pair) for pair in itertools.pairwise(bounds)])
    own = mean_of([_read(message, sizes[peers.rank]) for message in messages])
    indices = np.flatnonzero(own != 0)
    if k is not None:
        indices = indices[_among_the_largest(peers, own[indices], k)]
    reduced = Batch(Extents([own.shape]), indices, Encoded.plain(own[indices]))
    pieces = [*map(_read, peers.gather(_write(reduced, 0, own.size)), sizes)]
    places = [piece.places() + start for piece, start in zip(pieces, bounds, strict=False)]
    values = [piece.values for piece in pieces]
    mean = weighted_mean(places, values, np.ones(peers.size), 1.0, bounds[-1])
    return mean, sum(map(len, values))


def _among_the_largest(peers: Collectives, values: NDArray[Any], k: int) -> NDArray[np.bool_]:
    """Which are in the top k of all ranks' magnitudes, exactly. Ties go to the lower index."""
    keys = np.abs(values).view(f"i{values.itemsize}")  # which rise as the magnitudes do
    ordered = np.sort(keys)
    low, high, from_low, from_high = 0, int(np.iinfo(keys.dtype).max), 2 * k, 0
    while high - low > 1 and from_low > k:  # the k-th key is from `low` to below `high`
        cuts = [low + (high - low) * cut // _CUTS for cut in range(_CUTS + 1)]
        counts = keys.size - ordered.searchsorted(np.array(cuts, keys.dtype))
        peers.add(counts)
        cut = max(0, int(np.count_nonzero(counts >= k)) - 1)
        (low, high), (from_low, from_high) = cuts[cut : cut + 2], counts[cut : cut + 2]
    chosen: NDArray[np.bool_] = keys >= low
    if from_low > k:
        ties = np.flatnonzero(keys == low)
        earlier = peers.gather_numbers([ties.size])[: peers.rank].sum()
        chosen[ties[max(0, k - from_high - earlier) :]] = False
    return chosen


def _length(code_bytes: int, size: int, count: int) -> int:
    return code_bytes * count + index_code.bit_count(size, count) // 8


def _write(batch: Batch, start: int, stop: int) -> bytes:
    """A range of a batch's flat array. Only peers that run this same code read it."""
    first, last, indices = start, stop, batch.indices
    if indices is not None:
        first, last = indices.searchsorted([start, stop]).tolist()
        indices = indices[first:last] - start
    encoded = batch.encoded.part(first, last)
    header = _PIECE.pack(*wire.dtype_ids(encoded), last - first, encoded.scales.size)
    block_lengths = np.diff(encoded.edges).astype(np.uint8).tobytes()
    return b"".join([header, block_lengths, *wire.body(indices, encoded, stop - start)])


def _read(message: Bytes, size: int) -> Batch:
    *ids, count, blocks = _PIECE.unpack_from(message.data)
    start = _PIECE.size + blocks
    edges, body = offsets(message[_PIECE.size : start]), message[start:].data
    return wire.read_body(body, *wire.dtypes_of(*ids), Extents([(size,)]), count, edges)
