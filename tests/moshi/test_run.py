"""`numbamm moshi run`, on small random models and a small random codec."""

import re
import shutil

import numpy as np
import pytest
import soundfile

import numbamm as nmm
from numbamm.cli import main
from numbamm.moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState, MoshiLm, recording
from tests.mimi.cases import FIXTURES as CODECS
from tests.moshi.cases import converse
from tests.moshi.test_loading import copy
from tests.moshi.tokenizers import tokenizer
from tests.processes import ROOT

CODEC = CODECS / "transformers"  # 4 codebooks of 32, and 1200 frames a second
FRAME = 20


@pytest.fixture
def speech(tmp_path, rng):
    pcm = rng.uniform(-0.5, 0.5, 50 * FRAME - 7).astype(np.float32)
    soundfile.write(tmp_path / "in.wav", pcm, 24000, "FLOAT")
    return pcm


def model(folder, name, **changes):
    copy(folder, name, tokenizer_name="words.model", **changes)
    (folder / "words.model").write_bytes(tokenizer(48))
    return folder


def run(folder, *arguments):
    options = "--model", folder, *(() if (folder / "mimi.json").exists() else ("--mimi", CODEC))
    return main(["moshi", "run", *map(str, (folder / "in.wav", *arguments, *options))])


def test_moshi_answers_as_the_library_does_with_the_codec_that_it_ships(tmp_path, speech, capsys):
    model(tmp_path, "moshi", mimi_name="mimi.safetensors", mimi_config_name="mimi.json")
    shutil.copy(CODEC / "model.safetensors", tmp_path / "mimi.safetensors")
    shutil.copy(CODEC / "config.json", tmp_path / "mimi.json")
    assert run(tmp_path, tmp_path / "out.wav", "--seed", 4, "--silence", 0.01) == 0

    lm, mimi = MoshiLm.load(tmp_path), Mimi.load(CODEC, 2)
    samplers = LogitsProcessor(0.7, 25, 4), LogitsProcessor(0.8, 250, 5)
    state = MoshiGenState(None, *samplers, GenerateConfig.for_model(lm))
    frames = converse(lm, state, mimi.encode(np.pad(speech, (0, 7 + 13 * FRAME))).T)
    reply, rate = soundfile.read(tmp_path / "out.wav")
    assert (len(reply), rate) == (62 * FRAME, 24000)
    np.testing.assert_allclose(reply, mimi.decode(np.transpose(frames)).clip(-1, 1), atol=1e-4)
    out, err = capsys.readouterr()
    assert out == lm.decode_text(state.text_tokens()).lstrip() + "\n"
    assert re.fullmatch(r"63 frames in .* frames per second, .* times real time\n", err)


def test_hibiki_is_told_of_the_end_and_runs_until_its_own(tmp_path, speech, monkeypatch):
    heard, request = [], MoshiGenState._request

    def ending_at_5_and_60(state, call, lm, token, codes, _forced):
        heard.append(list(codes))
        return request(state, call, lm, token, codes, 2 if state.step_idx() in (5, 60) else 3)

    monkeypatch.setattr(MoshiGenState, "_request", ending_at_5_and_60)
    assert run(model(tmp_path, "hibiki"), tmp_path / "out.flac", "--guidance", 3) == 0
    assert [n for n, codes in enumerate(heard[1:]) if 32 in codes] == [50]
    assert soundfile.info(tmp_path / "out.flac").frames == 61 * FRAME

    monkeypatch.setattr(recording, "MOST_TRAILING_FRAMES", 4)
    assert run(tmp_path, tmp_path / "out.flac") == 0
    assert soundfile.info(tmp_path / "out.flac").frames == 55 * FRAME


def test_stt_prints_words_at_the_times_they_were_spoken(tmp_path, speech, capsys, monkeypatch):
    timing = {"audio_delay_seconds": 0.1, "audio_silence_prefix_seconds": 0.05}
    model(tmp_path, "stt", n_q=4, delays=[0] * 5, stt_config=timing)
    tensors = nmm.load(tmp_path)
    nmm.save(
        tmp_path / "model.safetensors", {n: tensors[n] for n in tensors if n != "emb.4.weight"}
    )
    lm, request = MoshiLm.load(tmp_path), MoshiGenState._request
    said = {299: 0, 539: 0, 779: 0}
    for first, word in (300, "quick"), (540, "fox"):
        said |= dict(enumerate(lm.encode_text(word), first))
    monkeypatch.setattr(
        MoshiGenState, "_request", lambda s, *a: request(s, *a[:-1], said.get(s.step_idx(), 3))
    )
    assert run(tmp_path) == 0
    out, err = capsys.readouterr()
    assert out == "    0.10     0.30  quick\n    0.30     0.50  fox\n"
    assert err.startswith(f"{60 + 50 + 120 + 1200} frames")

    assert run(tmp_path, tmp_path / "out.wav") == 1
    assert "only transcribes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        ("in.wav", [], "the file is empty"),
        ("words.model", [], "not a SentencePiece model"),
        ("model.safetensors", [], "the file is empty"),
        ("model.safetensors", ["out.txt"], r"\.wav"),
        (None, ["--quantize", "q9"], "unknown format"),
        (None, ["--context", 9], "at most 8"),
        ("model.safetensors", ["absent/out.wav"], "No such file"),
        ("model.safetensors", ["--temperature", -1], "temperature"),
        ("model.safetensors", ["--seed", -1], "seed"),
        ("model.safetensors", ["--context", 0], "context"),
    ],
)
def test_a_failure_is_one_line(tmp_path, speech, capfd, spoil, arguments, message):
    model(tmp_path, "moshi")
    if spoil:
        (tmp_path / spoil).write_bytes(b"")
    assert run(tmp_path, *arguments) == 1
    assert re.fullmatch(f"numbamm moshi: .*{message}.*\n", capfd.readouterr().err)


def test_the_manuals_conversation_runs_on_small_models(tmp_path, capsys):
    """Its block isn't marked as Python, or the docs' own test would download 15 GB."""
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/moshi.md").read_text("utf-8"), re.DOTALL)
    code = code.replace('"kyutai/moshiko-pytorch-bf16", quantize="q4_k"', "folder")
    names = {"folder": model(tmp_path, "moshi"), "codec": CODEC}
    exec(code.replace('"kyutai/mimi"', "codec"), names)
    assert len(names["reply"]) == 24000 // FRAME - 1
    assert capsys.readouterr().out == names["lm"].decode_text(names["state"].text_tokens())
