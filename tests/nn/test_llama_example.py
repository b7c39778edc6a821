"""The decoder's pieces and the quantized kernels together, on trained weights."""

import ast
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.moshi import LogitsProcessor
from tests.processes import ROOT

EXAMPLE = ROOT / "examples" / "llama.py"
example = runpy.run_path(str(EXAMPLE))
with np.load(Path(__file__).parent / "fixtures" / "smollm2.npz") as arrays:
    WANT = dict(arrays)
TOKENS, EVERY = WANT["tokens"].tolist(), slice(None)


def load(format):
    try:
        nmm.load(example["MODEL"])
    except ConnectionError:
        pytest.skip("there is no network, and the model is not in the cache")
    return example["Llama"](format=format)


def test_logits_agree_with_transformers_for_a_prompt_and_then_token_by_token():
    llama = load(None)
    caches = llama.caches(len(TOKENS), np.float32)
    logits = np.vstack(
        [
            llama.logits(TOKENS[:70], caches, EVERY),
            *(llama.logits([t], caches) for t in TOKENS[70:]),
        ]
    )
    assert_allclose(logits[:, WANT["columns"]], WANT["logits"], rtol=0, atol=5e-4)
    assert_array_equal(logits.argmax(1), WANT["best"])


def test_quantized_logits_are_close_and_have_the_same_bits_token_by_token():
    llama = load("q8_0")
    logits = llama.logits(TOKENS, llama.caches(len(TOKENS)), EVERY)
    assert np.mean(logits.argmax(1) == WANT["best"]) > 0.9
    caches = llama.caches(len(TOKENS))
    assert_array_equal([llama.logits([token], caches) for token in TOKENS[:9]], logits[:9])
    assert [*llama.generate(TOKENS[:9], 1, LogitsProcessor(0))] == [logits[8].argmax()]


def test_a_config_saved_by_transformers_5(tmp_path):
    def llama(kind):
        rope = {"rope_type": kind, "rope_theta": 500.0}
        sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 0}
        config = {"model_type": "llama", "hidden_size": 2, "rms_norm_eps": 0, **sizes}
        (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": rope}))
        return example["Llama"](str(tmp_path))

    table, norm = np.float32([[1, 1], [2, 0]]), np.ones(2, np.float32)
    weights = {"model.embed_tokens.weight": table, "model.norm.weight": norm}
    nmm.save(tmp_path / "model.safetensors", weights)
    assert_allclose(llama("default").logits([0], []), [2, 2], rtol=1e-6)
    with pytest.raises(ValueError, match="RoPE scaling"):
        llama("llama3")


def test_it_imports_only_public_names():
    for node in ast.walk(ast.parse(EXAMPLE.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("numbamm"):
            public = {"numbamm.nn": nmm.nn, "numbamm.moshi": nmm.moshi}[node.module].__all__
            assert {alias.name for alias in node.names} <= set(public)
