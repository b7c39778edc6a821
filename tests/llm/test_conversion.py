"""`numbamm quantize` to a model for llama.cpp, against its own converter and quantizer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import numbamm as nmm
from numbamm.cli import main
from numbamm.io.entries import Entry
from numbamm.llm.conversion.mixtures import MIXTURES
from numbamm.llm.conversion.recipe import Recipe

from .cases import FAMILIES, FIXTURES, altered, stored
from .shapes import SHAPES, header


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(source, *options, status=0):
        target = tmp_path / "out.gguf"
        assert main(["quantize", str(FIXTURES / source), str(target), *options]) == status
        return nmm.load(target) if target.exists() else None, "".join(capsys.readouterr())

    return convert


def formats(tensors):
    return {name: getattr(t, "format", None) or t.dtype.name for name, t in tensors.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_is_what_llama_cpps_converter_writes(name, convert):
    ours, theirs = convert(name, "--format=BF16")[0], nmm.load(FIXTURES / name / "converted.gguf")
    assert formats(ours) == formats(theirs)
    for tensor in theirs:
        assert_allclose(ours[tensor].astype("f"), theirs[tensor].astype("f"), rtol=1e-6)
    # Only the order of the scores counts, and test_text.py checks its effect.
    own = {"general.name", "tokenizer.ggml.scores"}
    own |= {"llama.context_length"} if name == "mistral" else set()
    own |= {"qwen3moe.feed_forward_length"}  # which no tensor has
    for key in (ours.metadata.keys() & theirs.metadata.keys()) - own:
        np.testing.assert_array_equal(ours.metadata[key], theirs.metadata[key], key, strict=True)
    left_out = {
        key for key in theirs.metadata.keys() - ours.metadata.keys() if "general." not in key
    }
    assert not left_out - {"tokenizer.ggml.add_sep_token", "tokenizer.ggml.add_eos_token"}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_each_mixture_has_llama_quantizes_types(shape):
    with np.load(FIXTURES / "mixtures.npz") as arrays:
        recorded = {case.decode(): types.decode().split() for case, types in arrays["rows"]}
    metadata, shapes = header(shape)
    entries = {name: Entry.of(np.empty(size, np.float32)) for name, size in shapes.items()}
    for mixture in MIXTURES:
        for has_importance in False, True:
            recipe = Recipe(mixture.upper(), None, (), {}, to_gguf=True)
            choices = recipe.choose(entries, metadata, has_importance)
            got = {
                name: choice.format.replace("float16", "f16") for name, choice in choices.items()
            }
            if want := recorded[f"{shape} {mixture} {has_importance}"]:  # unless it was refused
                assert got == dict(zip(shapes, want, strict=True)), (mixture, has_importance)


def test_a_mixture_from_a_folder_and_from_a_gguf(convert):
    theirs = nmm.load(FIXTURES / "llama3/quantized.gguf")
    for source in "llama3", "llama3/converted.gguf":
        ours, _ = convert(source, "--format=Q4_0", f"--threads={nmm.get_num_threads()}")
        assert formats(ours) == formats(theirs)
        assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    ours, report = convert("llama3", "--format=q4_k_m")
    assert ours.metadata["general.file_type"] == MIXTURES["q4_k_m"].file_type == 15
    assert "q5_0, because q4_k does not fit K = 32" in report


def test_pure_and_an_override_of_a_tied_head(convert):
    assert convert("llama3", "--format=q4_0", "--pure")[0]["token_embd.weight"].format == "q4_0"
    assert convert("llama3", "--format=q4_k_m", "--pure")[0].metadata["general.file_type"] == 15
    ours, _ = convert("llama3", "--format=q4_0", "--override=output.weight=q5_0")
    assert ours["token_embd.weight"].format == "q5_0"


def test_a_dry_run_gives_the_formats_and_the_size(convert):
    nothing, plan = convert("qwen3_moe", "--format=q4_0", "--dry-run")
    written, _ = convert("qwen3_moe", "--format=q4_0")
    assert nothing is None
    assert dict(line.split()[:2] for line in plan.split("\n\n")[0].splitlines()[1:]) == formats(
        written
    )
    assert f"{sum(t.nbytes for t in written.values()):,} bytes" in plan


def test_a_dry_run_encodes_nothing_and_names_what_llama_cpp_cannot_run(convert, monkeypatch):
    monkeypatch.delattr("numbamm.ops.quantize.encode_panels")
    assert "llama.cpp can't run" in convert("llama3", "--format=q8_1", "--dry-run")[1]
    assert "llama.cpp can't run" not in convert("llama3", "--format=q8_0", "--dry-run")[1]


def test_another_architecture_is_refused_unless_bare(convert, tmp_path):
    folder = altered("llama3", tmp_path / "other", model_type="phi3")
    nothing, error = convert(folder, "--format=q4_0", status=1)
    assert nothing is None
    assert "'phi3'" in error
    assert "--bare" in error
    assert "is a mixture" in convert(folder, "--format=q4_k_m", "--bare", status=1)[1]
    tensors, report = convert(folder, "--format=q4_0", "--bare")
    assert "model.embed_tokens.weight" in tensors
    assert "not a llama.cpp model" in report


def test_what_gguf_cannot_say(convert, tmp_path):
    folder = altered("qwen3_moe", tmp_path / "moe", norm_topk_prob=False)
    assert "norm_topk_prob" in convert(folder, "--format=q8_0", status=1)[1]
    assert "unless it has --importance" in convert("llama3", "--format=q2_k_s", status=1)[1]
    tensors, report = convert("mistral", "--format=f32")
    assert tensors.metadata["llama.context_length"] == 24
    assert "ignores this family's sliding window" in report


def test_gemmas_pattern_and_scale_are_carried_over(convert, tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    folder = altered("gemma3", tmp_path / "in", query_pre_attn_scalar=64, layer_types=kinds)
    tensors, _ = convert(folder, "--format=f32")
    assert stored(tmp_path / "out.gguf").description.windows == (7, None) * 3
    gains = stored(folder).tensors["blk.0.attn_q_norm.weight"]()
    assert_allclose(tensors["blk.0.attn_q_norm.weight"], gains / 2)
