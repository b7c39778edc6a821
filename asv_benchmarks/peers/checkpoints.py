"""Checkpoints' formats beside GGUF's for each byte read, and nf4 beside bitsandbytes."""

import functools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.formats.families import NF4_LEVELS

from .timing import multiply_each, print_table, race

SIZE = 4096  # of the square matrices
ROWS = 1, 8, 256
_BEYOND_CACHE = 150e6  # bytes of weights that products of a few rows rotate through

Stored = tuple[dict[str, Any], dict[str, NDArray[Any]]]  # a config, and a layer's tensors


def _random(dtype: Any, *shape: int) -> NDArray[Any]:
    """Bytes below 0x70, which are valid as any codes, zero points and 8-bit floats."""
    data = np.random.default_rng(0).integers(0, 0x70, (*shape, np.dtype(dtype).itemsize), np.uint8)
    return data.view(dtype).reshape(shape)


def _scales(*shape: int, dtype: Any = np.float16) -> NDArray[Any]:
    return np.full(shape, 0.01, dtype)


def _gptq(*, symmetric: bool = False, act_order: bool = False) -> Stored:
    zeros, groups = _random(np.int32, SIZE // 128, SIZE // 8), np.arange(SIZE) // 128
    if symmetric:
        zeros.view(np.uint8)[:] = 0x88
    if act_order:
        np.random.default_rng(0).shuffle(groups)
    return {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 128}, {
        "qweight": _random(np.int32, SIZE // 8, SIZE),
        "qzeros": zeros,
        "scales": _scales(SIZE // 128, SIZE),
        "g_idx": groups,
    }


def _awq() -> Stored:
    return {"quant_method": "awq", "bits": 4, "group_size": 128}, {
        "qweight": _random(np.int32, SIZE, SIZE // 8),
        "qzeros": _random(np.int32, SIZE // 128, SIZE // 8),
        "scales": _scales(SIZE // 128, SIZE),
    }


def _affine() -> Stored:
    scales = _scales(SIZE, SIZE // 64, dtype=ml_dtypes.bfloat16)
    tensors = {"weight": _random(np.uint32, SIZE, SIZE // 8), "scales": scales, "biases": -scales}
    return {"bits": 4, "group_size": 64}, tensors


def _hqq() -> Stored:
    groups = SIZE * SIZE // 64
    return {"quant_method": "hqq"}, {
        "W_q": _random(np.uint8, groups // 2, 64),
        "scale": _scales(groups, 1),
        "zero": _scales(groups, 1),
        "shape": np.array([SIZE, SIZE]),
        "packing": np.frombuffer(b"4bit_u8", np.uint8),
        "nbits": np.array(4),
        "axis": np.array(1),
    }


def _nf4() -> Stored:
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [SIZE, SIZE]}).encode()
    return {"quant_method": "bitsandbytes"}, {
        "weight": _random(np.uint8, SIZE * SIZE // 2, 1),
        "weight.absmax": _scales(SIZE * SIZE // 64, dtype=np.float32),
        "weight.quant_map": np.array(NF4_LEVELS, np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
    }


def _nvfp4() -> Stored:
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, {
        "weight": _random(np.uint8, SIZE, SIZE // 2),
        "weight_scale": _random(np.uint8, SIZE, SIZE // 16),
        "weight_scale_2": _scales(dtype=np.float32),
    }


def _mxfp4() -> Stored:
    scales = np.full((SIZE, SIZE // 32), 120, np.uint8)
    return {}, {"weight.blocks": _random(np.uint8, SIZE, SIZE // 32, 16), "weight.scales": scales}


def _fp8() -> Stored:
    return {"quant_method": "fp8", "weight_block_size": [128, 128]}, {
        "weight": _random(ml_dtypes.float8_e4m3fn, SIZE, SIZE),
        "weight_scale_inv": _scales(SIZE // 128, SIZE // 128, dtype=np.float32),
    }


# Each checkpoint, and the GGUF format that it is held against.
CHECKPOINTS: dict[str, tuple[Callable[[], Stored], str]] = {
    "GPTQ, symmetric": (functools.partial(_gptq, symmetric=True), "q4_0"),
    "GPTQ, act-order": (functools.partial(_gptq, act_order=True), "q4_0"),
    "AWQ": (_awq, "q4_0"),
    "MLX affine": (_affine, "q4_0"),
    "HQQ": (_hqq, "q4_0"),
    "NF4": (_nf4, "iq4_nl"),
    "MXFP4": (_mxfp4, "iq4_nl"),
    "NVFP4": (_nvfp4, "iq4_nl"),
    "FP8": (_fp8, "q8_0"),
}


def write_checkpoint(folder: Path, name: str) -> None:
    """A model of one layer, `layer.weight`."""
    config, tensors = CHECKPOINTS[name][0]()
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file({f"layer.{k}": v for k, v in tensors.items()}, folder / "model.safetensors")


def _copies(make: Callable[[], Any]) -> list[Any]:
    first = make()
    return [first, *(make() for _ in range(int(_BEYOND_CACHE // first.nbytes)))]


@functools.lru_cache(1)
def _quantized(format: str) -> list[Any]:
    sample = nmm.quantize(np.random.default_rng(0).standard_normal((32, SIZE)), format)
    return _copies(lambda: sample[np.arange(SIZE) % 32])


def _inputs(rows: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((rows, SIZE), np.float32)


def _products(x: Any, weights: list[Any], exact: bool = False) -> Callable[[], Any]:
    return functools.partial(multiply_each, x, weights, exact)


def _beside_gguf(name: str) -> Iterator[str]:
    baseline = CHECKPOINTS[name][1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_checkpoint(Path(folder), name)
        ours, firsts = _copies(lambda: nmm.load(folder)["layer.weight"]), []
        for q in ours:
            start = time.perf_counter()
            nmm.qmatmul(_inputs(1), q)
            firsts.append(time.perf_counter() - start)
    yield from (name, f"{8 * ours[0].nbytes / ours[0].size:.2f}", baseline)
    for rows in ROWS:
        count = None if rows <= 8 else 1
        sets = {"ours": ours[:count], "gguf": _quantized(baseline)[:count]}
        calls = {key: _products(_inputs(rows), qs) for key, qs in sets.items()}
        times = race(calls, seconds=0.05)
        rate = {key: sum(q.nbytes for q in qs) / times[key] for key, qs in sets.items()}
        in_bytes = f" ({rate['ours'] / 1e9:.0f} GB/s)" if rows == 1 else ""
        yield f"{rate['ours'] / rate['gguf']:.2f}{in_bytes}"
    yield f"{1e3 * min(firsts):.0f}"


def _beside_bitsandbytes() -> Iterator[list[str]]:
    import bitsandbytes
    import torch

    torch.set_num_threads(nmm.get_num_threads())
    dense = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    ours = _quantized("nf4")

    def layer_in(dtype: Any) -> Any:
        layer = bitsandbytes.nn.Linear4bit(
            SIZE, SIZE, False, dtype, compress_statistics=False, quant_type="nf4"
        )
        layer.load_state_dict({"weight": torch.from_numpy(dense).to(dtype)})
        return layer.to("cpu").eval()

    # It is given one matrix, which may stay in the cache, and the faster of two dtypes.
    layers = {dtype: layer_in(dtype) for dtype in (torch.float32, torch.bfloat16)}
    for rows in ROWS:
        x, weights = _inputs(rows), ours if rows <= 8 else ours[:1]
        calls: dict[str, Callable[[], object]] = {
            str(dtype): functools.partial(layer, torch.from_numpy(x).to(dtype))
            for dtype, layer in layers.items()
        }
        calls["rounded"] = _products(x, weights)
        calls["exact"] = _products(x, weights, exact=True)
        calls["rounded"](), calls["exact"]()  # two rounds are too few to hide compiling
        with torch.inference_mode():
            times = race(calls, rounds=2, seconds=0.05)
        mine = [times.pop(key) / len(weights) for key in ("rounded", "exact")]
        theirs = min(times.values())
        cells = (f"{1e3 * seconds:.2f} (**{theirs / seconds:.1f}x**)" for seconds in mine)
        yield [str(rows), f"{1e3 * theirs:.1f}", *cells]


def report() -> None:
    header = "checkpoint", "bits", "beside", "1 row", "8 rows", "256 rows", "first use (ms)"
    print_table(header, ([*_beside_gguf(name)] for name in CHECKPOINTS))
    header_nf4 = "rows", "bitsandbytes (ms)", "numbamm (ms)", "with `exact=True` (ms)"
    try:
        print_table(header_nf4, list(_beside_bitsandbytes()))
    except ImportError as error:
        print(f"No table beside bitsandbytes: {error}")
