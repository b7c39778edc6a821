"""Each family's logits, against transformers' and llama.cpp's."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.cli import main
from numbamm.llm import LanguageModel
from tests.dialects.makers import act_order_gptq

from .cases import FAMILIES, FIXTURES, PACKED, QUANTIZED, TOKENS, altered, expected, rewritten


def logits_of(model, tokens=TOKENS):
    return model.start().feed(tokens, all_logits=True)


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("file", ["", "converted.gguf"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_those_of_transformers(name, file, load):
    rows = 24 if file and name == "mistral" else None  # llama.cpp's converter drops the window
    got, want = logits_of(load(f"{name}/{file}"))[:rows, ::8], expected(name)["logits"][:rows]
    assert_allclose(got, want, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", QUANTIZED)
def test_logits_are_llama_cpps_on_a_file_that_it_quantized(name, load):
    """Each rounds its activations to 8 bits in its own way, and a near tie may swap an expert."""
    got, want = logits_of(load(f"{name}/quantized.gguf"))[:, ::8], expected(name)["quantized"]
    assert np.median([relative_error(*rows) for rows in zip(got, want, strict=True)]) < 0.04


@pytest.mark.parametrize("name", PACKED)
def test_logits_are_the_makers_on_a_checkpoint_that_it_packed(name, load):
    model = load(name, exact=True, cache_dtype=np.float32)
    assert model._network._weights.is_quantized
    want = np.load(FIXTURES / name / "logits.npy")
    error = 2e-3 if name == "mlx/gemma3" else 1e-4  # MLX has the embedding's scale in bfloat16
    assert_allclose(logits_of(model)[:, ::8], want, rtol=0, atol=error)


def test_quantizing_on_loading_is_running_the_quantized_file(tmp_path, load):
    assert not main(
        ["quantize", str(FIXTURES / "qwen3"), str(tmp_path / "m.gguf"), "--format=q4_0"]
    )
    got, want = load("qwen3", quantize="Q4_0"), LanguageModel.load(tmp_path / "m.gguf")
    assert_array_equal(logits_of(got), logits_of(want))


@pytest.mark.slow
def test_gptq_with_reordered_columns_and_experts_runs_packed(tmp_path, rng):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "sym": False}
    packed = altered("qwen3_moe", tmp_path / "packed", quantization_config=settings)
    floats = altered("qwen3_moe", tmp_path / "floats")
    pieces, decoded = {}, {}
    for name, tensor in nmm.load(floats).items():
        if name.endswith("_proj.weight"):
            parts, decoded[name] = act_order_gptq(rng, *tensor.shape)
            pieces |= {name: None} | {name.removesuffix("weight") + p: parts[p] for p in parts}
    for folder, tensors in (packed, pieces), (floats, decoded):
        rewritten("qwen3_moe/model.safetensors", folder / "model.safetensors", tensors=tensors)
    got = logits_of(LanguageModel.load(packed, exact=True, cache_dtype=np.float32))
    assert_allclose(got, logits_of(LanguageModel.load(floats)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("path", ["gemma3", "qwen3_moe/quantized.gguf", "llama3/quantized.gguf"])
def test_a_row_has_the_same_bits_however_it_is_fed(path, load):
    model = load(path)
    want = logits_of(model)
    sequences, starts = [model.start(context) for context in (40, 64, None)], (1, 9, 30)
    for sequence, start in zip(sequences, starts, strict=True):
        assert_array_equal(sequence.feed(TOKENS[:start]), want[start - 1])
    for places in np.add.outer(range(10), starts):
        assert_array_equal(model.step(sequences, np.take(TOKENS, places)), want[places])


def test_prompts_of_several_chunks_forks_and_rewinding_past_a_window(tmp_path):
    model = LanguageModel.load(altered("gemma3", tmp_path, max_position_embeddings=1000))
    tokens, sequence = TOKENS * 15, model.start()
    want = sequence.feed(tokens, all_logits=True)
    assert_array_equal(model.start().feed(tokens), want[-1])
    for position in 590, 400, 100, 0:  # the windows still hold the first two
        fork = copy.deepcopy(sequence)
        fork.rewind(position)
        assert fork.tokens == tuple(tokens[:position])
        assert_array_equal(fork.feed(tokens[position : position + 3]), want[position + 2])
    assert_array_equal(sequence.feed([5]), model.start().feed([*tokens, 5]))


@pytest.mark.download
@pytest.mark.slow
def test_a_trained_model(smollm):
    with np.load(FIXTURES / "smollm2.npz") as want:
        model, tokens = LanguageModel.load(smollm), want["tokens"]
        logits = logits_of(model, tokens)
        assert_allclose(logits[:, want["columns"]], want["logits"], rtol=0, atol=5e-4)
        assert_array_equal(logits.argmax(1), want["best"])
        model = LanguageModel.load(smollm, quantize="q8_0")
        assert np.mean(logits_of(model, tokens).argmax(1) == want["best"]) > 0.9
    reply = model.generate([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in reply
    assert len(model.encode(reply)) < 256  # it stopped by itself
