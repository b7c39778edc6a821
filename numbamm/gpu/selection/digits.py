"""The step of radix selection: count the keys by one byte, and find the k-th best key's."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from .. import simt
from ..simt import Pointer, Value, Var
from .keys import Keys
from .scans import block_scan

Weight: TypeAlias = Callable[[Value], Value]  # how many times an element's bits count, in int32

BINS = 256
LOADS = 8  # in flight for each thread


def bin_of(key: Value, shift: Value) -> Value:
    """The best keys have the lowest bin."""
    return ~(key >> shift).to(np.int32) & BINS - 1


def count_bins(
    values: Pointer,
    length: Value,
    keys: Keys,
    prefix: Value,
    level: Value,
    threads: int,
    weight: Weight | None = None,
) -> Value:
    """Of the keys that begin with `prefix`, how many have this thread's bin at `level`."""
    bins, thread, shift = simt.shared(np.uint32, BINS), simt.thread_index(), keys.shift(level)
    with simt.when(thread < BINS):
        bins[thread] = 0
    simt.barrier()
    for start in simt.loop(length, start=thread, step=threads * LOADS):
        places = [start + threads * step for step in range(LOADS)]
        loaded = [values[simt.minimum(place, length - 1)] for place in places]
        for place, bits in zip(places, loaded, strict=True):
            key, count = keys(bits), weight(bits) if weight else simt.constant(1, np.int32)
            with simt.when((place < length) & ((key ^ prefix) >> shift < BINS) & (count != 0)):
                (bins + bin_of(key, shift)).atomic("add", count)
    simt.barrier()
    return (bins + thread).load_if(thread < BINS)


def choose_bin(
    count: Value, keys: Keys, prefix: Value, need: Value, level: Value, threads: int
) -> tuple[Value, Value, Value]:
    """Find the bin with the `need`-th key: its prefix, how many of it are needed, and its count."""
    chosen = simt.shared(count.dtype, 3)
    before, _ = block_scan(count, threads)
    with simt.when((before < need) & (need <= before + count)):
        chosen[0], chosen[1], chosen[2] = BINS - 1 - simt.thread_index(), need - before, count
    simt.barrier()
    return prefix | chosen[0].to(keys.dtype) << keys.shift(level), chosen[1], chosen[2]


def find_threshold(
    values: Pointer, length: Value, keys: Keys, k: Value, threads: int, weight: Weight | None = None
) -> tuple[Value, Value]:
    """A key, and a count: the top k are those above it, and at most so many that equal it.

    With weights the key is an element's, and the count is just what its ties must make up.
    """
    prefix, need, level = Var(simt.constant(0, keys.dtype)), Var(k), Var(simt.constant(0, np.int32))
    for _ in simt.loop_while(lambda: level.value < keys.size):
        count = count_bins(values, length, keys, prefix.value, level.value, threads, weight)
        prefix.value, need.value, count = choose_bin(
            count.to(np.int32), keys, prefix.value, need.value, level.value, threads
        )
        level.value += (
            1 if weight else simt.where(count == need.value, keys.size, simt.constant(1, np.int32))
        )
    return prefix.value, need.value
