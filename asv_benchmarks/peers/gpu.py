"""The GPU beside PyTorch's cuBLAS, attention and top-k, against the targets for an H100."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

import numbamm as nmm

from ..suites import gpu as cases
from ..suites.gpu import COPIES, Run
from ..suites.moshi_models import CONFIGS, conversation, random_lm
from .timing import print_table

Row = tuple[str, str, str, str]


class Peer(Protocol):
    def products(self, dtype: str, rows: int, side: int, copies: int) -> float: ...

    def top_k(self, values: Any, k: int, is_sorted: bool) -> float: ...

    def attention(self, tokens: int, length: int) -> float: ...


def seconds(run: Run, wait: Run, least: float = 0.05, rounds: int = 5) -> float:
    """The median over rounds, each of enough calls that waiting for the device doesn't count."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    timed(1)
    calls = int(least / timed(1)) + 1
    return float(np.median([timed(calls) for _ in range(rounds)]))


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch

    def products(self, dtype: str, rows: int, side: int, copies: int) -> float:
        torch, kind = self._torch, getattr(self._torch, dtype)
        x, *matrices = (
            torch.from_numpy(cases.noise(count, side, "float32")).to("cuda", kind)
            for count in (rows, side)
        )
        matrices += [matrices[0].clone() for _ in range(copies - 1)]
        torch.matmul(x, matrices[0].T)  # cuBLAS can't start up during a capture
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for matrix in matrices:
                torch.matmul(x, matrix.T)
        return seconds(graph.replay, torch.cuda.synchronize) / copies

    def top_k(self, values: Any, k: int, is_sorted: bool) -> float:
        torch = self._torch
        tensor = torch.from_numpy(values).cuda()
        return seconds(lambda: torch.topk(tensor, k, sorted=is_sorted), torch.cuda.synchronize)

    def attention(self, tokens: int, length: int) -> float:
        torch, (heads, kv_heads, size) = self._torch, cases.HEADS
        shapes = (heads, tokens), (kv_heads, length), (kv_heads, length)
        qkv = [torch.randn(1, *shape, size, device="cuda", dtype=torch.float16) for shape in shapes]
        attend = torch.nn.functional.scaled_dot_product_attention
        attend(*qkv, is_causal=tokens > 1, enable_gqa=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            attend(*qkv, is_causal=tokens > 1, enable_gqa=True)
        return seconds(graph.replay, torch.cuda.synchronize)


def kernel_rows(
    gpu: nmm.Gpu, peer: Peer, side: int, length: int, timer: Callable[[Run, Run], float] = seconds
) -> Iterator[Row]:
    values = np.random.default_rng(0).standard_normal(length, np.float32)
    with gpu._device as context:
        source, target = context.tensor(values), context.empty(length, np.float32)
    copy = gpu.record(lambda: context.copy_bytes(source, target))
    bandwidth = 2 * values.nbytes / timer(copy, gpu.synchronize)
    yield "copy, counting reads and writes", "", f"{bandwidth / 1e12:.2f} TB/s", ""

    for rows, goal in (1, 3), (16, 2), (512, None):
        theirs = peer.products("float16", rows, side, COPIES)
        for format in "q4_0", "q4_k":
            q = cases.weights(format, side)
            ours = timer(cases.quantized_products(gpu, q, rows, COPIES), gpu.synchronize) / COPIES
            name = f"{format}, {rows} x {side} x {side}"
            yield _row(name, ours, theirs / ours, "cuBLAS float16", goal)
            if rows == 1:
                yield _row(name, ours, q.nbytes / ours / bandwidth, "the copy's bandwidth", 0.7)

    for dtype in "float16", "bfloat16", "float32", "float64":
        for rows in 1, side:
            ours = timer(cases.dense_products(gpu, dtype, rows, side, 2), gpu.synchronize) / 2
            ratio = peer.products(dtype, rows, side, 2) / ours
            goal = 0.6 if (dtype, rows) == ("float16", side) else None
            yield _row(f"{dtype}, {rows} x {side} x {side}", ours, ratio, "cuBLAS", goal)

    k = length // 100
    for is_sorted in False, True:
        ours = timer(cases.selection(gpu, gpu.asarray(values), k, is_sorted), gpu.synchronize)
        name = f"top 1% of {length:,}, {'sorted' if is_sorted else 'unsorted'}"
        yield _row(name, ours, peer.top_k(values, k, is_sorted) / ours, "torch.topk", 3)


def step_rows(
    gpu: nmm.Gpu,
    peer: Peer,
    length: int,
    vocabulary: int,
    timer: Callable[[Run, Run], float] = seconds,
) -> Iterator[Row]:
    """What a language model needs beside its products."""
    for tokens in length, 1:
        ours = timer(cases.attention(gpu, tokens, length), gpu.synchronize)
        name = f"attention, {tokens} of {length} positions"
        yield _row(name, ours, peer.attention(tokens, length) / ours, "torch's SDPA", None)

    logits = np.random.default_rng(0).standard_normal(vocabulary, np.float32)
    ours = timer(cases.selection(gpu, gpu.asarray(logits), 50, True), gpu.synchronize)
    ratio = peer.top_k(logits, 50, True) / ours
    yield _row(f"top 50 of {vocabulary:,}", ours, ratio, "torch.topk", None)

    q, x = gpu.asarray(cases.weights("q4_0", 32)), gpu.asarray(np.ones(32, np.float32))
    taken = timer(lambda: nmm.qmatmul(x, q), gpu.synchronize)
    verdict = f"under 20 µs: {'met' if taken < 20e-6 else 'MISSED'}"
    yield "an eager qmatmul with no work to do", f"{taken * 1e6:,.1f} µs", "", verdict


def moshi_rows(gpu: nmm.Gpu) -> Iterator[Row]:
    step = conversation(random_lm("7b", "q4_k", gpu))
    for cache, steps in ("nearly empty", 0), ("full", CONFIGS["7b"]["context"]):
        for _ in range(steps):
            step()
        taken = seconds(step, gpu.synchronize)
        verdict = f"under 8 ms: {'met' if taken < 8e-3 else 'MISSED'}"
        yield f"Moshi 7B q4_k, a step, cache {cache}", f"{taken * 1e6:,.0f} µs", "", verdict


def _row(name: str, taken: float, ratio: float, peer: str, goal: float | None) -> Row:
    verdict = "" if goal is None else f"{goal}: {'met' if ratio >= goal else 'MISSED'}"
    return name, f"{taken * 1e6:,.1f} µs", f"{ratio:.2f} times {peer}", verdict


_HEADER = "case", "time", "speed", "target"


def report_kernels() -> None:
    tuned = nmm.Gpu(nmm.GpuConfig(graph_optimization=nmm.GraphOptimizationLevel.MAXIMUM))
    print_table(_HEADER, kernel_rows(tuned, Torch(), cases.SIDE, 1 << 28))


def report_models() -> None:
    print_table(_HEADER, step_rows(nmm.Gpu(), Torch(), 4096, 128_000))
    print_table(_HEADER, moshi_rows(nmm.Gpu()))


def report() -> None:
    if not nmm.gpu_available():
        print("There is no GPU to time.")
        return
    report_kernels()
    report_models()
