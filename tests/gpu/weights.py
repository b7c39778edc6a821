"""Random quantized arrays, with their values by the NumPy decoder.

The CPU's tests hold that decoder to each format's maker. Nothing here imports `gguf`, which a
machine with a GPU may lack.
"""

import os
from importlib.util import find_spec

import numpy as np

import numbamm as nmm
from numbamm.formats.families import FAMILIES, variant
from numbamm.formats.table import LAYOUTS

Q4_0, Q4_K = LAYOUTS["q4_0"], LAYOUTS["q4_k"]
# One or two of each kind of description: offsets, small groups, levels, grids and floats.
_SOME = [
    *(LAYOUTS[name] for name in ("q4_0", "q4_k", "q6_k", "q8_0", "nvfp4", "iq2_xs")),
    *map(variant, ("gptq", "nf4", "fp8")),
    variant("hqq", bits=3, span=8),
]
_ALL = [
    *LAYOUTS.values(),
    *map(variant, FAMILIES),
    variant("gptq", bits=3, span=32, scale="bfloat16"),
    variant("gptq", bits=8, span=16),
    variant("affine", bits=6, span=128, scale="float32"),
    variant("nf4", span=128, straddles=True),
]
_EVERY_FORMAT = os.environ.get("NUMBAMM_TEST_EVERY_FORMAT")
FORMATS = [
    layout
    for layout in dict.fromkeys(_SOME + _ALL if _EVERY_FORMAT else _SOME)
    if find_spec("gguf") or not layout.from_grid  # it holds the grids
]


def from_blocks(layout, blocks, columns, order=None):
    """The array, and its values in float64."""
    q = nmm.QuantizedArray._of_blocks("test", layout, blocks, (len(blocks), columns), None, order)
    with np.errstate(all="ignore"):
        weights = layout.decode(blocks)[:, :columns].astype(np.float64)
    return q, weights if order is None else weights[:, np.argsort(order)]


def random_array(layout, rows, columns, rng, order=None):
    """Random bytes, in blocks of like size so that an error is an average over many of them."""
    pool = rng.integers(0, 256, (1000, layout.block_bytes), np.uint8)
    records = pool.view(layout.fields)
    for name in layout.fields.names:
        if layout.fields[name].kind != "u" and not layout.fields[name].shape:
            records[name] = rng.normal(0, 0.02, records.shape)
    with np.errstate(all="ignore"):
        peaks = np.nan_to_num(abs(layout.decode(pool)).max(axis=1), nan=0)
    middle = np.median(peaks[(peaks > 1e-3) & (peaks < 1e3)])
    pool, count = pool[(peaks > middle / 3) & (peaks < middle * 3)], layout.blocks_in(columns)
    blocks = pool[rng.integers(len(pool), size=rows * count)].reshape(rows, -1)
    return from_blocks(layout, blocks, columns, order)


def nmse(result, reference):
    return np.square(result.astype(np.float64) - reference).sum() / np.square(reference).sum()
