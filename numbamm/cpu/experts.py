"""Mixtures of experts: routing tokens, multiplying each by its experts, and mixing the results."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .copies import share_rows
from .kernel import Task, kernel
from .plan import POOL, Plan, Workspace, arguments
from .scheduler import FIRST_ARGUMENT, NULL, SCRATCH, WORK, new_bases, run_plan, words_at
from .scheduler import POOL as POOL_BASE
from .simd import Bytes, Floats, Int64s, as_address, tile
from .transformer.vectors import exp

# The numbers of rows for which an expert's product is planned. Others are sums of these.
_BATCHES = np.array([*range(1, 33), 64, 128, 256])
_exp = tile(exp)


class Stack:
    """Experts' matrices by number. `product(matrix, rows)` gives a plan of (x, bias, out).

    Plans of experts of one format differ only in the arrays that they are given, so a table holds
    each expert's kind and those arrays' addresses.
    """

    def __init__(
        self, matrices: Mapping[int, Any], count: int, product: Callable[[Any, int], Plan]
    ) -> None:
        self.shape = next(iter(matrices.values())).shape
        self._plans = {expert: product(matrix, 1) for expert, matrix in matrices.items()}
        self._product = product
        kinds: dict[bytes, tuple[int, Any]] = {}
        most = max(len(plan.given_arrays) for plan in self._plans.values())
        self.table = np.zeros((count, 2 + most), np.int64)
        for expert, plan in self._plans.items():
            kind, _ = kinds.setdefault(plan.words, (len(kinds), matrices[expert]))
            addresses = [0 if array is None else array.ctypes.data for array in plan.given_arrays]
            self.table[expert, : 2 + len(addresses)] = kind, len(addresses), *addresses
        self._examples = [matrix for _, matrix in kinds.values()]

    def products(self, batches: NDArray[np.int64]) -> list[Plan]:
        """For each kind of expert, a plan for each number of rows."""
        return [self._product(each, rows) for each in self._examples for rows in batches.tolist()]


def plan_experts(experts: Stack, rows: int, share: int, most: int, itemsize: int) -> Plan:
    """`Device.experts`. A product takes up to `most` rows at a time."""
    (width, columns), (count, pitch) = experts.shape, experts.table.shape
    batches = _BATCHES[: np.searchsorted(_BATCHES, most, "right")]
    products, work = experts.products(batches), Workspace()
    starts = np.cumsum([0, *(len(plan.words) for plan in products)])
    words = np.frombuffer(b"".join(plan.words for plan in products), np.uint8)
    sizes = columns * itemsize, width * itemsize
    rooms = 8 * (count + 1), 8 * rows, *(int(batches[-1]) * size for size in sizes)
    spare = [*map(work.take, (*rooms, max(plan.work_bytes for plan in products)))]
    arrays = *arguments(4), POOL, experts.table, batches, starts, words, *spare
    job = _multiply().job(1, *arrays, count, pitch, len(batches), rows, share, width, *sizes)
    return Plan([job._replace(keeps=(experts, products))], work.nbytes)


@functools.lru_cache(256)
def plan_routing(rows: int, experts: int, k: int, normalise: bool) -> Plan:
    tasks, step = share_rows(rows, experts * k)
    return _route().plan(tasks, experts, k, normalise, rows, step)


@functools.lru_cache(256)
def plan_mixing(rows: int, k: int, width: int) -> Plan:
    tasks, step = share_rows(rows, k * width)
    return _mix().plan(tasks, k, width, rows, step)


@njit
def _copy_bytes(source: Bytes, out: Bytes, count: int) -> None:
    for i in range(count):
        out[i] = source[i]


@kernel
def _multiply() -> Task:
    """Sorts slots by expert, and runs each one's product across the pool, on a copy of its rows."""

    @njit
    def task(
        _index: int,
        scratch: Bytes,
        x: Bytes,
        indices: Int64s,
        bias: Bytes,
        out: Bytes,
        pool: Bytes,
        table: Int64s,
        batches: Int64s,
        starts: Int64s,
        words: Bytes,
        ends: Int64s,
        slots: Int64s,
        gathered: Bytes,
        results: Bytes,
        work: Bytes,
        count: int,
        pitch: int,
        choices: int,
        rows: int,
        share: int,
        width: int,
        x_bytes: int,
        out_bytes: int,
    ) -> None:
        for expert in range(count + 1):
            ends[expert] = 0
        for slot in range(rows):
            ends[indices[slot] + 1] += 1
        for expert in range(count):
            ends[expert + 1] += ends[expert]
        for slot in range(rows):
            slots[ends[indices[slot]]] = slot
            ends[indices[slot]] += 1

        bases, done = new_bases(), 0
        bases[NULL], bases[POOL_BASE] = 0, as_address(pool)
        bases[SCRATCH], bases[WORK] = as_address(scratch), as_address(work)
        while done < rows:
            expert, choice = indices[slots[done]], choices - 1
            while batches[choice] > ends[expert] - done:
                choice -= 1
            entry, batch = table + expert * pitch, batches[choice]
            for place in range(entry[1]):
                bases[FIRST_ARGUMENT + place] = entry[2 + place]
            rest = bases + FIRST_ARGUMENT + entry[1]
            rest[0], rest[2] = as_address(gathered), as_address(results)
            rest[1] = as_address(bias + 8 * expert * width) if as_address(bias) else 0
            for row in range(batch):
                _copy_bytes(
                    x + slots[done + row] // share * x_bytes, gathered + row * x_bytes, x_bytes
                )
            run_plan(words_at(as_address(words + starts[entry[0] * choices + choice])), bases)
            for row in range(batch):
                _copy_bytes(
                    results + row * out_bytes, out + slots[done + row] * out_bytes, out_bytes
                )
            done += batch

    return task


@kernel
def _route() -> Task:
    """The k largest of each row's softmax, by insertion into a sorted list."""

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        logits: Floats,
        indices: Int64s,
        weights: Floats,
        experts: int,
        k: int,
        normalise: int,
        rows: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            scores, best, shares = logits + row * experts, indices + row * k, weights + row * k
            for expert in range(experts):
                place = min(expert, k)
                while place and scores[expert] > scores[best[place - 1]]:
                    if place < k:
                        best[place] = best[place - 1]
                    place -= 1
                if place < k:
                    best[place] = expert
            peak, mass = scores[best[0]], np.float32(0)
            for place in range(k if normalise else experts):
                mass += _exp(scores[best[place] if normalise else place] - peak)
            for place in range(k):
                shares[place] = _exp(scores[best[place]] - peak) / mass

    return task


@kernel
def _mix() -> Task:
    """Adds each token's k weighted rows to its row of `out`, in order."""

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Floats,
        weights: Floats,
        out: Floats,
        k: int,
        width: int,
        rows: int,
        step: int,
    ) -> None:
        for slot in range(index * step * k, min((index + 1) * step, rows) * k):
            part, total, weight = x + slot * width, out + slot // k * width, weights[slot]
            for i in range(width):
                total[i] += weight * part[i]

    return task
