"""The step of radix selection: count the keys by one byte, and find the k-th best key's."""

import numpy as np

from ..simt import (
    Pointer,
    Value,
    barrier,
    loop,
    minimum,
    shared,
    thread_index,
    when,
)
from .keys import Keys
from .scans import block_scan

BINS = 256
LOADS = 8  # in flight for each thread


def bin_of(key: Value, shift: Value) -> Value:
    """The best keys have the lowest bin."""
    return ~(key >> shift).to(np.int32) & BINS - 1


def count_bins(
    values: Pointer, length: Value, keys: Keys, prefix: Value, level: Value, threads: int
) -> Value:
    """Of the keys that begin with `prefix`, how many have this thread's bin at `level`."""
    bins, thread, shift = shared(np.uint32, BINS), thread_index(), keys.shift(level)
    with when(thread < BINS):
        bins[thread] = 0
    barrier()
    for start in loop(length, start=thread, step=threads * LOADS):
        places = [start + threads * step for step in range(LOADS)]
        loaded = [values[minimum(place, length - 1)] for place in places]
        for place, key in zip(places, map(keys, loaded), strict=True):
            with when((place < length) & ((key ^ prefix) >> shift < BINS)):
                (bins + bin_of(key, shift)).atomic("add", 1)
    barrier()
    return (bins + thread).load_if(thread < BINS)


def choose_bin(
    count: Value, keys: Keys, prefix: Value, need: Value, level: Value, threads: int
) -> tuple[Value, Value, Value]:
    """Find the bin with the `need`-th key: its prefix, how many of it are needed, and its count."""
    chosen = shared(count.dtype, 3)
    before, _ = block_scan(count, threads)
    with when((before < need) & (need <= before + count)):
        chosen[0], chosen[1], chosen[2] = BINS - 1 - thread_index(), need - before, count
    barrier()
    return prefix | chosen[0].to(keys.dtype) << keys.shift(level), chosen[1], chosen[2]
