"""Finding a checkpoint, and refusing one that we would misread."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numbamm as nmm
from numbamm.moshi import Mimi

from .cases import FIXTURES, small


def altered(folder, name="kyutai", tensors=lambda tensors: None, config=lambda config: None):
    weights = load_file(FIXTURES / name / "model.safetensors")
    settings = json.loads((FIXTURES / name / "config.json").read_text())
    save_file(tensors(weights) or weights, folder / "model.safetensors")
    config(settings)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def check_is_kyutais(mimi):
    original, pcm, _, _ = small()
    expected = original.decode(original.encode(pcm[:300]))
    assert np.array_equal(mimi.decode(mimi.encode(pcm[:300])), expected)


@pytest.mark.parametrize("spelling", ["in_proj_weight", "in_proj.weight"])
def test_kyutais_older_spellings_in_float32(tmp_path, spelling):
    def rename(tensors):
        assert any("in_projs.0.weight" in name for name in tensors)
        return {
            name.replace("in_projs.0.weight", spelling).replace("out_projs.0", "out_proj"): (
                tensor.astype(np.float32)
            )
            for name, tensor in tensors.items()
        }

    check_is_kyutais(Mimi.load(altered(tmp_path, tensors=rename) / "model.safetensors", 5))


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("tokenizer-e351c8d8-checkpoint125.safetensors", {}),
        ("mimi-pytorch-e351c8d8@125.safetensors", {}),
        ("codec.safetensors", {"mimi_name": "codec.safetensors"}),
    ],
)
def test_the_codec_beside_a_language_model(tmp_path, file, config):
    shutil.copy(FIXTURES / "kyutai/model.safetensors", tmp_path / file)
    shutil.copy(FIXTURES / "kyutai/config.json", tmp_path / "mimi.json")
    save_file({"text_emb.weight": np.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"mimi_config_name": "mimi.json", **config}))
    check_is_kyutais(Mimi.load(tmp_path, 5))
    check_is_kyutais(Mimi.load(tmp_path, 5, filename=file))
    with pytest.raises(nmm.FormatError, match="this is not Mimi"):
        Mimi.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("../x", nmm.FormatError, "must be a file of the model"), ("x", OSError, "'x', is not in")],
)
def test_a_config_that_names_a_wrong_file(tmp_path, name, error, message):
    with pytest.raises(error, match=f"mimi_name.*{message}"):
        Mimi.load(altered(tmp_path, config=lambda config: config.update(mimi_name=name)))


def test_every_tensor_is_needed_and_has_its_shape_checked(tmp_path):
    """Kernels trust these shapes."""
    original = load_file(altered(tmp_path, "transformers") / "model.safetensors")
    names = [name for name in original if not name.endswith("initialized")]
    assert len(names) > 60
    for number, name in enumerate(names):
        tensor, others = original[name], {key: original[key] for key in original.keys() - {name}}
        axes = range(min(tensor.ndim, 2))  # a convolution may have any number of taps
        longer = [np.concatenate([tensor, tensor], axis) for axis in axes]
        for variant, tensors in enumerate([others, *({**others, name: t} for t in longer)]):
            save_file(tensors, path := tmp_path / f"{number}-{variant}.safetensors")
            with pytest.raises(ValueError, match=r"missing|shape|no part|not Mimi|must be 1 to"):
                Mimi.load(path, 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "encoder.model.1.shortcut.conv.conv.weight",
            np.ones((6, 6, 1)),
            "has no place in the model",
        ),
        ("encoder.model.0.conv.conv.bias", np.full(6, np.nan), "NaN"),
        ("encoder.model.0.conv.conv.bias", np.ones(6, np.int8), "must hold floats"),
        ("encoder.model.0.conv.conv.weight", np.ones((6, 1, 0)), "must have shape"),
        ("encoder.model.3.conv.conv.weight", np.ones((12, 6, 3)), "twice its stride"),
        ("encoder.model.3.conv.conv.weight", np.ones((12, 6, 22000), "f2"), "65536 samples"),
    ],
)
def test_a_wrong_tensor(tmp_path, name, value, message):
    with pytest.raises(nmm.FormatError, match=message):
        Mimi.load(altered(tmp_path, tensors=lambda tensors: tensors | {name: value}), 5)


@pytest.mark.parametrize(
    ("name", "section", "key", "value"),
    [
        ("kyutai", "seanet", "pad_mode", "reflect"),
        ("kyutai", "seanet", "final_activation", "Tanh"),
        ("kyutai", "transformer", "positional_embedding", "sin"),
        ("kyutai", "transformer", "context", None),
        ("kyutai", "transformer", "context", 1 << 40),
        ("kyutai", "transformer", "max_period", "far"),
        ("transformers", None, "use_causal_conv", False),
        ("transformers", None, "hidden_act", "gelu_new"),
        ("transformers", None, "trim_right_ratio", 0.5),
        ("transformers", None, "num_key_value_heads", 1),
        ("transformers", "rope_parameters", "rope_type", "yarn"),
    ],
)
def test_a_setting_that_changes_the_maths_is_refused_by_name(tmp_path, name, section, key, value):
    def change(config):
        config.get(section, config)[key] = value

    with pytest.raises(nmm.FormatError, match=f"config.json: {key}"):
        Mimi.load(altered(tmp_path, name, config=change), 1)


def test_heads_must_fit_the_width(tmp_path):
    with pytest.raises(nmm.FormatError, match="36 can't be cut into 4 heads"):
        Mimi.load(altered(tmp_path, config=lambda c: c["transformer"].update(num_heads=4)), 1)


@pytest.mark.parametrize(
    ("codebooks", "error", "message"),
    [(0, ValueError, "at least 1"), (6, ValueError, "1 to 5 here, got 6"), (2.0, TypeError, "int")],
)
def test_a_wrong_number_of_codebooks(codebooks, error, message):
    with pytest.raises(error, match=f"Mimi.load: codebooks.*{message}"):
        Mimi.load(FIXTURES / "kyutai", codebooks)
