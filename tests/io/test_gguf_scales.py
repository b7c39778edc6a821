"""`LAYER.scale` multiplies `LAYER.weight`, as it does in llama.cpp."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import numbamm as nmm
from tests.oracle import nmse, random_array

from .writers import assert_holds, write_gguf

MODEL = {"general.architecture": "test"}


@pytest.mark.parametrize("format", ["nvfp4", "q8_0"])
@pytest.mark.parametrize("experts", [(), (3,)])
def test_it_is_applied_and_written_back(tmp_path, format, experts, rng):
    q, weights = random_array(format, 6, 64, rng)
    blocks = q.to_blocks().reshape(*experts, -1, q.nbytes // 6)
    scale = np.float32([2**-12, 3, 0.1][: sum(experts) or 1])
    stored = {"a.weight": (blocks, format), "a.scale": scale, "a.input_scale": scale + 1}
    source = write_gguf(tmp_path / "in.gguf", stored)
    tensors = nmm.load(source)
    assert list(tensors) == ["a.weight", "a.input_scale"]
    right = weights.reshape(len(scale), -1) * scale[:, None]
    np.testing.assert_allclose(np.asarray(tensors["a.weight"]).reshape(right.shape), right, 3e-7)
    nmm.save(tmp_path / "out.gguf", tensors)
    assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()


def test_fp8(tmp_path, rng):
    codes = rng.standard_normal((2, 3, 40)).astype(ml_dtypes.float8_e4m3fn)
    stored = {"a.weight": codes, "a.scale": np.float32([0.25, 3])}
    source = write_gguf(tmp_path / "in.gguf", stored | {"a.weight": (codes.view(np.int8), 43)})
    tensors = nmm.load(source)
    right = codes.astype(np.float32) * stored["a.scale"][:, None, None]
    np.testing.assert_array_equal(np.asarray(tensors["a.weight"]), right)
    nmm.save(tmp_path / "out.gguf", tensors)
    assert_holds(nmm.load(tmp_path / "out.gguf", stored=True), stored)


def test_dense_matrices_in_a_model_and_nothing_else(tmp_path):
    ones, half = np.ones((4, 4), np.float16), np.float32([0.5])
    kept = {"norm.weight": ones[0], "norm.scale": half, "gate.weight": ones, "gate.scale": ones[0]}
    stored = kept | {"a.weight": ones, "a.scale": half}
    source = write_gguf(tmp_path / "in.gguf", stored)
    assert_holds(nmm.load(source), kept | {"a.weight": ones * half})
    nmm.save(tmp_path / "m.gguf", nmm.load(source, stored=True), {})
    assert_holds(nmm.load(tmp_path / "m.gguf"), stored)


@pytest.mark.parametrize("usual", [{}, {"a.scale": np.ones(1, np.float32)}])
@pytest.mark.parametrize(
    ("name", "size"), [("a.scale", 4), ("a.weight_scale_2", 1), ("a.pre_quant_scale", 64)]
)
def test_a_scale_that_llama_cpp_would_not_apply(tmp_path, usual, name, size):
    stored = {"a.weight": (np.zeros((4, 36), np.uint8), "nvfp4"), name: np.ones(size, np.float32)}
    stored = usual | stored
    with pytest.raises(nmm.FormatError, match=f"'{name}' may scale it"):
        nmm.load(write_gguf(tmp_path / "m.gguf", stored))["a.weight"]


@pytest.mark.parametrize("name", ["w", "w.weight"])
def test_small_weights_by_ggufs_own_reader(tmp_path, name, rng):
    w = 1e-4 * rng.standard_normal((8, 64))
    nmm.save(tmp_path / "m.gguf", {name: nmm.quantize(w, "nvfp4"), "w_original": w})
    codes, scale, _ = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    weights = gguf.quants.dequantize(codes.data, codes.tensor_type) * scale.data
    assert (scale.name, scale.data.shape) == ("w.scale", (1,))
    assert nmse(weights, w) < 0.01
    np.testing.assert_array_equal(np.asarray(nmm.load(tmp_path / "m.gguf")[name]), weights)


def test_scales_that_gguf_cannot_hold(tmp_path):
    def scaled(format, scale):
        blocks = np.zeros((2, nmm.FORMATS[format].block_bytes), np.uint8)
        return nmm.QuantizedArray.from_blocks(blocks, format, scale=scale)

    for tensors, problem in [
        ({"a.weight": scaled("nvfp4", [[1], [2]])}, "several scales in a matrix"),
        ({"a.weight": scaled("nvfp4", 2), "a.scale": np.ones(1)}, "needs 'a.scale'"),
        ({"a": scaled("q8_0", 2)}, "named LAYER.weight"),
    ]:
        with pytest.raises(ValueError, match=problem):
            nmm.save(tmp_path / "m.gguf", tensors, MODEL)
    assert not [*tmp_path.iterdir()]
