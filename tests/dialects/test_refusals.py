"""What we don't read is refused by name, and damage is never misread."""

import contextlib
import json

import ml_dtypes
import numpy as np
import pytest

import numbamm as nmm

from .makers import FIXTURES, MODELS, altered, decode, raw, write


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        ("gptq-4bit", {"quant_method": "exl3"}, "quant_method 'exl3'"),
        ("gptq-4bit", {"quant_method": "a\x1b[2J"}, r"a\\x1b"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4bit", {"is_marlin_format": True}, "marlin"),
        ("gptq-4bit", {"format": "bitblas"}, "bitblas"),
        ("gptq-4bit", {"format": "gptq_p"}, "gptq_p"),
        ("gptq-4bit", {"format": "gptq_v2"}, "disagree"),
        ("gptq-4bit", {"pack_dtype": "int16"}, "int16"),
        ("gptq-4bit", {"bits": 5}, "bits '5'"),
        ("gptq-4bit", {"group_size": 0}, "group_size"),
        ("awq-gemm", {"version": "gemv_fast"}, "gemv_fast"),
        ("awq-gemm", {"version": "marlin"}, "marlin"),
        ("awq-gemm", {"backend": "llm-awq"}, "llm-awq"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"weight_block_size": [128]}, "weight_block_size"),
        ("mlx", {"mode": "mxfp6"}, "mxfp6"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("compressed-w4", {"format": "marlin-24"}, "marlin-24"),
        ("compressed-w4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("compressed-w4", {"transform_config": {"config_groups": {"u": {}}}}, "transformed"),
    ],
)
def test_a_dialect_that_we_do_not_read(tmp_path, model, settings, named):
    with pytest.raises(nmm.FormatError, match=named):
        nmm.load(altered(tmp_path, model, settings))


def test_hqq_along_axis_0():
    with pytest.raises(nmm.FormatError, match="axis 0"):
        nmm.load(FIXTURES / "refused-hqq-axis-0")["layer.weight"]


def test_a_damaged_quantization_config(tmp_path):
    config = altered(tmp_path, "awq-gemm") / "config.json"
    config.write_text(config.read_text()[:-5])
    with pytest.raises(nmm.FormatError, match="not valid JSON"):
        nmm.load(tmp_path)


def test_two_tensors_with_one_name(tmp_path):
    with pytest.raises(nmm.FormatError, match="in the file too"):
        nmm.load(altered(tmp_path, "awq-gemm", (), {"weight": np.ones(2)}))


def nf4_state(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [20, 128]} | changes
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return {"nf4.weight.quant_state.bitsandbytes__nf4": text}


@pytest.mark.parametrize(
    ("model", "tensors", "problem"),
    [
        ("gptq-4bit", {"g_idx": np.arange(256) // 100}, "scales"),
        ("gptq-4bit", {"g_idx": np.arange(256) // 128 * 7}, "equal size"),
        ("gptq-act-order", {"g_idx": None}, "g_idx' is missing"),
        ("compressed-w4-asymmetric", {"weight_zero_point": None}, "zero_point' is missing"),
        ("compressed-w3-asymmetric", {"weight_packed": np.ones((20, 10), "i4")}, "padding"),
        ("compressed-nvfp4", {"weight_global_scale": np.zeros(1, "f4")}, "out of range"),
        ("compressed-mxfp4", {"weight_scale": np.full((8, 3), 255, "u1")}, "NaN"),
        ("modelopt-nvfp4", {"weight_scale": np.full((20, 11), 0xB8, "u1")}, "negative"),
        ("fp8", {"weight": np.ones((24, 256), ml_dtypes.float8_e5m2)}, "float8_e5m2"),
        ("modelopt-fp8", {"weight_scale": np.ones((1, 20), "f4")}, "must fit one"),
        ("bitsandbytes-int8", {"weight_format": np.array(2, "u1")}, "weight_format 2"),
        ("bitsandbytes-4bit", {"nf4.weight.quant_map": np.ones(16, "f4")}, "quant_map"),
        ("bitsandbytes-4bit", nf4_state(shape=[1 << 40, 1 << 40]), "not 4-bit weights"),
        ("bitsandbytes-4bit", nf4_state(shape=[-20, -128]), "positive"),
        ("bitsandbytes-4bit", nf4_state(blocksize=0), "blocksize"),
        ("bitsandbytes-4bit", nf4_state(packing_format_for_cpu=True), "packing_format_for_cpu"),
        ("hqq", {"bits_4.packing": np.frombuffer(b"print(1)", "u1")}, "print"),
        ("hqq", {"bits_4.quant_zero": np.array(1, "u1")}, "quant_zero"),
        ("hqq", {"bits_6.nbits": np.array(5, "i4")}, "more than 5 bits"),
    ],
)
def test_a_layer_that_we_do_not_read(tmp_path, model, tensors, problem):
    checkpoint = nmm.load(altered(tmp_path, model, (), tensors))
    with pytest.raises(nmm.FormatError, match=problem):
        dict(checkpoint)


def damaged(tensor, rng):
    noise = rng.integers(0, 256, tensor.nbytes, np.uint8).view(tensor.dtype).reshape(tensor.shape)
    yield from (None, noise, np.zeros_like(tensor), tensor[None], tensor.T, tensor.reshape(-1))
    yield from (tensor.reshape(-1)[:0], np.zeros((), tensor.dtype))
    yield np.ones(tensor.shape, rng.choice(["u1", "i1", "i4", "u4", "f4", "f8", "?"]))
    if tensor.ndim:
        yield from (tensor[1:], tensor[..., 1:], np.concatenate([tensor, tensor], axis=-1))


def use(folder):
    """Every layer either is refused or can be repacked in full."""
    with contextlib.suppress(nmm.FormatError):
        for q in nmm.load(folder).values():
            if isinstance(q, nmm.QuantizedArray):
                layout, panels, _, rows, columns = q._matrix.panel_rows()
                assert panels.shape == (-(-rows // 16), layout.blocks_in(columns))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_damage_to_any_tensor_gives_no_error_but_ours(tmp_path, model, rng):
    (config, tensors), (file,) = raw(model), (FIXTURES / model).glob("*config.json")
    stems = sorted({name.split(".")[0] for name in tensors})
    for stem in rng.permutation(stems)[:3]:
        layer = {name: t for name, t in tensors.items() if name.startswith(f"{stem}.")}
        for name, tensor in layer.items():
            for replacement in damaged(tensor, rng):
                changed = {k: v for k, v in (layer | {name: replacement}).items() if v is not None}
                use(write(tmp_path, config, changed, file.name))


def variations(value):
    """A JSON value with each of its parts in turn replaced by something else."""
    yield from (None, True, -1, 3, 1 << 70, 0.5, "x", [], [1, 1], {}, {"x": 1})
    for key, part in value.items() if isinstance(value, dict) else ():
        yield from (value | {key: other} for other in variations(part))


@pytest.mark.parametrize(
    "model", ["gptq-act-order", "awq-gemv", "fp8", "mlx", "modelopt-fp8", "compressed-fp8-block"]
)
def test_damage_to_a_config_gives_no_error_but_ours(tmp_path, model):
    config, tensors = raw(model)
    if model == "mlx":
        config = {"quantization": config["quantization"]}
    write(tmp_path, None, tensors)
    for changed in variations(config):
        (tmp_path / "config.json").write_text(json.dumps(changed))
        use(tmp_path)


def test_a_bad_layer_leaves_the_others_readable(tmp_path):
    tensors = nmm.load(altered(tmp_path, "mlx", (), {"bits_2.biases": None}))
    with pytest.raises(nmm.FormatError, match=r"'bits_2\.biases' is missing"):
        tensors["bits_2.weight"]
    assert decode(tensors["bits_3.weight"]).any()
