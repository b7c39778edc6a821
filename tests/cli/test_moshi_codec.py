"""`numbamm moshi codec`."""

import os
import re
import sys

import numpy as np
import pytest
import soundfile

from numbamm.cli import main
from tests.mimi.cases import FIXTURES, decibels, small, speech


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", speech()[24000:24997], 24000)
    (tmp_path / "out.wav").write_text("old")


def codec(*arguments):
    model = "--model", str(FIXTURES / "kyutai"), "--codebooks", "5"
    return main(["moshi", "codec", *model, *arguments])


@pytest.mark.slow
def test_the_round_trip_is_as_long_as_its_input(capsys):
    output = "out.wav"
    assert codec("in.wav", output) == 0
    mimi = small()[0]
    expected = mimi.decode(mimi.encode(speech()[24000:24997]))[:997].clip(-1, 1)
    assert decibels(soundfile.read(output)[0], expected) > 70
    assert re.fullmatch(
        rf"{output}: 0.04 s at 54.92 kbit/s \(5 codebooks\), [\d.]+ times real time\n",
        capsys.readouterr().out,
    )


def test_another_rate_and_format():
    soundfile.write("in.aiff", np.zeros((4410, 2)), 44100)
    assert codec("in.aiff", "out.flac") == 0
    info = soundfile.info("out.flac")
    assert (info.format, info.samplerate, info.channels, info.frames) == ("FLAC", 24000, 1, 2400)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.wav", "out.wav"], "No such file or directory: 'absent.wav'"),
        (["empty.wav", "out.wav"], "'empty.wav': the file is empty"),
        (["late-nan.wav", "out.wav"], "NaN"),
        (["in.wav", "out.txt", "--model", "./absent"], "must end in one of"),
        (["in.wav", "absent/out.wav", "--model", "./absent"], "No such file or directory"),
        (["in.wav", "./in.wav"], "would destroy a file of the input"),
        (["in.wav", "out.wav", "--codebooks", "9"], "1 to 5"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_output(arguments, message, capsys, tmp_path):
    (tmp_path / "empty.wav").touch()
    soundfile.write("late-nan.wav", [0.0] * 2500 + [np.nan], 1000, "FLOAT")
    before = sorted(os.listdir())
    assert codec(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == before
    assert (tmp_path / "out.wav").read_text() == "old"


@pytest.mark.parametrize("module", ["soundfile", "av"])
def test_a_missing_extra_says_what_to_install(module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert codec("in.wav", "out.wav") == 1
    assert f"needs {module}: pip install 'numbamm[moshi]'" in capsys.readouterr().err


def test_an_answer_never_overwrites_the_recording(tmp_path, capsys):
    soundfile.write(recording := tmp_path / "only-copy.wav", np.zeros(100), 24000)
    before = recording.read_bytes()
    assert main(["moshi", "run", str(recording), str(recording), f"--model={tmp_path}"]) == 1
    assert "would destroy a file of the input" in capsys.readouterr().err
    assert recording.read_bytes() == before
