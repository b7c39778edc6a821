"""`numbamm quantize --calibrate`."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import numbamm as nmm
from numbamm.cli import main
from numbamm.llm import LanguageModel
from numbamm.llm.calibration.layers import Calibration
from numbamm.llm.calibration.moments import Moments
from numbamm.llm.calibration.text import windows_of, write_windows
from numbamm.llm.conversion.plan import Conversion
from numbamm.llm.conversion.recipe import Recipe
from numbamm.llm.network import Network

from .cases import FIXTURES, TEXTS, rewritten, stored

TEXT = " ".join(TEXTS).replace("\r", "") * 3


def quantize(source, target, *options):
    return main(["quantize", str(source), str(target), "--format=q4_0", *map(str, options)])


def log_probabilities(path, windows):
    model = LanguageModel.load(path)
    logits = np.concatenate([model.start().feed(w, all_logits=True) for w in windows], dtype=float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama2", "qwen2", "qwen3_moe", "gemma3"])
def test_it_lowers_the_divergence_on_other_text_with_the_same_types(name, tmp_path):
    source, files = FIXTURES / name, [tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"]
    assert not quantize(source, files[0], "--override=token_embd.weight=keep")
    options = "--override=token_embd.weight=keep", "--calibrate", "--calibration-tokens=2048"
    assert not quantize(source, files[1], *options)
    windows = np.random.default_rng(1).integers(384, size=(40, 16))
    wanted = log_probabilities(source, windows)
    plain, calibrated = (
        (np.exp(wanted) * (wanted - log_probabilities(file, windows))).sum() for file in files
    )
    assert calibrated < 0.9 * plain
    assert files[0].stat().st_size == files[1].stat().st_size


def test_the_imatrix_has_each_matrixs_inputs_and_serves_as_importance(tmp_path, text):
    source, imatrix = FIXTURES / "llama3" / "converted.gguf", tmp_path / "imatrix.gguf"
    options = "--calibrate", text, "--save-imatrix", imatrix, "--override=token_embd.weight=keep"
    assert not quantize(source, tmp_path / "out.gguf", *options)
    reader, tensors = gguf.GGUFReader(imatrix), nmm.load(source)
    saved = {tensor.name: tensor.data for tensor in reader.tensors}
    matrices = [name for name in tensors if name.startswith("blk") and tensors[name].ndim == 2]
    assert set(saved) == {f"{name}.{part}" for name in matrices for part in ("in_sum2", "counts")}
    assert reader.fields["imatrix.datasets"].contents() == ["text.txt"]

    windows = windows_of(stored(source), TEXT, 16384)
    x = tensors["token_embd.weight"][windows.ravel()].astype(float)
    x *= tensors["blk.0.attn_norm.weight"] / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-6)
    assert_allclose(saved["blk.0.attn_k.weight.in_sum2"], [np.square(x).sum(axis=0)], 1e-4)
    assert saved["blk.1.ffn_down.weight.counts"].item() == windows.size
    assert not quantize(source, tmp_path / "out.gguf", "--importance", imatrix)


def test_the_written_text_is_seeded_and_is_the_models_own():
    model, counts = stored("llama3"), []
    windows = write_windows(model, 400, counts.append)
    assert windows.shape == (2, 200)
    assert sum(counts) == 400
    assert_array_equal(windows, write_windows(model, 400, int))
    predicted = log_probabilities(FIXTURES / "llama3", windows[:, :-1])
    surprise = -np.take_along_axis(predicted, windows[:, 1:].reshape(-1, 1), 1).mean()
    assert_allclose(surprise, -(np.exp(predicted) * predicted).sum(axis=1).mean(), atol=0.2)


def test_a_model_with_a_large_cache_writes_fewer_windows_at_once(monkeypatch):
    model, sizes, run = stored("llama3"), [], Network.run

    def measured(network, caches, *rest):
        sizes.append(sum(cache.nbytes for cache in caches))
        return run(network, caches, *rest)

    monkeypatch.setattr(Network, "run", measured)
    write_windows(model, 400, int)
    both, sizes[:] = max(sizes), []
    monkeypatch.setattr("numbamm.llm.calibration.text._CACHE_BYTES", both - 1)
    assert write_windows(model, 400, int).shape == (2, 200)
    assert max(sizes) == both / 2


def test_only_a_layer_is_held_though_the_file_begins_with_the_head(tmp_path):
    source, held = FIXTURES / "llama2" / "converted.gguf", []
    assert next(iter(nmm.load(source))) == "output.weight"
    recipe = Recipe("q4_0", None, (), {}, to_gguf=True)
    conversion = Conversion(source, tmp_path / "out.gguf", recipe, calibrate=True)
    model = conversion.model
    calibration = Calibration(model, conversion.steps, windows_of(model, TEXT, 64))
    conversion.write(lambda *_: held.append(len(calibration._ready)), calibration.apply)
    assert max(held) == 6  # the layer's other matrices
    assert set(nmm.load(tmp_path / "out.gguf")) == set(nmm.load(source))


def test_threads_limits_numpys_too(tmp_path, text, monkeypatch, set_threads):
    counts, add = set(), Moments.add

    def counting(*arguments):
        counts.update(
            each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"
        )
        add(*arguments)

    monkeypatch.setattr(Moments, "add", counting)
    with threadpool_limits(2, "blas"):
        assert not quantize(
            FIXTURES / "llama3", tmp_path / "out.gguf", "--calibrate", text, "--threads=1"
        )
    assert counts <= {1}


def test_a_drift_that_the_inputs_explain_is_taken_into_the_weights(rng):
    x, change = rng.standard_normal((30000, 100), np.float32), rng.standard_normal((7, 100))
    moments, weights = Moments(100), rng.standard_normal((7, 100))
    for rows in np.split(x, 10):
        moments.add(rows, (rows @ change.T).astype(np.float32))
    assert np.linalg.norm(moments.corrected(weights) - weights - change) < 0.07 * np.linalg.norm(
        change
    )


def test_a_drift_that_they_do_not_explain_adds_little_noise(rng):
    moments, x = Moments(100), rng.standard_normal((640, 100), np.float32)
    moments.add(x, rng.standard_normal((640, 50), np.float32))
    assert np.square(moments.corrected(np.zeros((50, 100)))).sum(axis=1).mean() < 0.03


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out.safetensors", ["--calibrate"], "must be a .gguf file of a model"),
        ("out.gguf", ["--calibrate", "--bare"], "must be a .gguf file of a model"),
        ("out.gguf", ["--calibrate", "--bare", "--dry-run"], "must be a .gguf file of a model"),
        ("out.gguf", ["--calibrate", "absent.txt"], "absent.txt"),
        ("out.gguf", ["--calibrate", "empty.txt"], "at least 32 tokens, got 0"),
        ("out.gguf", ["--calibrate", "--calibration-tokens=-1"], "at least 32 tokens"),
        ("out.gguf", ["--save-imatrix=imatrix.gguf"], "need --calibrate"),
        ("out.gguf", ["--calibrate", "--save-imatrix=out.gguf"], "written twice"),
        ("out.gguf", ["--calibrate", "text.txt", "--save-imatrix=text.txt"], "would destroy"),
    ],
)
def test_refusals_write_nothing(target, options, message, text, capsys, monkeypatch):
    monkeypatch.chdir(text.parent)
    text.with_name("empty.txt").touch()
    assert quantize(FIXTURES / "llama3", target, *options)
    assert message in capsys.readouterr().err
    assert {path.name for path in text.parent.iterdir()} == {"empty.txt", "text.txt"}
    assert text.read_text("utf-8") == TEXT


def test_a_model_that_overflows_is_refused(tmp_path, text, capsys):
    huge = {"blk.1.ffn_norm.weight": np.full(32, 1e30, np.float32)}
    rewritten(FIXTURES / "llama3" / "converted.gguf", tmp_path / "in.gguf", tensors=huge)
    assert quantize(tmp_path / "in.gguf", tmp_path / "out.gguf", "--calibrate", text)
    assert "NaN or infinity at 'blk.1.ffn_gate.weight'" in capsys.readouterr().err
    assert not (tmp_path / "out.gguf").exists()
