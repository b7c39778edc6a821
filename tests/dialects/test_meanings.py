"""Config keys and layouts that change what the same bytes mean."""

import json

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn as e2m1
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e8m0fnu as e8m0
from safetensors.numpy import save_file

import numbamm as nmm

from .makers import altered, decode, expected, raw, write


def opened(folder, settings, tensors):
    return nmm.load(write(folder, {"quantization_config": settings}, tensors))


def check(folder, model, name="layer.weight"):
    np.testing.assert_array_equal(decode(nmm.load(folder)[name]), expected(model)[name])


class TestFp8:
    @pytest.mark.parametrize("scale", ["scale", "qscale_weight", "weight_scale_inv"])
    def test_each_spelling_that_transformers_reads(self, tmp_path, scale):
        stored = {
            "a.weight": np.full((130, 256), 64, e4m3),
            f"a.{scale}": np.full((2, 2), 2**-12, e8m0),
        }
        tensors = opened(tmp_path, {"quant_method": "fp8"}, stored)
        assert list(tensors) == ["a.weight"]
        assert (decode(tensors["a.weight"]) == 2**-6).all()

    @pytest.mark.parametrize(
        ("settings", "shape"),
        [
            ({"weight_scale_semantics": "inverse"}, ()),
            ({"weight_scale_method": "row"}, (8,)),
            (
                {
                    "weight_scale_semantics": "inverse",
                    "dynamic": {"a": {"weight_block_size": [4, 32]}},
                },
                (2, 2),
            ),
        ],
    )
    def test_gptqmodel_divides(self, tmp_path, settings, shape):
        stored = {
            "a.weight": np.full((8, 64), 64, e4m3),
            "a.weight_scale_inv": np.full(shape, 512, "f4"),
        }
        q = opened(tmp_path, {"quant_method": "fp8"} | settings, stored)["a.weight"]
        assert (decode(q) == 0.125).all()

    @pytest.mark.parametrize("hidden", [32, 64, 128])  # a square gate_up_proj, and down_proj
    def test_fbgemms_experts(self, tmp_path, hidden, rng):
        """The shapes are those of transformers' FbgemmFp8Llama4TextExperts."""
        stored, weights = {}, {}
        for name, rows, columns, scale_shape in [
            ("experts.gate_up_proj", 2 * hidden, 64, (3, 1, -1)),
            ("experts.down_proj", 64, hidden, (3, -1, 1)),
        ]:
            codes = rng.standard_normal((3, rows, columns)).astype(e4m3)
            scales = rng.random((3, rows, 1), np.float32)
            stored |= {name: codes.swapaxes(1, 2), f"{name}_scale": scales.reshape(scale_shape)}
            weights[name] = codes.astype(np.float32) * scales
        tensors = opened(tmp_path, {"quant_method": "fbgemm_fp8"}, stored)
        for name, right in weights.items():
            np.testing.assert_array_equal(decode(tensors[name]), right)

    @pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
    def test_fused_experts_in_either_order(self, tmp_path, axes, rng):
        stored, weights = {}, {}
        for name, rows in ("experts.gate_up_proj", 128), ("experts.down_proj", 64):
            codes = rng.standard_normal((2, rows, 64)).astype(e4m3)
            scales = rng.random((2, rows // 32, 2), np.float32)
            stored |= {name: codes.transpose(axes), f"{name}_scale_inv": scales.transpose(axes)}
            weights[name] = codes.astype(np.float32) * scales.repeat(32, 1).repeat(32, 2)
        tensors = opened(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]}, stored)
        for name, right in weights.items():
            np.testing.assert_array_equal(decode(tensors[name]), right)

    def test_fp4_experts_in_other_dtypes(self, tmp_path):
        config, stored = raw("fp8-deepseek")
        pairs, scales = stored["expert.weight"].view(np.uint8), stored["expert.scale"].astype("f4")
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(8, -1).view(e2m1)
        write(tmp_path, config, {})
        nmm.save(tmp_path / "model.safetensors", {"expert.weight": codes, "expert.scale": scales})
        check(tmp_path, "fp8-deepseek", "expert.weight")
        write(tmp_path, config, stored | {"expert.scale": 3 * scales})
        with pytest.raises(nmm.FormatError, match="powers of two"):
            nmm.load(tmp_path)["expert.weight"]


def test_gptqmodels_spelling_of_bitsandbytes_int8(tmp_path):
    stored = {"a.weight": np.full((8, 32), 127, np.int8), "a.weight_scb": np.full(8, 0.5, "f4")}
    q = opened(tmp_path, {"quant_method": "bitsandbytes", "format": "int8"}, stored)["a.weight"]
    np.testing.assert_allclose(decode(q), 0.5)


class TestGptq:
    @pytest.mark.parametrize(
        ("model", "label"), [("gptq-v2-3bit", "gptq"), ("gptq-4bit", "gptq_v2")]
    )
    def test_a_label_that_symmetric_zero_points_contradict(self, tmp_path, model, label):
        altered(tmp_path, model, {"format": label, "checkpoint_format": label})
        with pytest.raises(nmm.FormatError, match=f"checkpoint_format {label} contradicts sym"):
            nmm.load(tmp_path)["layer.weight"]

    def test_configs_complete_each_other(self, tmp_path):
        altered(
            tmp_path, "gptq-v2-4bit", {"format": None, "checkpoint_format": None, "meta": {"a": 1}}
        )
        beside = {"bits": 4, "checkpoint_format": "gptq_v2", "meta": {"a": 2}}
        (tmp_path / "quantize_config.json").write_text(json.dumps(beside))
        check(tmp_path, "gptq-v2-4bit")

    @pytest.mark.parametrize(
        ("beside", "problem"),
        [
            ({"checkpoint_format": "gptq"}, "disagree on checkpoint_format"),
            ({"group_size": 32}, "disagree on group_size"),
            ({"quant_method": "awq"}, "disagree on quant_method"),
            ({"rotation": "hadamard"}, "rotation is set"),
        ],
    )
    def test_the_second_config_objects(self, tmp_path, beside, problem):
        (altered(tmp_path, "gptq-v2-4bit") / "quantize_config.json").write_text(json.dumps(beside))
        with pytest.raises(nmm.FormatError, match=problem):
            nmm.load(tmp_path)

    @pytest.mark.parametrize(
        ("model", "size", "tensors"),
        [
            ("gptq-8bit", -1, {}),
            ("gptq-8bit", -1, {"g_idx": None}),
            ("gptq-2bit", 32, {"g_idx": None}),
            ("awq-gemm", 128, {}),
        ],
    )
    def test_a_layer_with_its_own_group_size(self, tmp_path, model, size, tensors):
        dynamic = {"-:head": {}, "+:lay.*": {"group_size": size}}
        check(altered(tmp_path, model, {"group_size": 64, "dynamic": dynamic}, tensors), model)

    def test_group_sizes_that_the_shapes_do_not_tell_apart(self, tmp_path):
        settings = {"group_size": 64, "dynamic": {"other": {"group_size": 96}}}
        with pytest.raises(nmm.FormatError, match="just one of the config's values of group_size"):
            nmm.load(altered(tmp_path, "gptq-3bit", settings, {"g_idx": None}))["layer.weight"]

    def test_zero_points_that_autogptq_has_overwritten(self, tmp_path):
        zeros = raw("gptq-zero-is-0")[1]["layer.qzeros"]
        zeros[:] = 0x76767676
        zeros[0, 0] |= -1 << 8  # its writer ORs in each zero point less 1, unmasked
        with pytest.raises(nmm.FormatError, match="qzeros are lost"):
            nmm.load(altered(tmp_path, "gptq-zero-is-0", (), {"qzeros": zeros}))["layer.weight"]
        settings = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
        assert nmm.load(altered(tmp_path, "gptq-zero-is-0", settings, {"qzeros": zeros}))[
            "layer.weight"
        ].size


class TestModelOpt:
    def mixed(self, folder, settings, layers):
        stored = {
            name.replace("layer", kind): tensor
            for kind in ("fp8", "nvfp4")
            for name, tensor in raw(f"modelopt-{kind}")[1].items()
        }
        layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return opened(folder, settings, stored)

    @pytest.mark.parametrize("method", ["modelopt", "fp8"])
    def test_mixed_precision(self, tmp_path, method):
        tensors = self.mixed(tmp_path, {"quant_method": method}, {"fp8": "FP8", "nvfp4": "NVFP4"})
        for kind in "fp8", "nvfp4":
            (right,) = expected(f"modelopt-{kind}").values()
            np.testing.assert_array_equal(decode(tensors[f"{kind}.weight"]), right)

    def test_one_layer_of_another_algorithm(self, tmp_path):
        tensors = self.mixed(tmp_path, {}, {"fp8": "FP8", "nvfp4": "NVFP4_AWQ"})
        assert tensors["fp8.weight"].format == "fp8"
        with pytest.raises(nmm.FormatError, match="NVFP4_AWQ"):
            tensors["nvfp4.weight"]

    @pytest.mark.parametrize("key", ["quantization_config", "_quantization_metadata"])
    def test_an_export_that_may_be_swizzled(self, tmp_path, key):
        stored = raw("modelopt-nvfp4")[1]
        save_file(stored, altered(tmp_path, "modelopt-nvfp4") / "model.safetensors", {key: "{}"})
        with pytest.raises(nmm.FormatError, match=f"{key} .* swizzled"):
            nmm.load(tmp_path)["layer.weight"]

    def test_a_config_that_says_so(self, tmp_path):
        check(
            altered(tmp_path, "modelopt-nvfp4", {"enable_swizzle_layout": False, "seed": 1}),
            "modelopt-nvfp4",
        )
        with pytest.raises(nmm.FormatError, match="enable_swizzle_layout is set"):
            nmm.load(altered(tmp_path, "modelopt-nvfp4", {"enable_swizzle_layout": True}))


class TestMlx:
    @pytest.mark.parametrize(
        "entry", [{"bits": 8}, {"bits": 8, "group_size": None, "mode": "affine"}]
    )
    def test_an_entry_takes_the_modes_defaults(self, tmp_path, entry):
        altered(tmp_path, "mlx", {"group_size": 32, "bits_8": entry, "mxfp4": {"mode": "mxfp4"}})
        check(tmp_path, "mlx", "bits_8.weight")
        check(tmp_path, "mlx", "mxfp4.weight")

    @pytest.mark.parametrize("layer", ["bits_2", "mxfp4", "mxfp8", "nvfp4"])
    def test_shapes_that_settle_it_need_no_entry(self, tmp_path, layer):
        check(altered(tmp_path, "mlx", {layer: None}), "mlx", f"{layer}.weight")

    @pytest.mark.parametrize("key", ["model.default", "renamed"])
    def test_an_entry_that_may_be_this_layers(self, tmp_path, key):
        """8 bits in groups of 32 have the shapes of the model's 4 in groups of 64."""
        tensors = nmm.load(altered(tmp_path, "mlx", {key: {"bits": 8, "group_size": 32}}))
        with pytest.raises(nmm.FormatError, match=f"doesn't settle .* '{key}' names no layer"):
            tensors["default.weight"]
        check(tmp_path, "mlx", "experts.weight" if key == "model.default" else "bits_2.weight")

    @pytest.mark.parametrize(
        "mark", [{"model_type": "prism_hadamard_qwen35"}, {"hadamard_config": "hadamard.json"}]
    )
    def test_rotated_models(self, tmp_path, mark):
        config, stored = raw("mlx")
        with pytest.raises(nmm.FormatError, match=f"{min(mark)} is set, .* rotated"):
            nmm.load(write(tmp_path, config | mark, stored))

    def test_an_entry_that_cannot_be(self, tmp_path):
        check(altered(tmp_path, "mlx", {"conv_transpose": {"bits": 6}}), "mlx", "default.weight")

    def test_shapes_that_fit_several_schemes_and_not_the_models(self, tmp_path):
        with pytest.raises(
            nmm.FormatError, match="4 bits in groups of 128 or 8 bits in groups of 64"
        ):
            nmm.load(altered(tmp_path, "mlx", {"bits_8": None}))["bits_8.weight"]
