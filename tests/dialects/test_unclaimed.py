"""A layer is fully understood or refused, and ordinary tensors are never taken for codes."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e5m2 as e5m2

import numbamm as nmm
from tests.io.writers import assert_holds, write_gguf

from .makers import FIXTURES, MODELS, altered, decode, expected, raw, write

FP8 = {"quantization_config": {"quant_method": "fp8"}}
MODELOPT = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
BITSANDBYTES = {"quantization_config": {"quant_method": "bitsandbytes"}}
NORM = {"norm.weight": np.ones(4, np.float16)}


@pytest.mark.parametrize("config", [None, FP8, MODELOPT, BITSANDBYTES])
@pytest.mark.parametrize("dtype", [e4m3, e5m2, np.int8, np.uint8, np.int32])
@pytest.mark.parametrize(
    ("codes", "other"),
    [
        ("m.up.weight", "m.up.weight_multiplier"),
        ("m.up.weight", "m.up.alpha"),
        ("m.up.weight", "m.up.weight.absmax"),
        ("m.up.weight", "m.up.weight_quantizer._step"),
        ("m.up.weight", "m.up_gain"),
        ("m.up.q_weight", "m.up.q_scale"),
        ("m.up.codes", "m.up.codebooks"),
        ("m.experts.down_proj", "m.experts.down_proj_weight_scale"),
        ("m.experts.w13_weight", "m.experts.w13_step"),
        ("weight", "scale"),
        ("qweight", "step_size"),
        ("m.up.w", "m.up.w::step"),
        ("m.up.weight_index", "m.up.table"),
    ],
)
def test_codes_never_pass_for_weights(tmp_path, config, dtype, codes, other):
    stored = {codes: np.full((8, 32), 64, dtype), other: np.ones((8, 1), np.float32)} | NORM
    tensors = nmm.load(write(tmp_path, config, stored))
    with pytest.raises(nmm.FormatError, match=f"'{other}'.*stored=True"):
        tensors[codes]
    assert tensors["norm.weight"].shape == (4,)
    assert_holds(nmm.load(tmp_path, stored=True), stored)


@pytest.mark.parametrize(
    ("config", "other"), [(None, "down_proj_weight_scale"), (MODELOPT, "down_proj_exponents")]
)
def test_scales_that_are_bytes_too(tmp_path, config, other):
    stored = {f"experts.{name}": np.ones((2, 8, 16), np.uint8) for name in ("down_proj", other)}
    with pytest.raises(nmm.FormatError, match=other):
        nmm.load(write(tmp_path, config, stored))["experts.down_proj"]


@pytest.mark.parametrize(("name", "dtype"), [("qweight", np.int32), ("weight_packed", np.uint8)])
def test_codes_that_are_stored_flat(tmp_path, name, dtype):
    stored = {f"up.{name}": np.ones(256, dtype), "up.step": np.ones(8, np.float32)}
    with pytest.raises(nmm.FormatError, match=r"'up\.step'"):
        nmm.load(write(tmp_path, None, stored))[f"up.{name}"]


@pytest.mark.parametrize("name", ["moe.down", "moe/down"])
def test_under_a_config_all_small_floats_need_scales(tmp_path, name):
    stored = {name: np.ones((8, 32), e4m3), "moe.weight": np.ones((2, 32), np.float32)}
    with pytest.raises(nmm.FormatError, match="scales are missing"):
        nmm.load(write(tmp_path, FP8, stored))[name]


def test_codes_in_gguf(tmp_path):
    stored = {"up.weight": np.ones((8, 32), np.int8), "up.alpha": np.ones(8, np.float32)}
    with pytest.raises(nmm.FormatError, match=r"'up\.alpha'"):
        nmm.load(write_gguf(tmp_path / "m.gguf", stored))["up.weight"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("extra", ["pre_quant_scale", "weight_global_shift", "rotation.signs"])
def test_one_more_tensor_in_any_makers_layer(tmp_path, model, extra):
    name, *others = expected(model)
    extra = f"{name.removesuffix('.weight')}.{extra}"
    tensors = nmm.load(altered(tmp_path, model, (), {extra: np.ones(1, np.float32)}))
    with pytest.raises(nmm.FormatError, match=f"'{extra}'"):
        tensors[name]
    assert all(isinstance(tensors[other], nmm.QuantizedArray) for other in others)


@pytest.mark.parametrize(
    ("model", "name", "extra"),
    [
        ("compressed-w4", "layer.weight", "layer.weight_global_scale"),
        ("compressed-fp8-tensor", "layer.weight", "layer.weight_global_scale"),
        ("bitsandbytes-4bit", "nf4.weight", "nf4.weight.nested_absmax"),
        ("fp8", "layer.weight", "layer.weight_scale"),
        ("awq-gemm", "layer.weight", "layer.g_idx"),
        ("mlx", "default.weight", "default.global_scale"),
        ("mlx", "mxfp4.weight", "mxfp4.biases"),
        ("mxfp4", "experts.down_proj.weight", "experts.down_proj_global_scale"),
    ],
)
def test_a_tensor_that_the_dialect_knows_but_would_not_apply(tmp_path, model, name, extra):
    tensors = nmm.load(altered(tmp_path, model, (), {extra: np.ones(1, np.float32)}))
    with pytest.raises(nmm.FormatError, match=f"'{extra}'"):
        tensors[name]


def test_what_may_sit_in_a_layer(tmp_path):
    leaves = "bias input_scale input_global_scale activation_scale k_scale v_bias norm.weight"
    extras = {f"layer.{leaf}": np.ones(1, np.float32) for leaf in leaves.split()}
    extras["layer_norm.weight"] = extras["layers.0.gain"] = np.ones(1, np.float32)
    tensors = dict(nmm.load(altered(tmp_path, "fp8", (), extras)))
    np.testing.assert_array_equal(decode(tensors.pop("layer.weight")), *expected("fp8").values())
    assert_holds(tensors, extras)


@pytest.mark.parametrize(
    "model", ["awq-gemm", "gptq-4bit", "fp8", "compressed-w4", "modelopt-nvfp4"]
)
def test_a_checkpoint_without_its_config(tmp_path, model, caplog):
    _, stored = raw(model)
    tensors = nmm.load(write(tmp_path, None, stored))
    assert tensors.keys() == stored.keys()
    assert "no config beside it explains" in caplog.text
    with pytest.raises(nmm.FormatError, match="no config explains"):
        tensors["layer.weight"]
    assert tensors.get("absent.weight") is None
    assert_holds(nmm.load(FIXTURES / model, stored=True), stored)


@pytest.mark.parametrize(
    ("model", "lost"), [("fp8", "weight_scale_inv"), ("modelopt-fp8", "weight_scale")]
)
def test_codes_whose_scales_are_in_another_shard(tmp_path, model, lost):
    with pytest.raises(nmm.FormatError, match="scales are missing"):
        nmm.load(altered(tmp_path, model, (), {lost: None}))["layer.weight"]


@pytest.mark.parametrize("model", ["fp8", "compressed-fp8-channel"])
def test_codes_that_were_cast_to_wider_floats(tmp_path, model):
    wide = raw(model)[1]["layer.weight"].astype(np.float16)
    with pytest.raises(nmm.FormatError, match="got float16"):
        nmm.load(altered(tmp_path, model, (), {"weight": wide}))["layer.weight"]


ORDINARY = {
    "a model cast to fp8": {
        "attn.to_q.weight": e4m3,
        "attn.to_q.bias": np.float16,
        "attn.in_proj_weight": e4m3,
        "attn.in_proj_bias": np.float16,
        "vit.pos_embed": e4m3,
        "vit.cls_token": e4m3,
    },
    "a model's buffers": {
        "h.0.attn.bias": np.uint8,
        "h.0.attn.masked_bias": np.float32,
        "embeddings.position_ids": np.int32,
        "embeddings.class_embedding": np.float32,
        "swin.relative_position_index": np.int64,
        "swin.relative_position_bias_table": np.float32,
        "gate.weight": np.float32,
        "gate.tid2eid": np.int32,
        "pruned.weight_mask": np.bool_,
        "pruned.weight_orig": np.float32,
        "router.weight": np.float32,
        "router.scale": np.float32,
    },
    "data": {
        "image": np.uint8,
        "image_scale": np.float32,
        "train.pixels": np.uint8,
        "train.targets": np.float32,
        "train.tokens": np.int32,
        "train.tokens_shifted": np.int32,
        "weight": np.int8,
    },
    "a graph": {"edge_weight": np.int32, "features": np.float32},
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_files_are_given_whole(tmp_path, kind, caplog):
    stored = {name: np.ones((4, 4), dtype) for name, dtype in ORDINARY[kind].items()}
    assert_holds(nmm.load(write(tmp_path, None, stored)), stored)
    assert not caplog.text
