import json
import re
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

import numbamm as nmm
from numbamm.cli import main
from numbamm.llm.conversion.recipe import _FILE_TYPES

from ..dialects.makers import altered, decode, expected, raw, write
from ..io.test_importance import write_imatrix
from ..io.test_save import assert_same
from ..io.writers import info, posix, raw_gguf, write_gguf

SHAPES = {
    "blk.0.ffn_down.weight": (20, 256),
    "blk.0.ffn_up_exps.weight": (2, 5, 512),
    "blk.0.attn_q.weight": (20, 96),
    "blk.0.attn_norm.weight": (256,),
    "blk.0.ffn_gate_inp.weight": (2, 256),
    "odd\x1b.weight": (4, 7),
}
DOWN, EXPERTS, QUERY, NORM, ROUTER, ODD = SHAPES


@pytest.fixture
def weights(rng):
    floats = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    return floats | {"ids": np.ones((2, 256), np.int32)}


@pytest.fixture
def source(tmp_path, weights):
    def prepare(writer):
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_uint8("small", 3)
        writer.add_array("tokens", ["a", "b"])

    return write_gguf(tmp_path / "in.gguf", weights, prepare)


@pytest.fixture
def run(source, capsys):
    def run(*options, source=source, to="out.gguf"):
        target = source.parent / to
        assert main(["quantize", str(source), str(target), *map(str, options)]) == 0
        return nmm.load(target), capsys.readouterr().out

    return run


@pytest.fixture
def refused(source, capsys):
    def refused(match, *options, source=source):
        target = source.parent / "out.gguf"
        target.write_bytes(b"old")
        files = set(source.parent.iterdir())
        assert main(["quantize", str(source), str(target), *map(str, options)]) == 1
        (line,) = capsys.readouterr().err.rpartition("\r")[2].splitlines()
        assert re.search(match, line)
        assert (target.read_bytes(), set(source.parent.iterdir())) == (b"old", files)

    return refused


def formats(tensors):
    return [getattr(tensors[name], "format", None) or tensors[name].dtype for name in SHAPES]


def test_gguf_to_gguf(run, source, weights):
    tensors, report = run("--format", "Q4_K")
    assert list(tensors) == list(weights)
    for name, format in (DOWN, "q4_k"), (EXPERTS, "q4_k"), (QUERY, "q8_0"):
        assert_same(tensors[name], nmm.quantize(weights[name], format))
    for name in NORM, ROUTER, ODD, "ids":
        np.testing.assert_array_equal(tensors[name], weights[name], strict=True)
    changes = {"general.file_type": np.uint32(14), "general.quantization_version": np.uint32(2)}
    assert repr({**tensors.metadata}) == repr({**nmm.load(source).metadata, **changes})
    assert f"q8_0, because q4_k does not fit K = 96:\n  {QUERY}\n" in report
    assert "K = 7 does not fit q4_k or q8_0:\n  odd\\x1b.weight\n" in report
    assert ROUTER in report
    assert "not a llama.cpp model" not in report


def test_the_report_gives_the_error_that_gguf_finds(run, source, rng):
    w = rng.normal(size=(1100, 256)).astype(np.float16)
    tensors, report = run("--format", "q4_0", source=write_gguf(source, {"w": w}))
    restored = gguf.quants.dequantize(tensors["w"].to_blocks(), gguf.GGMLQuantizationType.Q4_0)
    error = np.linalg.norm(restored - w) / np.linalg.norm(w.astype(float))
    assert f"q4_0 1 281,600 0.6 0.2 4.50 {error:.2%}" in " ".join(report.split())


def test_many_layers_take_one_line(run, source):
    names = [f"blk.{n}.a" for n in range(12)] + [f"blk.{n}.b" for n in (0, 1, 2, 4)]
    write_gguf(source, dict.fromkeys(names, np.ones((1, 32), "f4")))
    tensors, report = run("--format", "q4_k")
    assert ":\n  blk.{0..11}.a\n  blk.{0,1,2,4}.b\n" in report
    assert tensors.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


def test_overrides_and_the_fallback(run, weights):
    overrides = ["*down*=keep", "*_exps*=bf16", f"{ROUTER}=q8_0", "blk.*=q4_k"]
    tensors, _ = run("--format=f16", "--fallback=q4_0", *(f"--override={o}" for o in overrides))
    assert formats(tensors) == ["f4", ml_dtypes.bfloat16, "q4_0", "f4", "q8_0", "f2"]
    np.testing.assert_array_equal(tensors[ODD], weights[ODD].astype("f2"))
    assert formats(run("--format=q4_0", "--override=blk.*=q8_0")[0])[4] == "f4"


def test_importance(run, weights, rng, tmp_path):
    vectors = {DOWN: rng.random(256, "f4") ** 4, EXPERTS: rng.random((2, 512), "f4") ** 4}
    write_imatrix(tmp_path / "imatrix", vectors)
    tensors, report = run("--format", "q4_0", "--importance", tmp_path / "imatrix")
    for name, vector in vectors.items():
        assert_same(tensors[name], nmm.quantize(weights[name], "q4_0", importance=vector))
        assert (tensors[name].to_blocks() != nmm.quantize(weights[name], "q4_0").to_blocks()).any()
    assert f"count alike:\n  {QUERY}\n" in report


def test_between_containers_and_over_the_input(run, weights, tmp_path):
    first, _ = run("--format=q8_0", "--bits=8", "--group-size=32", to="m.safetensors")
    assert first.metadata["tokens"] == '["a", "b"]'
    assert_same(first[ROUTER], nmm.quantize(weights[ROUTER], "q8_0"))
    second, report = run("--format=q4_k", source=tmp_path / "m.safetensors", to="m.safetensors")
    assert_same(second[DOWN], nmm.quantize(nmm.dequantize(first[DOWN]), "q4_k"))
    assert_same(second[QUERY], first[QUERY])
    assert "Quantized again" in report
    nmm.save(tmp_path / "m.safetensors", weights, metadata={})
    assert "not a llama.cpp model" in run("--format=q4_0", source=tmp_path / "m.safetensors")[1]


@pytest.mark.slow
def test_a_variant_is_quantized_again_only_if_another_is_asked_for(run, weights, tmp_path):
    three = "--format=affine", "--bits=3"
    first, _ = run(*three, "--group-size=32", to="m.safetensors")
    made = nmm.quantize(weights[QUERY], "affine", bits=3, group_size=32)
    np.testing.assert_array_equal(decode(first[QUERY]), decode(made))
    files = {"source": tmp_path / "m.safetensors", "to": "again.safetensors"}
    for options in three, (*three, "--group-size=32"):
        again, report = run(*options, **files)
        assert "Quantized again" not in report
        np.testing.assert_array_equal(decode(again[QUERY]), decode(made))
    usual = run("--format=affine", **files)[0][DOWN]
    assert (usual.format, usual.bits, usual.group_size) == ("affine", 4, 64)


@pytest.mark.parametrize("maker", ["gptq-act-order", "awq-gemm", "bitsandbytes-int8", "mlx"])
def test_a_makers_checkpoint(run, tmp_path, maker):
    folder = altered(tmp_path / "in", maker)
    kept, _ = run("--format=keep", source=folder, to="in/kept.safetensors")
    for name, weights in expected(maker).items():
        assert kept[name].format == nmm.load(folder)[name].format
        np.testing.assert_allclose(decode(kept[name]), weights, atol=0.01 * abs(weights).max())


def test_act_order_becomes_gguf_with_its_columns_in_place(run, tmp_path):
    tensors, report = run("--format=q8_0", source=altered(tmp_path / "in", "gptq-act-order"))
    weights = expected("gptq-act-order")["layer.weight"]
    restored = gguf.quants.dequantize(
        tensors["layer.weight"].to_blocks(), gguf.GGMLQuantizationType.Q8_0
    )
    np.testing.assert_allclose(restored, weights, atol=0.01 * abs(weights).max())
    assert "adds to that of gptq" in report


def test_biases_and_unexplained_scales_are_not_quantized(run, tmp_path, rng):
    stored = {"layer.ids": np.ones((4, 64), np.int8), "layer.table": np.ones((4, 64), "f4")}
    stored["experts.up_bias"] = rng.standard_normal((4, 64), np.float32)
    folder = write(tmp_path / "in", None, stored | {"head.weight": np.ones((4, 64), "f4")})
    tensors, report = run("--format=q8_0", source=folder, to="m.safetensors")
    for name, array in stored.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)
    assert tensors["head.weight"].format == "q8_0"
    assert "no config explains:\n  layer.table\n" in report


def test_a_makers_codes_without_their_config_are_refused(refused, tmp_path):
    folder = write(tmp_path / "in", None, raw("gptq-4bit")[1])
    refused("no config explains", "--format=q8_0", source=folder)


@pytest.mark.parametrize(
    ("match", "options"),
    [
        ("--format: can't write 'q9' to GGUF; the formats are q4_0", "--format=q9"),
        ("--fallback: can't write", "--format=q4_0 --fallback=q9"),
        ("'nf4' to GGUF, only to .safetensors", "--format=nf4"),
        ("'affine' to GGUF, only to .safetensors", "--format=q4_0 --override=*=affine"),
        ("'gptq' to GGUF, as it is only ever read", "--format=gptq"),
        ("PATTERN=FORMAT", "--format=q4_0 --override=q8_0"),
        ("no tensor matches 'attn_q'", "--format=q4_0 --override=attn_q=q8_0"),
        ("^numbamm quantize: q4_0 has bits=4, got 3", "--format=q4_0 --bits=3"),
        ("has group_size=32, got 64", "--format=q4_0 --group-size=64"),
        ("not for float16", "--format=f16 --bits=3"),
        ("No such file", "--format=q4_0 --importance=absent"),
    ],
)
def test_bad_options(refused, match, options):
    refused(match, *options.split())


def test_bad_importance(refused, tmp_path):
    for match, vectors in ("names no tensor", {"other": [1]}), (r"takes \(256,\)", {DOWN: [1]}):
        np.savez(tmp_path / "i.npz", **vectors)
        refused(match, "--format=q4_0", "--importance", tmp_path / "i.npz")


def test_bad_tensors(refused, source, weights, tmp_path):
    weights[QUERY][3, 4] = 1e30
    write_gguf(source, weights)
    refused(rf"'{QUERY}': quantize: w\[3, 4\]", "--format=q4_0")
    refused(f"'{QUERY}' is too large for float16", "--format=f16")
    source.write_bytes(raw_gguf(infos=[info(b"odd", [32, 2], 99)], data=bytes(32)))
    refused("'odd' has GGUF type 99", "--format=q4_0")
    nmm.save(tmp_path / "m.safetensors", {"mask": [True]})
    refused("'mask' is bool", "--format=q4_0", source=tmp_path / "m.safetensors")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
@pytest.mark.parametrize("part", [0, 1])
def test_no_file_of_a_split_input_is_overwritten(tmp_path, capsys, container, part):
    paths = [tmp_path / f"m-0000{number}-of-00002.{container}" for number in (1, 2)]
    for number, path in enumerate(paths):

        def prepare(writer, number=number):
            writer.add_uint16("split.no", number)
            writer.add_uint16("split.count", 2)

        tensors = {f"w{number}": np.ones((2, 32), "f4")}
        write_gguf(path, tensors, prepare) if container == "gguf" else nmm.save(path, tensors)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w0": paths[0].name, "w1": paths[1].name}}))
    before, model = contents(tmp_path), paths[0] if container == "gguf" else index
    assert main(["quantize", str(model), str(paths[part]), "--format=q4_0"]) == 1
    assert "would destroy a file of the input" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_importance_file_is_not_overwritten(source, tmp_path, capsys):
    nmm.save(vectors := tmp_path / "i.safetensors", {DOWN: np.ones(256)})
    assert main(["quantize", str(source), str(vectors), "--format=q4_0", f"--imatrix={vectors}"])
    assert "would destroy" in capsys.readouterr().err
    assert list(nmm.load(vectors)) == [DOWN]


@posix
def test_a_blob_of_the_hubs_cache_is_not_overwritten(source, tmp_path, capsys):
    repository = tmp_path / "models--a--b"
    link, blob = repository / "snapshots/0f/m.gguf", repository / "blobs/e3"
    for path in link, blob:
        path.parent.mkdir(parents=True)
    link.symlink_to(source.rename(blob))
    before = contents(tmp_path)
    assert main(["quantize", str(link), str(link), "--format=q4_0"]) == 1
    assert "cache of downloads" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_there_is_no_bar_unless_on_a_terminal(source, tmp_path, capsys):
    assert main(["quantize", str(source), str(tmp_path / "out.gguf"), "--format=f16"]) == 0
    assert not capsys.readouterr().err


def test_gpt2s_matrices_keep_their_shape_and_are_named(run, tmp_path, rng):
    shapes = {"h.0.attn.c_attn.weight": (32, 96), "h.0.attn.c_proj.weight": (32, 32)}
    model = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    nmm.save(tmp_path / "m.safetensors", model | {"wte.weight": np.ones((50, 32), "f4")})
    np.savez(tmp_path / "i.npz", **{name: rng.random(32) ** 8 for name in shapes})
    options = "--format=q4_0", "--importance", tmp_path / "i.npz"
    tensors, report = run(*options, source=tmp_path / "m.safetensors", to="q.safetensors")
    for name, matrix in model.items():
        assert_same(tensors[name], nmm.quantize(matrix, "q4_0"))
    assert "is x @ q:\n  h.0.attn.c_attn.weight\n  h.0.attn.c_proj.weight\n\n" in report


def test_file_types_are_ggufs():
    ours = {name.replace("float", "f"): value for name, value in _FILE_TYPES.items()}
    del ours["q2_0"]  # newer than the package
    for name, value in ours.items():
        assert re.fullmatch(rf"[A-Z]+_{name}(_S|_MOE)?", gguf.LlamaFileType(value).name, re.I)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_peak_memory_does_not_follow_the_model(tmp_path, rng, suffix):
    w = rng.normal(size=(512, 1024)).astype(np.float32)
    nmm.save(tmp_path / f"small.{suffix}", {"w": w})
    nmm.save(tmp_path / f"large.{suffix}", {f"w{n}": w for n in range(80)})
    code = f"""
import re, pathlib, numbamm.cli
def peak(model):
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    assert not numbamm.cli.main(["quantize", model, "{tmp_path}/out.{suffix}", "--format=q8_0"])
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
small = [peak("{tmp_path}/small.{suffix}") for _ in range(2)][-1]
print(peak("{tmp_path}/large.{suffix}") - small)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", code]).split()[-1])
    assert growth < 20_000  # KiB, where the input has 168 MB and the output 45


def test_nvfp4_has_a_scale_wherever_llama_cpp_reads_one(run, tmp_path, weights):
    small = {name: 1e-4 * weights[name] for name in (DOWN, EXPERTS)}
    source = write_gguf(
        tmp_path / "small.gguf",
        small | {"blk.0.attn_q_a.weight": weights[DOWN]},
        lambda w: w.add_block_count(1),
    )
    tensors, _ = run("--format", "nvfp4", source=source)
    assert [q.format for q in tensors.values()] == ["nvfp4", "nvfp4", "q8_0"]
    stored = nmm.load(tmp_path / "out.gguf", stored=True)
    for name, w in small.items():
        assert stored[name.replace("weight", "scale")].shape == (w.shape[:-2] or (1,))
        assert np.linalg.norm(np.asarray(tensors[name]) - w) < 0.09 * np.linalg.norm(w)
