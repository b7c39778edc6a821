import json
import logging
import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.io.settings import Settings
from numbamm.moshi import GenerateConfig, MoshiGenState, MoshiLm, stored
from numbamm.moshi.architecture import Architecture
from numbamm.moshi.tokenizer import Tokenizer
from tests.dialects.makers import act_order_gptq, write
from tests.mimi.cases import FIXTURES as CODECS
from tests.moshi.cases import FIXTURES, Scripted, check_against_kyutai, converse, expected
from tests.moshi.tokenizers import tokenizer

SAMPLES = FIXTURES.parent / "samples"


def copy(folder, model="moshi", weights="model.safetensors", named=None, **changes):
    folder.mkdir(exist_ok=True)
    shutil.copy(FIXTURES / model / weights, folder / (named or weights))
    config = json.loads((FIXTURES / model / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def close_logits(lm, name="moshi"):
    return check_against_kyutai(name, lm, steps=12, atol=0.3).last_text_logits()


@pytest.mark.parametrize(
    ("case", "weights", "named", "changes"),
    [
        ("moshi", "model.safetensors", "lm@200.safetensors", {"moshi_name": "lm@200.safetensors"}),
        ("moshi", "model.safetensors", "mine.safetensors", {}),
        ("pytorch-q8", "pytorch.q8.safetensors", "model.q8.safetensors", {"quantize": True}),
        (
            "mlx-q4",
            "mlx.q4.safetensors",
            "model.q4.safetensors",
            {"moshi_name": "gone.safetensors"},
        ),
        ("candle-q8", "candle.q8.gguf", "model.q8.gguf", {}),
    ],
)
def test_the_weights_are_found_beside_the_codec(tmp_path, caplog, case, weights, named, changes):
    copy(tmp_path, "moshi", weights, named, **changes)
    for codec in "tokenizer-e351c8d8-checkpoint125", "mimi-pytorch-e351c8d8@125":
        (tmp_path / f"{codec}.safetensors").touch()
    check_against_kyutai(case, MoshiLm.load(str(tmp_path), exact=True), steps=3)
    assert not caplog.records


def test_of_several_models_none_is_guessed(tmp_path):
    for name in "a.safetensors", "b.safetensors":
        copy(tmp_path, named=name)
    with pytest.raises(ValueError, match="several models"):
        MoshiLm.load(tmp_path)
    assert MoshiLm.load(tmp_path, filename="b*").model_type == "moshi"


def test_no_config_means_moshi_7b(tmp_path):
    shutil.copy(FIXTURES / "moshi/model.safetensors", tmp_path)
    with pytest.raises(nmm.FormatError, match="taken for Moshi 7B"):
        MoshiLm.load(tmp_path)
    for config in {}, {"model_type": "moshi", "moshi_name": "model.q8.gguf"}:
        model = Architecture(Settings(tmp_path, config))
        assert (model.shape, model.delays[:9]) == ((4096, 32, 32, 32, 1e4, True), (0, *[1] * 7, 0))


@pytest.mark.parametrize("name", ["moshi", "stt", "hibiki"])
def test_a_model_that_does_not_state_its_type_is_recognised(tmp_path, name):
    """As kyutai/hibiki-1b-mlx-bf16 doesn't."""
    lm = MoshiLm.load(copy(tmp_path, name, model_type=None))
    assert lm.model_type == name
    check_against_kyutai(name, lm, steps=4)


def test_a_codec_is_not_taken_for_the_model(tmp_path):
    (tmp_path / "tokenizer-e351c8d8-checkpoint125.safetensors").touch()
    with pytest.raises(FileNotFoundError, match="has no language model"):
        MoshiLm.load(tmp_path)


def test_slices_with_norms_of_their_own_are_refused(tmp_path):
    tensors = dict(nmm.load(FIXTURES / "hibiki/mlx.safetensors"))
    name = "depformer.slices.2.transformer.layers.1.norm2.weight"
    nmm.save(copy(tmp_path, "hibiki") / "model.safetensors", tensors | {name: -tensors[name]})
    with pytest.raises(nmm.FormatError, match=r"layers\.1\.norm2.*copies differ"):
        MoshiLm.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *dict.fromkeys(
            ["cross_attention", "demux_second_stream", "lora_name", "bias_proj"], True
        ).items(),
        *{"layer_scale": 0.01, "depformer_layer_scale": 0.0, "causal": False}.items(),
        *{"gating": "gelu", "depformer_gating": "none", "norm": "layer_norm"}.items(),
        *{"positional_embedding": "sin", "depformer_pos_emb": None, "model_type": "tts"}.items(),
        *{"depformer_weights_per_step": False, "rope_scaling": 2, "context": None}.items(),
        *{"num_heads": 3, "kv_repeat": 3, "num_layers": 10**9, "dim": "64", "dep_q": 5}.items(),
        *{"max_period": 0, "fuser": {"cross": ["a"]}, "conditioners": {"a": {}}}.items(),
        ("depformer_weights_per_step_schedule", [0, 2]),
        ("delays", [0, 0, 1]),
        ("delays", [1, 0, 1, 0, 1]),
        ("lm_gen_config", []),
        ("architectures", ["MoshiForConditionalGeneration"]),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(nmm.FormatError, match=rf"config\.json: .*{key}"):
        MoshiLm.load(copy(tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 3}, r"'transformer\.layers\.2\..*' is missing"),
        ({"num_layers": 1}, r"'transformer\.layers\.1\..*' has no place"),
        ({"card": 31}, r"'emb\.0\.weight' must have shape \(32, 64\), got \(33, 64\)"),
        ({"kv_repeat": 2}, r"must have shape \(128, 64\)"),
        ({"moshi_name": "../model.safetensors"}, "moshi_name must be a file of the model"),
        ({"moshi_name": "file:///model.safetensors"}, "moshi_name must be a file of the model"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(tmp_path, changes, message):
    with pytest.raises(nmm.FormatError, match=message):
        MoshiLm.load(copy(tmp_path, **changes))


def test_codes_without_their_scales_are_refused(tmp_path):
    tensors = dict(nmm.load(FIXTURES / "moshi/pytorch.q8.safetensors", stored=True))
    del tensors["text_linear.weight_scb"]
    nmm.save(copy(tmp_path) / "model.safetensors", tensors)
    with pytest.raises(nmm.FormatError, match="must hold floats, got int8"):
        MoshiLm.load(tmp_path)


def test_quantizing_is_done_once_and_again_when_the_source_changes(tmp_path, monkeypatch):
    folder, options = copy(tmp_path / "model"), {"quantize": "Q8_0", "cache": tmp_path / "cache"}
    first = close_logits(MoshiLm.load(folder, **options))
    assert_array_equal(close_logits(MoshiLm.load(folder, "q8_0", cache=False)), first)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "quantize", None)
        assert_array_equal(close_logits(MoshiLm.load(folder, **options)), first)
    (kept,) = options["cache"].iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert_array_equal(close_logits(MoshiLm.load(folder, **options)), first)

    copy(folder, weights="pytorch.q8.safetensors", named="model.safetensors")
    assert (close_logits(MoshiLm.load(folder, **options)) != first).any()
    assert list(options["cache"].iterdir()) == [kept]
    matrices = [tensor for tensor in nmm.load(kept).values() if tensor.ndim == 2]
    assert {matrix.format for matrix in matrices} == {"q8_0"}


def test_quantizing_is_done_again_when_a_shard_in_a_subfolder_changes(tmp_path):
    folder, options = copy(tmp_path / "model"), {"quantize": "q8_0", "cache": tmp_path / "cache"}
    (folder / "shards").mkdir()
    shard = (folder / "model.safetensors").rename(folder / "shards/all.safetensors")
    tensors = {name: tensor.copy() for name, tensor in nmm.load(shard).items()}
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "shards/all.safetensors")}))
    MoshiLm.load(index, **options)
    tensors["text_linear.weight"][:] = 0
    nmm.save(shard, tensors)
    assert not np.asarray(
        MoshiLm.load(index, **options)._stored.entries["text_linear.weight"]()
    ).any()


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING):
        close_logits(MoshiLm.load(FIXTURES / "hibiki", "q8_0", cache=tmp_path / "file"), "hibiki")
    assert "can't be kept" in caplog.text


@pytest.mark.parametrize("case", ["mlx-q4", "hibiki-guided", "grouped"])
def test_a_saved_model_stands_alone(tmp_path, case):
    lm = check_against_kyutai(case, steps=1)._memory.lm
    lm.save(tmp_path / "saved.safetensors")
    check_against_kyutai(case, MoshiLm.load(tmp_path, exact=True))


def test_version_1_still_opens_and_a_later_one_is_refused(tmp_path):
    lm = MoshiLm.load(SAMPLES / "stt-q8_0-v1.safetensors")
    close_logits(lm, "stt")
    assert lm.decode_text(lm.encode_text("hello")) == " hello"
    tensors = nmm.load(SAMPLES / "stt-q8_0-v1.safetensors")
    for text, message in ('{"version": 2}', "has version 2"), ("[]", "JSON object"):
        nmm.save(tmp_path / "new.safetensors", tensors, {"numbamm.moshi": text})
        with pytest.raises(nmm.FormatError, match=message):
            MoshiLm.load(tmp_path / "new.safetensors")


def test_the_tokenizer_is_needed_only_for_text(tmp_path):
    lm = MoshiLm.load(copy(tmp_path, tokenizer_name="words.model"))
    with pytest.raises(FileNotFoundError, match=r"'words\.model' is not in"):
        lm.decode_text([5])
    (tmp_path / "words.model").write_bytes(b"not a model")
    with pytest.raises(nmm.FormatError, match="not a SentencePiece model"):
        lm.decode_text([5])
    (tmp_path / "words.model").write_bytes(tokenizer(48))
    tokens = [48, 3, 0, *lm.encode_text("the fox"), 3, 3, *lm.encode_text("jumps"), 2]
    assert lm.decode_text(tokens) == " the fox jumps"
    assert "".join(lm.decode_text([token]) for token in tokens) == " the fox jumps"
    with pytest.raises(ValueError, match=r"tokens\[0\] is 49"):
        lm.decode_text([49])
    with pytest.raises(ValueError, match="surrogate"):
        lm.encode_text("\udcff")


def test_the_tokenizer_and_the_codec_are_found_after_a_chdir(tmp_path, monkeypatch):
    folder = copy(tmp_path / "model", tokenizer_name="words.model", mimi_config_name="mimi.json")
    (folder / "words.model").write_bytes(tokenizer(48))
    shutil.copy(CODECS / "transformers/model.safetensors", folder / "mimi.safetensors")
    shutil.copy(CODECS / "transformers/config.json", folder / "mimi.json")
    monkeypatch.chdir(tmp_path)
    lm = MoshiLm.load("model")
    monkeypatch.chdir(folder)
    lm.save(tmp_path / "saved.safetensors")
    assert MoshiLm.load(tmp_path / "saved.safetensors").encode_text("fox") == lm.encode_text("fox")
    assert lm._codec("test", None).frame_size == 20


def test_a_character_may_take_several_tokens():
    pieces = Tokenizer(tokenizer(300, byte_fallback=True))
    assert b"".join(map(pieces.spelling, pieces.encode("où ça"))).decode() == " où ça"


def test_bad_arguments_are_refused_before_any_file_is_read():
    for error, message, options in [
        (ValueError, "unknown format 'q9'", {"quantize": "q9"}),
        (TypeError, "gpu must be a Gpu", {"gpu": True}),
        (TypeError, "exact must be True or False", {"exact": "yes"}),
        (TypeError, "filename must be a str", {"filename": 0}),
    ]:
        with pytest.raises(error, match=message):
            MoshiLm.load("missing/model.safetensors", **options)
    with pytest.raises(ValueError, match=r"end in \.safetensors"):
        MoshiLm.load(FIXTURES / "stt").save("model.gguf")


def test_a_merged_lora_loads_and_an_unmerged_one_is_refused(tmp_path):
    folder = copy(tmp_path, lora=True, lora_rank=128, lora_scaling=2.0)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    check_against_kyutai("moshi", MoshiLm.load(folder), steps=2)
    adapter = {"text_linear.lora_A.weight": np.ones((2, 64), np.float32)}
    nmm.save(
        folder / "model.safetensors", {**nmm.load(folder / "consolidated.safetensors"), **adapter}
    )
    with pytest.raises(nmm.FormatError, match="lora_A"):
        MoshiLm.load(folder)


@pytest.mark.slow
def test_gptq_in_act_order_runs_packed_and_is_saved(tmp_path, rng):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "sym": False}
    packed, floats = copy(tmp_path / "gptq", quantization_config=settings), copy(tmp_path / "f32")
    pieces, decoded = dict(nmm.load(floats)), dict(nmm.load(floats))
    for name in [name for name in decoded if re.search("proj|linear|_in", name)]:
        layer = name[: -len(".weight")]
        parts, decoded[name] = act_order_gptq(rng, *pieces.pop(name).shape)
        pieces |= {f"{layer}.{part}": array for part, array in parts.items()}
    write(packed, None, pieces)
    write(floats, None, decoded)
    MoshiLm.load(packed).save(saved := tmp_path / "saved.safetensors")
    assert "gptq" in {getattr(tensor, "format", None) for tensor in nmm.load(saved).values()}

    def logits(path):
        lm, samplers = MoshiLm.load(path, exact=True), (Scripted([5] * 99), Scripted([7] * 99))
        state = MoshiGenState(9, *samplers, GenerateConfig.for_model(lm, cache_dtype="float32"))
        converse(lm, state, expected("moshi")["heard"][:9])
        return np.concatenate([np.ravel(sampler.seen) for sampler in samplers])

    assert_allclose(logits(packed), logits(floats), rtol=0, atol=1e-4)
    assert_array_equal(logits(saved), logits(packed))
