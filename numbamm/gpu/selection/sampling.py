"""Choices that follow a softmax: drawing a token, and picking a token's experts."""

from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np

from ..._arrays import FLOAT32
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import LOG2_E, WARP, Floats, Int32, Int64s, Pointer, Value, Var
from ..tensor import Tensor
from .digits import LOADS, find_threshold
from .keys import Keys, key_rule
from .scans import block_scan

_THREADS = 512
_WHOLE = 2.0**30  # what a row's integer weights add up to, but for rounding


def sample(
    context: Context, rows: int, vocabulary: int, logits: Tensor, settings: Tensor, tokens: Tensor
) -> None:
    context.launch(_sample(), rows, logits, settings, tokens, vocabulary)


def route(
    context: Context,
    rows: int,
    experts: int,
    k: int,
    normalise: bool,
    logits: Tensor,
    indices: Tensor,
    weights: Tensor,
) -> None:
    context.launch(_route(), rows, logits, indices, weights, experts, k, normalise)


def _keys(nan_first: bool) -> Keys:
    return Keys(simt.constant(key_rule(FLOAT32, "largest", nan_first), np.int64), 4)


def _ranked(key: Value, index: Value) -> Value:
    """One number, which is largest for the best key and then for the lowest index."""
    return key.to(np.uint64) << 32 | (~index).view(np.uint32).to(np.uint64)


def _index_of(ranked: Value) -> Value:
    return ~ranked.to(np.int32)


@kernel({(): "ATOMS MUFU.EX2 DMUL"})
def _sample() -> Program:
    """A block draws one row's token, from those that top-k and then top-p keep, in index order.

    Probabilities become integers, so that sums are the same in any order. What is kept is always
    the keys above a threshold and the first few that tie with it, found by radix selection.
    """

    def body(
        logits: Floats, settings: Annotated[Pointer, np.float64], tokens: Int64s, length: Int32
    ) -> None:
        row, thread, keys = simt.block_index().to(np.int64), simt.thread_index(), _keys(True)
        words = logits.cast(np.uint32).read_only() + row * length.to(np.int64)
        own = settings + 4 * row
        temperature, k, top_p, uniform = (own[place] for place in range(4))

        def elements() -> Iterator[tuple[Value, Value]]:
            for start in simt.loop(length, start=thread, step=_THREADS * LOADS):
                places = [start + _THREADS * step for step in range(LOADS)]
                loaded = [words[simt.minimum(place, length - 1)] for place in places]
                for place, bits in zip(places, loaded, strict=True):
                    with simt.when(place < length):
                        yield place, bits

        def total(term: Callable[[Value], Value], zero: Value) -> Value:
            partial = Var(zero)
            for _, bits in elements():
                partial.value += term(bits)
            return simt.block_reduce(partial.value)

        best = Var(simt.constant(0, np.uint64))
        for place, bits in elements():
            best.value = simt.maximum(best.value, _ranked(keys(bits), place))
        first = _index_of(simt.block_reduce(best.value, simt.maximum))
        peak = words[first].view(np.float32)
        is_finite = abs(peak) < np.inf
        with simt.when((thread == 0) & ~is_finite):
            tokens[row], own[3] = 0, np.nan
        with simt.when((thread == 0) & is_finite & (temperature == 0)):
            tokens[row] = first
        simt.return_if(~is_finite | (temperature == 0))

        sharpness = LOG2_E * simt.fast_reciprocal(temperature.to(np.float32))

        def odds(bits: Value) -> Value:
            gap = bits.view(np.float32) - peak
            return simt.where(gap == 0, 1, simt.fmax(simt.fast_exp2(gap * sharpness), 0))

        unit = _WHOLE * simt.fast_reciprocal(total(odds, simt.constant(0, np.float32)))

        def weight(bits: Value) -> Value:
            return simt.round_to_int(odds(bits) * unit)

        threshold, ties = Var(simt.constant(0, np.uint32)), Var(simt.constant(0, np.int32))
        with simt.when(k.to(np.int32) < length):
            one = simt.constant(1, np.int32)
            found = find_threshold(words, length, keys, k.to(np.int32), _THREADS, lambda _: one)
            threshold.value, ties.value = found

        def masses() -> tuple[Value, Value]:
            """Of the keys above the threshold, and of one tie."""
            above, tied = Var(simt.constant(0, np.int32)), Var(simt.constant(0, np.int32))
            for _, bits in elements():
                key, mass = keys(bits), weight(bits)
                above.value += simt.where(key > threshold.value, mass, 0)
                tied.value = simt.where(key == threshold.value, mass, tied.value)
            return simt.block_reduce(above.value), simt.block_reduce(tied.value, simt.maximum)

        def share(part: Value, mass: Value) -> Value:
            return (part * mass.to(np.float64)).to(np.int32)

        above, tied = map(Var, masses())
        with simt.when(top_p < 1):
            kept = above.value + ties.value * tied.value
            needed = kept - simt.minimum(share(1 - top_p, kept), kept - 1)
            threshold.value, rest = find_threshold(words, length, keys, needed, _THREADS, weight)
            above.value, tied.value = masses()
            ties.value = (rest - 1) // simt.maximum(tied.value, 1) + 1
        kept = above.value + ties.value * tied.value
        target = simt.minimum(share(uniform, kept), kept - 1)

        def mass_of(counts: Value) -> Value:
            """From the ties in the high half, and the other weights in the low half."""
            return (
                counts.to(np.int32) + simt.minimum((counts >> 32).to("i4"), ties.value) * tied.value
            )

        passed = Var(simt.constant(0, np.int64))
        for start in simt.loop(length, step=_THREADS * LOADS):
            places = [start + thread * LOADS + step for step in range(LOADS)]
            terms = []
            for place in places:
                bits = words[simt.minimum(place, length - 1)]
                term = simt.where(keys(bits) > threshold.value, weight(bits), 0).to(np.int64)
                term = simt.where(keys(bits) == threshold.value, 1 << 32, term)
                terms.append(simt.where(place < length, term, 0))
            before, through = block_scan(sum(terms[1:], terms[0]), _THREADS)
            before += passed.value
            for place, term in zip(places, terms, strict=True):
                with simt.when((mass_of(before) <= target) & (target < mass_of(before + term))):
                    tokens[row] = place
                before += term
            passed.value += through
            simt.barrier()

    return Program(body, _THREADS)


@kernel({(): "SHFL MUFU.EX2"})
def _route() -> Program:
    """A warp takes a row of logits, and finds its best expert, the best below that, and so on."""

    def body(
        logits: Floats, indices: Int64s, weights: Floats, experts: Int32, k: Int32, normalise: Int32
    ) -> None:
        row, lane, keys = simt.block_index().to(np.int64), simt.lane_index(), _keys(False)
        scores = logits.read_only() + row * experts.to(np.int64)
        indices, weights = (array + row * k.to(np.int64) for array in (indices, weights))

        def ranked(expert: Value) -> Value:
            return _ranked(keys(scores[expert].view(np.uint32)), expert)

        last, peak = Var(simt.constant(-1, np.uint64)), Var(simt.constant(0, np.float32))
        for place in simt.loop(k):
            best = Var(simt.constant(0, np.uint64))
            for expert in simt.loop(experts, start=lane, step=WARP):
                rank = ranked(expert)
                best.value = simt.maximum(best.value, simt.where(rank < last.value, rank, 0))
            last.value = simt.warp_reduce(best.value, simt.maximum)
            peak.value = simt.where(place == 0, scores[_index_of(last.value)], peak.value)
            with simt.when(lane == place & WARP - 1):
                indices[place] = _index_of(last.value)

        def odds(expert: Value) -> Value:
            return simt.fast_exp2((scores[expert] - peak.value) * LOG2_E)

        total = Var(simt.constant(0, np.float32))
        for expert in simt.loop(experts, start=lane, step=WARP):
            counts = (normalise == 0) | (ranked(expert) >= last.value)
            total.value += odds(expert) * counts.to(np.float32)
        inverse = simt.fast_reciprocal(simt.warp_reduce(total.value))
        for place in simt.loop(k, start=lane, step=WARP):
            weights[place] = odds(indices[place]) * inverse

    return Program(body, WARP)
