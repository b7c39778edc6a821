"""The GPU's kernels, replayed as graphs over more weights than its L2 cache holds."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

import numbamm as nmm
from numbamm.device.protocol import Step

from .moshi_models import conversation, random_lm

Run: TypeAlias = Callable[[], object]
SIDE, COPIES = 8192, 8
HEADS = 32, 8, 128  # of queries, of keys and values, and their size: Llama 3 8B's
_DISTINCT_ROWS = 257  # repeated down each matrix, which costs a product no less


def noise(rows: int, columns: int, dtype: str) -> Any:
    distinct = np.random.default_rng(0).normal(size=(min(rows, _DISTINCT_ROWS), columns))
    distinct = distinct.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    return distinct[np.arange(rows) % _DISTINCT_ROWS]


def weights(format: str, side: int) -> nmm.QuantizedArray:
    distinct = nmm.quantize(noise(_DISTINCT_ROWS, side, "float32") * side**-0.5, format)
    return distinct[np.arange(side) % _DISTINCT_ROWS]


def quantized_products(gpu: nmm.Gpu, q: nmm.QuantizedArray, rows: int, copies: int) -> Run:
    x = gpu.asarray(noise(rows, q.shape[1], "float16"))
    matrices = [gpu.asarray(q) for _ in range(copies)]
    return gpu.record(lambda: [nmm.qmatmul(x, matrix) for matrix in matrices])


def dense_products(gpu: nmm.Gpu, dtype: str, rows: int, side: int, copies: int) -> Run:
    x, w = gpu.asarray(noise(rows, side, dtype)), noise(side, side, dtype)
    matrices, wide = [gpu.asarray(w) for _ in range(copies)], np.int32 if dtype == "int8" else None
    with gpu:
        nmm.matmul(x, matrices[0].T, dtype=wide)  # tiles are not tuned while recording
    return gpu.record(lambda: [nmm.matmul(x, matrix.T, dtype=wide) for matrix in matrices])


def selection(gpu: nmm.Gpu, values: Any, k: int, is_sorted: bool) -> Run:
    def run() -> None:
        with gpu:
            nmm.top_k(values, k, sorted=is_sorted)

    return run


def attention(gpu: nmm.Gpu, tokens: int, length: int) -> Run:
    """The last `tokens` of `length` positions, over a float16 cache."""
    (heads, kv_heads, size), half = HEADS, np.dtype(np.float16)
    with gpu._device as device:
        rings = device.rings(1, kv_heads, size, length, half, length)
        x = device.put(noise(length, (heads + 2 * kv_heads) * size, "float32"), np.float32)
        qkv = [x[:, first * size :] for first in (0, heads, heads + kv_heads)]

        def step(count: int) -> Step:
            options: dict[str, Any] = {"pitches": (x.shape[1],) * 3, "scale": size**-0.5}
            plan = device.attention(1, count, *HEADS, half, longest=length, **options)
            places = device.put(np.append(rings.table, length - count), np.int64)
            return Step(plan, (*qkv, None, None, None, places, device.zeros((count, heads, size))))

        if tokens < length:
            device.program([step(length)])()
        run = device.program([step(tokens)])
    return lambda: (run(), rings)  # a program has only its rings' addresses


class _OnGpu:
    timeout = 600

    def prepare(self, build: Callable[[nmm.Gpu], Run]) -> None:
        if not nmm.gpu_available():
            raise NotImplementedError("no GPU")  # asv skips the benchmark
        self.gpu = nmm.Gpu()
        self.run = build(self.gpu)
        self.time_run()

    def time_run(self, *_: object) -> None:
        self.run()
        self.gpu.synchronize()


class Quantized(_OnGpu):
    params = ["q4_0", "q4_k", "q6_k", "q8_0", "nf4"], [1, 16, 512]
    param_names = "format", "rows"

    def setup(self, format: str, rows: int) -> None:
        self.prepare(lambda gpu: quantized_products(gpu, weights(format, SIDE), rows, COPIES))


class Dense(_OnGpu):
    params = ["float16", "bfloat16", "int8", "float32", "float64"], [1, 16, SIDE]
    param_names = "dtype", "rows"

    def setup(self, dtype: str, rows: int) -> None:
        self.prepare(functools.partial(dense_products, dtype=dtype, rows=rows, side=SIDE, copies=2))


class TopK(_OnGpu):
    params = [20, 28], [False, True]
    param_names = "log2_length", "sorted"

    def setup(self, log2_length: int, is_sorted: bool) -> None:
        draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        values = draw(1 << log2_length)
        self.prepare(lambda gpu: selection(gpu, gpu.asarray(values), values.size // 100, is_sorted))


class Attention(_OnGpu):
    params = ([1, 4096],)
    param_names = ("tokens",)

    def setup(self, tokens: int) -> None:
        self.prepare(lambda gpu: attention(gpu, tokens, 4096))


class MoshiStep(_OnGpu):
    def setup(self) -> None:
        self.prepare(lambda gpu: conversation(random_lm("7b", "q4_k", gpu)))
