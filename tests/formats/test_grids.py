"""What only the grid formats have: recoded blocks, and tables from the `gguf` package."""

import dataclasses
import subprocess
import sys

import gguf
import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats import grids
from numbamm.formats.recoding import Recoding


def test_recoding_does_what_its_description_does_to_real_bits():
    rng = np.random.default_rng(0)
    order = rng.permutation(40)

    def describe(bits):
        return np.concatenate([bits[:8], np.bitwise_xor.accumulate(bits[8:][order])])

    data, recoding = rng.integers(0, 256, (50, 18), np.uint8), Recoding(6, describe)
    bits = np.unpackbits(data.reshape(-1, 6), axis=1, bitorder="little")
    expected = np.packbits([describe(block) for block in bits], bitorder="little")
    recoded = recoding.apply(data)
    np.testing.assert_array_equal(recoded, expected.reshape(data.shape))
    np.testing.assert_array_equal(recoding.apply(recoded, undo=True), data)
    assert recoding.apply(data[:0]).shape == (0, 18)


@pytest.mark.slow
@pytest.mark.parametrize("layout", grids.LAYOUTS, ids=str)
def test_every_entry_is_found_from_every_lane(layout):
    """Enough random blocks for each of 16 rows to meet all of the largest table, and its ends."""
    data = np.random.default_rng(0).integers(0, 256, (16, 2048, layout.block_bytes), np.uint8)
    data[:, 0], data[:, 1, 2:-1] = 0, 255
    data = data.reshape(16, -1)
    with np.errstate(invalid="ignore"):
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType(layout.ggml_type))
    q = nmm.QuantizedArray.from_blocks(data, layout.name)
    assert np.array_equal(nmm.dequantize(q), expected, equal_nan=True)
    assert np.array_equal(q.to_blocks(), data)


def test_a_changed_grid_is_refused(monkeypatch):
    gguf.quants.IQ1_S.init_grid()
    monkeypatch.setattr(gguf.quants.IQ1_S, "grid", -gguf.quants.IQ1_S.grid)
    with pytest.raises(RuntimeError, match="unknown IQ1_S grid"):
        _ = dataclasses.replace(grids._TERNARY).entries


def test_importing_does_not_load_gguf():
    code = "import sys, numbamm.formats.grids; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
