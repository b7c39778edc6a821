import re

import gguf
import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats.table import LAYOUTS, find_layout
from numbamm.ops.quantize import weight_limits
from tests.oracle import BEYOND_GGUF_PACKAGE, FIXTURES, GGUF_FORMATS, decode, random_blocks
from tests.processes import ROOT


@pytest.mark.parametrize("name", sorted(set(GGUF_FORMATS) - set(BEYOND_GGUF_PACKAGE)))
def test_numpy_decoder_equals_gguf(name, rng):
    blocks = random_blocks(name, 64, 768, rng)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            LAYOUTS[name].decode(blocks), decode(blocks, name), strict=True
        )


@pytest.mark.parametrize("name", BEYOND_GGUF_PACKAGE)
def test_numpy_decoder_equals_ggml(name):
    with np.load(FIXTURES / "ggml.npz") as saved, np.errstate(all="ignore"):
        decoded = LAYOUTS[name].decode(saved[f"{name} blocks"])
        np.testing.assert_array_equal(decoded, saved[f"{name} values"], strict=True)


@pytest.mark.parametrize("name", sorted(set(GGUF_FORMATS) - {"q8_1", "q2_0"}))
def test_ids_and_sizes_are_ggufs(name):
    kind, format = gguf.GGMLQuantizationType[name.upper()], nmm.FORMATS[name]
    assert LAYOUTS[name].ggml_type == kind
    assert (format.block_size, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]


def test_names_are_accepted_in_any_case():
    assert nmm.FORMATS["Q4_K"] is nmm.FORMATS["q4_k"] is nmm.FORMATS.get("Q4_k")
    assert nmm.FORMATS["q4_k"].bits_per_weight == 4.5
    assert all(name == name.lower() for name in nmm.FORMATS)
    assert "q9" not in nmm.FORMATS
    assert 4 not in nmm.FORMATS
    with pytest.raises(KeyError):
        nmm.FORMATS["q9"]
    with pytest.raises(TypeError):
        nmm.FORMATS["mine"] = None


def test_the_docs_table_agrees():
    page = (ROOT / "docs" / "formats.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| \d+ \| .* \| (.*) \| .+ \|$", page, re.M)
    assert [name for name, _, _ in rows] == list(nmm.FORMATS)
    for name, bits, span in rows:
        format = nmm.FORMATS[name]
        assert float(bits) == pytest.approx(format.bits_per_weight, abs=0.006)
        assert bool(span) == format.can_quantize
        if span:
            ends = re.sub("±(.*)", r"-\1 to \1", span).replace(",", "").split(" to ")
            shares = np.array(ends, float) / weight_limits(find_layout("", name))
            assert ((shares > 0.9) & (shares <= 1)).all(), name
