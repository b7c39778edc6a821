"""Inputs for quantized tests, and the right answers from code that is not ours."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

import numbamm as nmm
from numbamm.formats.table import LAYOUTS

FIXTURES = Path(__file__).parent / "fixtures"
GGUF_FORMATS = [name for name, format in nmm.FORMATS.items() if format.in_gguf]
MAIN_FORMATS = ["q4_0", "q4_k", "q6_k", "q8_0"]
FLOAT_DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
# The `gguf` package can't decode these. Our NumPy decoder stands in, held to ggml's C by a fixture.
BEYOND_GGUF_PACKAGE = ["q8_k", "q1_0", "q2_0"]


def decode(blocks, name):
    with np.errstate(all="ignore"):
        if name in BEYOND_GGUF_PACKAGE:
            return LAYOUTS[name].decode(blocks)
        if name == "q8_1":  # q8_0, with a sum after the scale
            blocks, name = (
                np.delete(blocks.reshape(-1, 36), [2, 3], 1).reshape(len(blocks), -1),
                "q8_0",
            )
        return gguf.quants.dequantize(
            np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[name.upper()]
        )


def random_blocks(name, rows, columns, rng):
    """Any bytes at all, NaN and infinite scales among them."""
    format = nmm.FORMATS[name]
    count = -(-columns // format.block_size)
    return rng.integers(0, 256, (rows, count * format.block_bytes), np.uint8)


def random_array(name, rows, columns, rng):
    """A QuantizedArray of random bytes with weights of ordinary size, and its float64 values."""
    format = nmm.FORMATS[name]
    pool = random_blocks(name, 4000, format.block_size, rng)
    peaks = np.nan_to_num(abs(decode(pool, name)).max(axis=1), nan=0)
    # Blocks of like size, so that the error is an average over many of them.
    middle = np.median(peaks[(peaks > 1e-3) & (peaks < 1e3)])
    pool = pool[(peaks > middle / 3) & (peaks < middle * 3)]
    count = -(-columns // format.block_size)
    blocks = pool[rng.integers(len(pool), size=rows * count)].reshape(rows, -1)
    q = nmm.QuantizedArray.from_blocks(blocks, name, shape=(rows, columns))
    return q, decode(blocks, name)[:, :columns].astype(np.float64)


def sample_weights():
    """Heavy-tailed rows of unlike scale, as trained weights are, and an importance for them."""
    rng = np.random.RandomState(0)  # its stream never changes, and a fixture depends on it
    weights = rng.standard_t(6, (48, 1024)) * rng.lognormal(-3, 0.5, (48, 1))
    return weights.astype(np.float32), rng.lognormal(0, 1.5, 1024).astype(np.float32)


def weighted_error(decoded, weights, importance):
    return np.sqrt((importance * (decoded - weights) ** 2).sum() / (importance * weights**2).sum())


def nmse(result, reference):
    return np.square(result.astype(np.float64) - reference).sum() / np.square(reference).sum()
