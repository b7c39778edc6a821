"""Configs, metadata and tensors: what is read alike, and what is refused by name."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm

from .cases import FIXTURES, altered, rewritten, stored

ONES = np.ones(32, np.float32)


def with_tensors(name, folder, tensors, **changes):
    weights = altered(name, folder, **changes) / "model.safetensors"
    rewritten(f"{name}/model.safetensors", weights, tensors=tensors)
    return folder


def assert_same_tensors(got, want):
    assert list(got.tensors) == list(want.tensors)
    for name, entry in want.tensors.items():
        assert_array_equal(got.tensors[name](), entry())


@pytest.mark.parametrize(
    ("name", "changes", "match"),
    [
        ("llama3", {"model_type": "phi3"}, "model_type 'phi3' is not supported"),
        ("llama3", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama3", {"residual_multiplier": 0.2}, "residual_multiplier"),
        ("llama3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama3", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "'mscale'"),
        (
            "llama3",
            {"rope_scaling": {"type": "yarn", "factor": 2}, "rope_parameters": {"rope_theta": 1e6}},
            "hides rope_parameters",
        ),
        ("llama3", {"is_causal": False}, "is_causal"),
        ("llama3", {"clip_qkv": 1.0}, "clip_qkv"),
        ("llama3", {"rms_norm_eps": "small"}, "rms_norm_eps must be a number from 1e-30"),
        ("llama3", {"num_key_value_heads": 3}, "can't be shared"),
        ("llama3", {"num_hidden_layers": 10**9}, "must be an integer from 1 to 4096"),
        ("llama3", {"num_hidden_layers": 3}, "'blk.2.attn_norm.weight' is missing"),
        ("llama3", {"num_hidden_layers": 1}, "'model.layers.1.*' has no place"),
        ("llama3", {"intermediate_size": 96}, r"mlp.*must have shape"),
        ("llama3", {"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        ("llama2", {"mlp_bias": False}, "though mlp_bias is false"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["linear_attention"] * 6}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "5 experts are used, of 4"),
    ],
)
def test_configs_that_are_refused(name, changes, match, tmp_path):
    with pytest.raises(nmm.FormatError, match=match):
        stored(altered(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("metadata", "tensors", "match"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported"),
        ({"general.architecture": None}, {}, "needs a config.json"),
        ({"llama.logit_scale": 0.5}, {}, "'llama.logit_scale'"),
        ({"llama.attention.causal": False}, {}, "'llama.attention.causal'"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count '8'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count must be a positive integer"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "'blk.0.attn_sinks.weight' has no place"),
        ({}, {"rope_freqs.weight": ONES}, "must be 8 positive numbers"),
        ({}, {"token_embd.weight": None}, "'token_embd.weight' is missing"),
        ({}, {"output_norm.weight": ONES.astype(np.int32)}, "must hold floats, got int32"),
    ],
)
def test_ggufs_that_are_refused(metadata, tensors, match, tmp_path):
    with pytest.raises(nmm.FormatError, match=match):
        stored(rewritten("llama3/converted.gguf", tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm.weight", "norm.weight"])
def test_a_tensor_of_another_family_is_refused(name, tmp_path):
    with pytest.raises(nmm.FormatError, match=f"'{name}' has no place"):
        stored(with_tensors("llama3", tmp_path, {name: ONES}))


def test_what_changes_nothing_is_passed_over(tmp_path):
    layer = "model.layers.0.self_attn"
    idle = {f"{layer}.rotary_emb.inv_freq": ONES, f"{layer}.o_proj.bias": 0 * ONES}
    notes = {"unsloth_version": "2025.1", "rope_interleaved": False, "logit_scale": 1.0}
    got, want = stored(with_tensors("llama3", tmp_path, idle, **notes)), stored("llama3")
    assert got.description == want.description
    assert_same_tensors(got, want)


def test_the_config_of_transformers_4(tmp_path):
    rope = json.loads((FIXTURES / "llama3/config.json").read_bytes())["rope_parameters"]
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
    assert stored(altered("llama3", tmp_path, **old)).description == stored("llama3").description


def test_gemma_beside_its_vision_model_with_defaults_left_out(tmp_path):
    config = json.loads((FIXTURES / "gemma3/config.json").read_bytes())
    for key in "rope_parameters", "layer_types", "rms_norm_eps", "tie_word_embeddings":
        del config[key]
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": config})
    )
    tensors = {f"language_model.{k}": v for k, v in nmm.load(FIXTURES / "gemma3").items()}
    nmm.save(tmp_path / "model.safetensors", tensors | {"vision_tower.norm.weight": ONES})
    assert stored(tmp_path).description == stored("gemma3").description
    assert_same_tensors(stored(tmp_path), stored("gemma3"))


def test_experts_that_are_stored_fused(tmp_path):
    want, changes = stored("qwen3_moe"), {}
    for n in range(2):
        gate, up, down = (
            want.tensors[f"blk.{n}.ffn_{p}_exps.weight"]() for p in ("gate", "up", "down")
        )
        changes[f"model.layers.{n}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        changes[f"model.layers.{n}.mlp.experts.down_proj"] = down
    changes |= {name: None for name in nmm.load(FIXTURES / "qwen3_moe") if ".experts." in name}
    assert_same_tensors(stored(with_tensors("qwen3_moe", tmp_path, changes)), want)


def test_which_layers_have_a_window(tmp_path):
    on = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    assert stored(altered("qwen2", tmp_path, **on, layer_types=None)).description.windows == (
        None,
        9,
    )
    assert (
        stored(altered("mistral", tmp_path, sliding_window=None)).description.windows == (None,) * 2
    )
