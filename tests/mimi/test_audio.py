"""Audio files as people have them."""

import io
import os
import struct
import sys
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

import numbamm as nmm
from numbamm.moshi.audio import AudioReader, writing_audio
from tests.processes import run_python

from .cases import decibels, speech

SUFFIXES = ".wav", ".flac", ".ogg", ".opus", ".mp3"
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's files")


def tone(rate, seconds=1.5):
    times = np.arange(round(rate * seconds)) / rate
    return 0.4 * np.sin(2 * np.pi * 440 * times) * np.sin(np.pi * times / seconds)


def read(path, rate=24000):
    with AudioReader(path) as audio:
        blocks = list(audio.blocks(rate, 1920))
    assert {len(block) for block in blocks[:-1]} <= {1920}
    assert blocks[0].dtype == np.float32
    return np.hstack(blocks)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "least"),
    [
        ("a.wav", "PCM_U8", 8000, 1, 25),
        ("a.wav", "ULAW", 8000, 2, 30),
        ("a.wav", "PCM_16", 24000, 1, 70),
        ("a.WAV", "PCM_24", 44100, 2, 80),
        ("a.wav", "PCM_32", 11026, 3, 80),
        ("a.wav", "FLOAT", 96000, 6, 80),
        ("a.wav", "DOUBLE", 192000, 1, 80),
        ("a.aiff", "PCM_16", 22050, 2, 70),
        ("é 音.flac", "PCM_24", 48000, 2, 80),
        ("a.ogg", "VORBIS", 32000, 2, 25),
        ("a.ogg", "OPUS", 48000, 1, 25),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2, 25),
    ],
)
def test_any_rate_channels_and_type(tmp_path, name, subtype, rate, channels, least):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    pcm = read(tmp_path / name)
    assert 36000 - len(pcm) in (range(100) if subtype == "VORBIS" else [0])  # FFmpeg cuts its end
    assert decibels(pcm, tone(24000)[: len(pcm)]) > least


def test_mp3_has_no_seams(tmp_path):
    soundfile.write(tmp_path / "a.mp3", speech()[:120000], 24000)
    assert decibels(read(tmp_path / "a.mp3"), soundfile.read(tmp_path / "a.mp3")[0]) > 100


def mp3(pcm, rate=48000):
    soundfile.write(file := io.BytesIO(), pcm, rate, format="MP3")
    return file.getvalue()


def ape_tag(items):
    header, footer = (
        struct.pack("<8s4I8x", b"APETAGEX", 2000, len(items) + 32, 1, flags << 29)
        for flags in (5, 4)
    )
    return header + items + footer


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_files_joined_end_to_end(tmp_path, subtype):
    links = []
    for _ in range(3):
        soundfile.write(file := io.BytesIO(), tone(24000), 24000, subtype, format="OGG")
        links.append(file.getvalue())
    (tmp_path / "a.ogg").write_bytes(b"".join(links))
    energy = np.square(read(tmp_path / "a.ogg")).sum()
    assert energy == pytest.approx(3 * np.square(tone(24000)).sum(), rel=0.05)


@pytest.mark.parametrize(
    "between",
    [
        b"",
        b"TAG" + bytes(125),
        b"ID3\3\0\0\0\0\0\x20" + bytes(32),
        ape_tag(b"x" * 9000),
        bytes(9000),
    ],
    ids=["nothing", "ID3v1", "ID3v2", "APE", "padding"],
)
def test_mp3_files_joined_end_to_end(tmp_path, between):
    (tmp_path / "a.mp3").write_bytes(3 * (mp3(tone(48000)) + between))
    joined = read(tmp_path / "a.mp3")  # the encoder's padding stays between the parts
    assert len(joined) / 24000 == pytest.approx(4.5, abs=0.2)
    assert np.square(joined).sum() == pytest.approx(3 * np.square(tone(24000)).sum(), rel=0.05)
    (tmp_path / "a.mp3").write_bytes(mp3(tone(48000)) + between + mp3(tone(16000), 16000))
    assert len(read(tmp_path / "a.mp3")) / 24000 == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize(("skipped", "end"), [(0, b""), (5, b"TAG" + bytes(125)), (0, None)])
def test_mp3_whose_first_frame_belies_its_length(tmp_path, rng, skipped, end):
    """A varying bit rate with no header, as an encoder leaves in a pipe, or cutting does."""
    data = mp3(np.r_[rng.uniform(-0.5, 0.5, 12000), tone(48000, 3.75)])
    data = data[data.index(data[:2], 4) + skipped :]
    (tmp_path / "a.mp3").write_bytes(data[:-50] if end is None else data + end)
    assert soundfile.info(tmp_path / "a.mp3").duration < 2
    assert len(read(tmp_path / "a.mp3")) / 24000 == pytest.approx(4, abs=0.06)


def test_mp3_with_other_data_after_it(tmp_path):
    (tmp_path / "a.mp3").write_bytes(mp3(tone(48000)) + 3 * (b"\xff\xe2" + 40 * b"\xff"))
    assert decibels(read(tmp_path / "a.mp3"), tone(24000)) > 25


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "aac"), ("a.mp4", "aac"), ("a.webm", "libopus")]
)
def test_what_phones_and_cameras_record(tmp_path, name, codec):
    with av.open(tmp_path / name, "w") as file:
        sound = file.add_stream(codec, 48000, layout="mono")
        if name == "a.mp4":
            video = file.add_stream("mpeg4", 25, width=16, height=16)
            file.mux([*video.encode(av.VideoFrame(16, 16)), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(np.float32([tone(48000)]), "flt", "mono")
        frame.rate, frame.pts = 48000, 0
        file.mux([*sound.encode(frame), *sound.encode(None)])
    assert decibels(read(tmp_path / name)[:36000], tone(24000)) > 20


def test_a_playlist_opens_nothing_else(tmp_path):
    soundfile.write(tmp_path / "b.wav", tone(24000), 24000)
    (tmp_path / "a.wav").write_text("ffconcat version 1.0\nfile b.wav\n")
    with pytest.raises(nmm.FormatError):
        read(tmp_path / "a.wav")


@posix_only
@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_a_pipe_is_read_as_it_arrives(tmp_path, format):
    soundfile.write(file := io.BytesIO(), speech()[:240000], 24000, format=format)
    os.mkfifo(tmp_path / "pipe")
    data, has_come = file.getvalue(), threading.Event()

    def feed():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            pipe.write(data[: len(data) // 2])
            waited.append(has_come.wait(120))

    waited, feeder = [], threading.Thread(target=feed)
    feeder.start()
    with AudioReader(tmp_path / "pipe") as audio:
        blocks = audio.blocks(24000, 1920)
        count = 61 if format == "WAV" else 30  # 62 have been sent, but FLAC is read far ahead
        assert audio.is_live
        assert len(np.hstack([next(blocks) for _ in range(count)])) == 1920 * count
        has_come.set()
    feeder.join()
    assert waited == [True]


@posix_only
@pytest.mark.parametrize(
    ("format", "subtype", "channels", "stated"),
    [
        ("WAV", "PCM_16", 1, None),
        ("WAV", "PCM_16", 1, 0),
        ("WAV", "PCM_U8", 2, 0xFFFFFFFF),
        ("WAVEX", "PCM_24", 2, None),
        ("WAV", "PCM_32", 1, None),
        ("WAV", "FLOAT", 1, None),
    ],
)
def test_a_wav_on_a_pipe_is_read_from_its_start(tmp_path, format, subtype, channels, stated):
    samples = np.tile(speech()[24000:36000, None], channels)
    soundfile.write(path := tmp_path / "a.wav", samples, 24000, subtype, format=format)
    header, _, body = path.read_bytes().partition(b"data")
    header += b"note\3\0\0\0odd\0data"
    header += body[:4] if stated is None else struct.pack("<I", stated)
    body, tags = body[4:], b"note\4\0\0\0tags" if stated is None else b""
    os.mkfifo(tmp_path / "pipe")
    has_come, waited = threading.Event(), []

    def feed():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            for piece in header[:7], header[7:], body[: len(body) // 2]:  # a quarter of a second
                pipe.write(piece)
            waited.append(has_come.wait(120))
            pipe.write(body[len(body) // 2 :] + tags)

    (feeder := threading.Thread(target=feed)).start()
    with AudioReader(tmp_path / "pipe") as audio:
        blocks = audio.blocks(24000, 1920)
        first = next(blocks)
        has_come.set()
        assert np.array_equal(np.hstack([first, *blocks]), read(path))
    feeder.join()
    assert waited == [True]


@posix_only
@pytest.mark.parametrize("data", [b"RIFF\0\0\0\0WAVEfm", b"RIFF\0\0\0\0WAVEdata\0\0\0\0"])
def test_a_damaged_wav_on_a_pipe(tmp_path, data):
    os.mkfifo(pipe := tmp_path / "pipe")
    (feeder := threading.Thread(target=pipe.write_bytes, args=[data])).start()
    with pytest.raises(nmm.FormatError, match="damaged"):
        read(pipe)
    feeder.join()


def test_flac_that_does_not_state_its_length(tmp_path):
    """As an encoder that writes to a pipe leaves it."""
    soundfile.write(path := tmp_path / "a.flac", speech()[:60000], 24000)
    data = bytearray(path.read_bytes())
    data[22:26] = bytes(4)
    path.write_bytes(data)
    with AudioReader(path) as audio:
        assert audio.seconds is None
    assert np.array_equal(read(path), speech()[:60000])


@posix_only
def test_a_pipe_and_a_name_that_is_not_text(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.wav")
    with writing_audio(path, 24000) as write:
        write(speech()[:50000])
    os.mkfifo(pipe := tmp_path / "pipe")
    feeder = threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True)
    feeder.start()
    assert decibels(read(pipe), speech()[:50000]) > 60
    feeder.join()


def cut_flac(path):
    soundfile.write(path, speech()[:120000], 24000, format="FLAC")
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda path: None, FileNotFoundError, "No such file|WinError 2"),
        (lambda path: path.mkdir(), OSError, "directory|denied"),
        (lambda path: path.touch(), nmm.FormatError, "the file is empty"),
        (lambda path: path.write_text("<html>" * 99), nmm.FormatError, "not audio or video"),
        (lambda path: soundfile.write(path, [], 8000), nmm.FormatError, "holds no samples"),
        (lambda path: soundfile.write(path, [0.0], 1), nmm.FormatError, "must be from 100 to"),
        (lambda path: soundfile.write(path, [np.nan] * 99, 8000, "FLOAT"), nmm.FormatError, "NaN"),
        (cut_flac, nmm.FormatError, "damaged"),
    ],
)
def test_an_unreadable_file_names_its_cause(tmp_path, make, error, message):
    make(tmp_path / "a.wav")
    with pytest.raises(error, match=message) as raised:
        read(tmp_path / "a.wav")
    assert "a.wav" in str(raised.value)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_output_format(tmp_path, suffix):
    with writing_audio(tmp_path / f"a{suffix}", 24000) as write:
        for block in np.split(tone(24000), [0, 1, 5000]):
            write(block)
    pcm, rate = soundfile.read(tmp_path / f"a{suffix}")
    assert rate == 24000
    assert decibels(pcm, tone(24000)) > 25
    assert os.listdir(tmp_path) == [f"a{suffix}"]


def test_loud_samples_clip(tmp_path):
    with writing_audio(tmp_path / "a.wav", 24000) as write:
        write([1e300, 1.0, -3.0])
    assert soundfile.read(tmp_path / "a.wav", dtype="int16")[0].tolist() == [32767, 32767, -32768]


@pytest.mark.parametrize(
    ("name", "rate", "pcm", "error", "message"),
    [
        ("a.wav", 24000, [np.inf], ValueError, "NaN or infinity"),
        ("a.wav", 24000, [[0.0]], ValueError, "mono"),
        ("a.m4a", 24000, [0.0], ValueError, r"one of \.wav, \.flac"),
        ("a.opus", 44100, [0.0], OSError, "can't write audio to .*a.opus"),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, name, rate, pcm, error, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(error, match=message), writing_audio(tmp_path / name, rate) as write:
        write(pcm)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@posix_only
def test_running_out_of_room_even_at_the_last_byte(tmp_path):
    code = f"""
        import pathlib, resource, numpy as np
        from numbamm.moshi.audio import writing_audio

        def save(path):
            with writing_audio(path, 24000) as write:
                write(np.sin(np.arange(30000) ** 1.2) / 2)

        paths = [pathlib.Path({str(tmp_path)!r}, "a" + suffix) for suffix in {SUFFIXES}]
        for path in paths:
            save(path)
        for path in paths:
            old = path.read_bytes()
            for room in len(old) // 2, len(old) - 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
                try:
                    save(path)
                except OSError as error:
                    print(error.strerror, path.read_bytes() == old)
    """
    assert run_python(code) == "File too large True\n" * 10
    assert len(os.listdir(tmp_path)) == 5


def test_a_long_file_takes_little_memory(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((44100 * 60, 2), np.int16), 44100)
    tracemalloc.start()
    try:
        with AudioReader(tmp_path / "a.wav") as audio:
            assert sum(map(len, audio.blocks(24000, 1920))) == 24000 * audio.seconds == 24000 * 60
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
