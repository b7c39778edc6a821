"""Checkpoints that their makers wrote decode to what their makers decode."""

import json
import pickle
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.formats import storage
from numbamm.io.dialects import repacking
from tests.io.test_hub import REPO, hub  # noqa: F401
from tests.oracle import nmse

from .makers import FIXTURES, MODELS, altered, decode, expected, layer_of, raw, write


@pytest.mark.parametrize("model", MODELS)
def test_each_layer_is_one_array_with_its_makers_values(model):
    tensors = nmm.load(FIXTURES / model)
    assert tensors.keys() == expected(model).keys()
    for name, weights in expected(model).items():
        q = tensors[name]
        assert q.shape == weights.shape
        assert q.format in nmm.FORMATS
        if model == "compressed-nvfp4":  # its maker decodes only to bfloat16
            np.testing.assert_allclose(decode(q), weights, rtol=2.0**-8)
        elif q._storage.layout.parameters.get("scale") == "float32" and q.format != "fp8":
            np.testing.assert_allclose(decode(q), weights, rtol=0, atol=2e-7 * abs(weights).max())
        else:
            np.testing.assert_array_equal(decode(q), weights)


@pytest.mark.parametrize("model", MODELS)
def test_any_rows_in_any_steps_before_and_after_repacking(model, monkeypatch, rng):
    whole = {name: decode(q) for name, q in nmm.load(FIXTURES / model).items()}
    monkeypatch.setattr(repacking, "_STEP_WEIGHTS", 700)
    monkeypatch.setattr(storage, "_COPIED_STEP_BYTES", 1)
    for name, q in nmm.load(FIXTURES / model).items():
        for _ in range(2):
            for key in rng.integers(len(q), size=(2, 5)), -1, slice(1, None), slice(None, None, -2):
                np.testing.assert_array_equal(decode(q[key]), whole[name][key])
                assert q[key].group_size == q.group_size
            assert q[:0].shape == (0, *q.shape[1:])
            q._matrix.panel_rows()
        np.testing.assert_array_equal(decode(pickle.loads(pickle.dumps(q))), whole[name])


@pytest.mark.parametrize(
    ("name", "format", "bits", "group_size", "bits_per_weight"),
    [
        ("gptq-4bit", "gptq", 4, 128, 4.125),
        ("gptq-3bit", "gptq", 3, 64, 3.375),
        ("awq-gemm", "awq", 4, 128, 4.1875),
        ("bitsandbytes-4bit/block_256", "nf4", 4, 256, 4.25),
        ("bitsandbytes-4bit/fp4_nested", "fp4", 4, 64, 4.5),
        ("bitsandbytes-int8", "int", 8, 160, 13.2),  # 160 columns are padded to 256
        ("hqq/bits_5", "hqq", 5, 32, 6),
        ("mlx/default", "affine", 4, 64, 4.5),
        ("mlx/mxfp4", "mxfp4", 4, 32, 4.25),
        ("fp8", "fp8", 8, 128, 8.25),
    ],
)
def test_what_an_array_says_of_itself(name, format, bits, group_size, bits_per_weight):
    q, _ = layer_of(name)
    assert (q.format, q.bits, q.group_size) == (format, bits, group_size)
    assert 8 * q.nbytes / q.size == pytest.approx(bits_per_weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gptq-act-order",
        "gptq-v2-3bit",
        "gptq-8bit",
        "compressed-w7",
        "mlx/bits_6",
        "mlx/bits_3",
        "hqq/bits_1",
        "bitsandbytes-4bit/nested",
        "bitsandbytes-4bit/odd",
        "modelopt-nvfp4",
        "fp8",
    ],
)
def test_the_kernels(name, rng):
    q, weights = layer_of(name)
    np.testing.assert_array_equal(nmm.dequantize(q), weights)
    np.testing.assert_array_equal(np.asarray(q[[5, 2]]), weights[[5, 2]])
    x = rng.standard_normal((33, q.shape[1]), np.float32)
    result = nmm.qmatmul(x, q)
    assert nmse(result, x.astype(np.float64) @ weights.T) < 1e-4
    for rows in 1, 2, 7:
        np.testing.assert_array_equal(x[:rows] @ q[3:].T, result[:rows, 3:])


def test_act_order_with_exact_activations_and_out(rng):
    q, weights = layer_of("gptq-act-order")
    x, out = rng.standard_normal((2, 3, 288), np.float32), np.empty((2, 3, 32), np.float32)
    nmm.qmatmul(x, q, out, exact=True)
    assert nmse(out, x.astype(np.float64) @ weights.T) < 1e-12


def gptq_case(folder, version, g_idx, size=32):
    """Group j has scale 0.5 * (j + 1), the zero point is 8, and the codes go 8, 15, 0, 8, ..."""
    codes = np.resize([8, 15, 0, 8, 8, 8, 8, 8], 64).reshape(8, 8)
    words = (codes << 4 * np.arange(8)).sum(axis=1).astype(np.uint32).view(np.int32)
    zeros = np.full((2, 1), 0x77777777 if version == "gptq" else 0x88888888, np.uint32)
    tensors = {
        "a.qweight": words[:, None].repeat(8, axis=1),
        "a.qzeros": zeros.view(np.int32),
        "a.scales": np.float16([[0.5] * 8, [1] * 8]),
        "a.bias": np.ones(8, np.float16),
    } | ({} if g_idx is None else {"a.g_idx": g_idx.astype(np.int32)})
    config = {"bits": 4, "group_size": size, "checkpoint_format": version}
    return nmm.load(write(folder, config, tensors, "quantize_config.json"))


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_by_hand(tmp_path, version, rng):
    plain, row = np.arange(64) // 32, np.resize([0, 3.5, -4, 0, 0, 0, 0, 0], 64)
    shuffled = rng.permutation(plain)
    for g_idx, groups in (plain, plain), (None, plain), (0 * plain, plain), (shuffled, shuffled):
        tensors = gptq_case(tmp_path, version, g_idx)
        assert sorted(tensors) == ["a.bias", "a.weight"]
        np.testing.assert_array_equal(np.asarray(tensors["a.weight"]), [row * (groups + 1)] * 8)


def test_gptq_layers_may_differ_from_a_dynamic_config(tmp_path):
    settings = {"bits": 4, "group_size": 128, "dynamic": {"+:layer": {"bits": 3, "group_size": 64}}}
    q = nmm.load(altered(tmp_path, "gptq-3bit", settings))["layer.weight"]
    np.testing.assert_array_equal(decode(q), expected("gptq-3bit")["layer.weight"])


def fp8_model(folder, weight, scales):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    tensors = {"a.weight": weight.view(ml_dtypes.float8_e4m3fn), "a.weight_scale_inv": scales}
    return nmm.load(write(folder, config, tensors))["a.weight"]


@pytest.mark.parametrize("leading", [(), (2,)])
def test_fp8_with_a_partial_block(tmp_path, leading):
    ones = np.ones((*leading, 130, 128), ml_dtypes.float8_e4m3fn)
    scales = np.broadcast_to(np.float32([[1], [2]]), (*leading, 2, 1))
    weights = np.asarray(fp8_model(tmp_path, ones, scales))
    assert (weights[..., :128, :] == 1).all()
    assert (weights[..., 128:, :] == 2).all()


def test_every_e4m3_code(tmp_path):
    codes = np.arange(256, dtype=np.uint8).reshape(2, 128)
    values = np.asarray(fp8_model(tmp_path, codes, np.ones((), np.float32)))
    right = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(values, right)
    np.testing.assert_array_equal(np.signbit(values), np.signbit(right))


def test_compressed_tensors_with_act_order(tmp_path, rng):
    groups, (_, tensors) = rng.permutation(np.arange(256) // 128), raw("compressed-w4")
    q = nmm.load(altered(tmp_path, "compressed-w4", (), {"weight_g_idx": groups}))["layer.weight"]
    scales = tensors["layer.weight_scale"].astype(np.float32)
    values = expected("compressed-w4")["layer.weight"] / scales.repeat(128, axis=1)
    np.testing.assert_array_equal(decode(q), values * scales[:, groups])


def test_compressed_tensors_with_a_scheme_for_each_layer(tmp_path):
    models, groups, tensors = [m for m in MODELS if m.startswith("compressed")], {}, {}
    for model in models:
        config, stored = raw(model)
        groups[model] = config["quantization_config"]["config_groups"]["group_0"]
        tensors |= {name.replace("layer", model): value for name, value in stored.items()}
    config["quantization_config"] |= {"config_groups": groups, "format": "mixed-precision"}
    mixed = nmm.load(write(tmp_path, config, tensors))
    for model in models:
        np.testing.assert_array_equal(decode(mixed[f"{model}.weight"]), decode(layer_of(model)[0]))


class TestRecognition:
    def check(self, where, model):
        tensors = nmm.load(where)
        for name, weights in expected(model).items():
            np.testing.assert_allclose(decode(tensors[name]), weights, atol=1e-7)

    @pytest.mark.parametrize("model", ["bitsandbytes-4bit", "bitsandbytes-int8", "hqq", "mxfp4"])
    def test_some_layers_need_no_config(self, tmp_path, model):
        self.check(write(tmp_path, None, raw(model)[1]), model)

    def test_openais_names_for_mxfp4(self, tmp_path):
        tensors = {f"mlp2_weight.{k.split('_')[-1]}": v for k, v in raw("mxfp4")[1].items()}
        (weights,) = expected("mxfp4").values()
        q = nmm.load(write(tmp_path, None, tensors))["mlp2_weight"]
        np.testing.assert_array_equal(decode(q), weights)

    @pytest.mark.parametrize("model", ["awq-gemm", "gptq-4bit"])
    def test_a_config_that_names_no_method(self, tmp_path, model):
        config, tensors = raw(model)
        del config["quantization_config"]["quant_method"]
        assert nmm.load(write(tmp_path, config, tensors))["layer.weight"].format in model

    def test_where_configs_are_kept(self, tmp_path):
        config, tensors = raw("awq-gemm")
        self.check(write(tmp_path / "a", {"text_config": config}, tensors), "awq-gemm")
        old = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
        self.check(write(tmp_path / "b", old, tensors, "quant_config.json"), "awq-gemm")
        text = "\ufeff" + json.dumps(config, indent=1).replace("\n", "\r\n")
        (write(tmp_path / "c", None, tensors) / "config.json").write_bytes(text.encode())
        self.check(tmp_path / "c/model.safetensors", "awq-gemm")

    def test_a_layer_split_among_shards(self, tmp_path):
        config, tensors = raw("gptq-4bit")
        (tmp_path / "config.json").write_text(json.dumps(config))
        for name, tensor in tensors.items():
            save_file({name: tensor}, tmp_path / f"{name}.safetensors")
        index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        self.check(tmp_path, "gptq-4bit")

    def test_other_tensors_are_left_alone(self, tmp_path):
        others = {
            "layer.input_scale": np.ones(1, np.float32),
            "norm.weight": np.ones(4, np.float16),
            "norm.weight_scale": np.ones(4, np.float16),
        }
        tensors = nmm.load(altered(tmp_path, "compressed-fp8-tensor", (), others))
        assert tensors.keys() == {"layer.weight", *others}
        assert all(isinstance(tensors[name], np.ndarray) for name in others)

    @pytest.mark.parametrize("text", ["// not JSON", "[]", '{"quantization_config": null}'])
    def test_an_unrelated_config_is_no_obstacle(self, tmp_path, text):
        (write(tmp_path, None, {"w": np.ones(2)}) / "config.json").write_text(text)
        assert list(nmm.load(tmp_path)) == ["w"]

    def test_the_config_comes_from_the_hub_and_before_the_weights(self, hub):  # noqa: F811
        altered(hub.files, "awq-gemm")
        self.check(REPO, "awq-gemm")
        assert hub.downloads == ["config.json", "model.safetensors"]


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's page counts")
def test_repacking_is_lazy_and_bounded_and_gives_the_files_pages_back(tmp_path):
    tensors = {
        "a.qweight": np.ones((4096, 1024), np.int32),
        "a.qzeros": np.ones((32, 1024), np.int32),
        "a.scales": np.ones((32, 8192), np.float16),
    }
    write(tmp_path, raw("awq-gemm")[0], tensors)
    checkpoint, size = nmm.load(tmp_path), sum(tensor.nbytes for tensor in tensors.values())
    tracemalloc.start()
    try:
        q = checkpoint["a.weight"]
        assert tracemalloc.get_traced_memory()[1] < size / 8
        q._matrix.panel_rows()
        assert size < tracemalloc.get_traced_memory()[1] < size + 6e6
    finally:
        tracemalloc.stop()
    mapping = Path("/proc/self/smaps").read_text().split(f"{tmp_path}/model.safetensors")[1]
    assert 1024 * int(mapping.split("Rss:")[1].split()[0]) < size / 16
