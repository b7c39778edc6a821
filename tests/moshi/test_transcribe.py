"""Words and their times, and `numbamm moshi transcribe`, with a random model told what to say."""

import io
import json
import os

import av
import numpy as np
import pytest
import soundfile

import numbamm as nmm
from numbamm.cli import main
from numbamm.moshi import Mimi, MoshiGenState, MoshiLm, Word, transcribe
from numbamm.moshi.transcripts import WRITERS
from numbamm.moshi.words import WordFinder
from tests.moshi.test_run import CODEC, model

RATE = 1200  # frames a second, of the small codec
LATE = 180  # steps: the silence before the audio, and the model's delay


def stt_model(folder):
    timing = {"audio_delay_seconds": 0.1, "audio_silence_prefix_seconds": 0.05}
    model(folder, "stt", n_q=4, delays=[0] * 5, stt_config=timing)
    tensors = nmm.load(folder)
    kept = {name: np.array(tensors[name]) for name in tensors if name != "emb.4.weight"}
    del tensors
    nmm.save(folder / "model.safetensors", kept)
    return folder


def script(monkeypatch, lm, words, late=LATE, interrupt=None):
    """Have every conversation announce and say each word at its time in seconds."""
    said, request = {}, MoshiGenState._request
    for seconds, word in words.items():
        said |= dict(enumerate([0, *lm.encode_text(word)], late + round(seconds * RATE) - 1))

    def forcing(state, call, lm, text, audio, _forced):
        if state.step_idx() == interrupt:
            raise KeyboardInterrupt
        return request(state, call, lm, text, audio, said.get(state.step_idx(), 3))

    monkeypatch.setattr(MoshiGenState, "_request", forcing)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return stt_model(tmp_path_factory.mktemp("stt"))


@pytest.fixture
def lm(folder, monkeypatch):
    monkeypatch.setattr("numbamm.moshi.recording._STT_MARGIN_SECONDS", 0.01)
    return MoshiLm.load(folder)


def run(folder, *arguments):
    return main(
        ["moshi", "transcribe", *map(str, (*arguments, "--model", folder, "--mimi", CODEC))]
    )


def test_a_word_is_known_within_a_second_however_long_the_pause(lm):
    finder, (quick, fox) = WordFinder(lm, 10.0), map(lm.encode_text, ["quick", "fox"])
    tokens = [3] * 10 + [0, *quick] + [3] * 600 + [*fox, *quick, 3, 0]
    found = [(n, word) for n, token in enumerate(tokens) for word in finder.add(token)]
    late = (610 + len(quick)) / 10
    assert [word for _, word in found if isinstance(word, Word)] == [
        ("quick", 1.0, 2.0),
        ("fox", late, pytest.approx(late + len(fox) / 10)),
        ("quick", pytest.approx(late + len(fox) / 10), (len(tokens) - 1) / 10),
    ]
    assert [n for n, _ in found[:2]] == [11 + len(quick), 20]


def test_samples_and_a_file_give_the_words_at_their_times(lm, monkeypatch, tmp_path):
    script(monkeypatch, lm, {0.05: "quick", 0.1: "fox"})
    soundfile.write(tmp_path / "a.flac", pcm := np.zeros(3600), 24000)
    for source in pcm, tmp_path / "a.flac":
        words = list(transcribe(lm, source, mimi=Mimi.load(CODEC, 4)))
        assert words == [("quick", 0.05, 0.1), ("fox", 0.1, 0.15)]
    with pytest.raises(ValueError, match="needs 4 of 32"):
        transcribe(lm, pcm, mimi=Mimi.load(CODEC, 2))
    with pytest.raises(ValueError, match="moshi model"):
        transcribe(MoshiLm.load(model(tmp_path, "moshi")), pcm)


def test_a_batch_gives_what_each_file_does_alone_and_outlives_a_bad_one(
    lm, folder, rng, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, length in ("a", 900), ("b", 3000), ("c", 40):
        soundfile.write(f"{name}.wav", rng.uniform(-1, 1, length), 24000)
    (tmp_path / "bad.wav").write_text("<html>" * 99)
    names, options = ["a.wav", "bad.wav", "b.wav", "c.wav"], ["--output-format", "json"]
    assert run(folder, *names, *options, "--batch", 2) == 1
    assert "bad.wav" in capsys.readouterr().err
    assert not os.path.exists("bad.json")
    for name in "abc":
        assert run(folder, f"{name}.wav", *options) == 0
        alone = json.loads(capsys.readouterr().out)
        assert alone == json.loads((tmp_path / f"{name}.json").read_text())
        assert alone
    for arguments, message in (names, "--overwrite"), (["x/d.wav", "d.mp3"], "both"):
        assert run(folder, *arguments, *options) == 1
        assert message in capsys.readouterr().err


def test_ctrl_c_keeps_what_was_transcribed(lm, folder, tmp_path, monkeypatch):
    script(monkeypatch, lm, {0.05: "quick", 0.1: "fox"}, interrupt=LATE + 150)
    soundfile.write(tmp_path / "a.wav", np.zeros(48000), 24000)
    assert run(folder, tmp_path / "a.wav", "--output-format=json", "--output-dir", tmp_path) == 130
    words = json.loads((tmp_path / "a.json").read_text())
    assert [word["text"] for word in words] == ["quick", "fox"]


@pytest.mark.parametrize(("suffix", "marked"), [("srt", "\u2039b\u203a&"), ("vtt", "<b>&")])
def test_ffmpeg_reads_the_subtitles(suffix, marked):
    writer = WRITERS[suffix](file := io.StringIO())
    for word in ("Hi", 0.5, 1), ("there.", 1, 1.25), ("<b>&", 1.25, 2), ("later", 3661, 3662.5):
        writer.add(Word(*word))
    writer.finish()
    with av.open(io.BytesIO(file.getvalue().encode()), "r") as subtitles:
        packets = [packet for packet in subtitles.demux() if packet.size]
        cues = [(p.pts, p.duration, p.decode()[0].dialogue.decode()) for p in packets]
    assert cues == [(500, 750, "Hi there."), (1250, 750, marked), (3661000, 1500, "later")]


def test_text_has_a_line_for_each_sentence_and_no_control_characters():
    writer = WRITERS["txt"](file := io.StringIO())
    for text in "Hi", "there.", "\x1b[2J":
        writer.add(Word(text, 0, 0))
    writer.finish()
    assert file.getvalue() == "Hi there.\n\\x1b[2J\n"
