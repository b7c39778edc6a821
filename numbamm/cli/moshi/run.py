"""Run Moshi, Hibiki or Kyutai STT on an audio file: print its text, and write what it says."""

import argparse
import codecs
import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from ...io.files import printable
from ...moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState, MoshiLm
from ...moshi.audio import AudioReader, check_output, writing_audio
from ...moshi.mimi.network import MOST_FRAMES
from ...moshi.opening import find_codec
from ...moshi.recording import converse, words
from ...ops.gpu import Gpu

_MOST_SILENCE = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="WAV, FLAC, Ogg or MP3, of any rate")
    add("output", metavar="OUT", nargs="?", help="a .wav, .flac, .ogg, .opus or .mp3 file")
    add("--model", required=True, help="a file, a folder or a hub id, such as kyutai/stt-1b-en_fr")
    add("--filename", help="which model of a folder or a repository")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--quantize", metavar="FORMAT", help="such as q4_k; the result is kept for next time")
    add("--gpu", action="store_true", help="run the language model on the first NVIDIA GPU")
    add("--mimi", help="the codec (default: the model's own, or else kyutai/mimi)")
    add("--silence", type=_seconds, default=0.0, help="seconds to add to IN, for an answer")
    add("--temperature", type=float, help="of text and audio; 0 is greedy (default: the model's)")
    add("--seed", type=int, help="makes a run repeatable")
    add("--guidance", type=float, default=1.0, help="Hibiki's; 3 keeps closer to the voice")
    add("--context", type=int, help="frames that the KV cache keeps (default: the model's)")
    add("--cache-dtype", choices=("float16", "bfloat16", "int8", "float32"), help="of the KV cache")


def run(arguments: argparse.Namespace) -> None:
    if arguments.output is not None:
        check_output(arguments.output, arguments.input)  # before any download
    with AudioReader(arguments.input) as audio, contextlib.ExitStack() as stack:
        lm, state, mimi = _load(arguments)
        model, config = lm._stored.architecture, state.config()
        tokens = converse(lm, state, mimi, audio, arguments.silence)
        if arguments.output is not None:
            write = stack.enter_context(writing_audio(arguments.output, mimi.sample_rate))
            tokens = _speaking(tokens, state, mimi, write)
        frame_rate, start = mimi.sample_rate / mimi.frame_size, time.perf_counter()
        # A bar can't share a terminal's line with running text.
        hidden = True if model.model_type != "stt" and sys.stdout.isatty() else None
        rate = f"{{n}} frames, {{rate_noinv_fmt}}; real time is {frame_rate:g}"
        with tqdm(tokens, unit=" frames", bar_format=rate, leave=False, disable=hidden) as progress:
            if model.model_type == "stt":
                early = (
                    int(model.text_delay_seconds * frame_rate) / frame_rate + model.prefix_seconds
                )
                _print_words(progress, lm, config, lambda step: max(step / frame_rate - early, 0))
            else:
                _print_text(progress, lm)
    frames, taken = state.step_idx(), time.perf_counter() - start
    print(
        f"{frames} frames in {taken:.1f} s: {frames / taken:.1f} frames per second,"
        f" {frames / taken / frame_rate:.2f} times real time",
        file=sys.stderr,
    )


def _load(arguments: argparse.Namespace) -> tuple[MoshiLm, MoshiGenState, Mimi]:
    changes = {name: getattr(arguments, name) for name in ("guidance", "context", "cache_dtype")}
    GenerateConfig(**changes)  # bad options show before the minutes that loading may take
    LogitsProcessor(arguments.temperature or 0, seed=arguments.seed)
    where = {"filename": arguments.filename, "revision": arguments.revision}
    lm = MoshiLm.load(
        arguments.model, arguments.quantize, Gpu() if arguments.gpu else None, **where
    )
    model = lm._stored.architecture
    if arguments.output is not None and not model.slices:
        raise ValueError("this model only transcribes: leave OUT out, and redirect the text")
    lm.encode_text("")  # a missing tokenizer shows now

    codebooks = max(model.slices, model.streams - model.slices)
    own = None if arguments.mimi else find_codec(arguments.model, arguments.revision)
    revision = arguments.revision if own else None
    mimi = Mimi.load(arguments.mimi or own or "kyutai/mimi", codebooks, revision=revision)
    if mimi.codebook_size != model.audio_pad:
        raise ValueError(
            f"the codec has {mimi.codebook_size} codes and the model {model.audio_pad};"
            " choose the model's codec with --mimi"
        )

    def samplers() -> Iterator[LogitsProcessor]:
        for number, (usual, top_k) in enumerate([model.text_sampling, model.audio_sampling]):
            seed = None if arguments.seed is None else arguments.seed + number
            temperature = usual if arguments.temperature is None else arguments.temperature
            yield LogitsProcessor(temperature, top_k, seed)

    config = GenerateConfig.for_model(lm, **changes)
    text, audio = samplers()
    state = MoshiGenState(None, text, audio, config)
    # The kernels compile here, off the clock.
    mimi.decode(mimi.encode(np.zeros(1)))
    state.step(lm, config.text_start_token, [0] * config.input_audio_codebooks)
    state.reset(lm, None, *samplers())
    return lm, state, mimi


def _speaking(
    tokens: Iterable[int], state: MoshiGenState, mimi: Mimi, write: Callable[[ArrayLike], None]
) -> Iterator[int]:
    """Pass the tokens on, and write each step's audio. Several frames decode faster than one."""
    stream, waiting = mimi.stream(state.config().generated_audio_codebooks), []
    for token in tokens:
        yield token
        if frame := state.last_audio_frame():
            waiting.append(frame)
        if len(waiting) == MOST_FRAMES:
            write(stream.decode_step(np.transpose(waiting)))
            waiting.clear()
    if waiting:
        write(stream.decode_step(np.transpose(waiting)))


def _print_text(tokens: Iterable[int], lm: MoshiLm) -> None:
    has_begun = False
    for text in codecs.iterdecode(map(lm._spelling, tokens), "utf-8", "replace"):
        print(printable(text if has_begun else text.lstrip()), end="", flush=True)
        has_begun = has_begun or not text.isspace()
    print()


def _print_words(
    tokens: Iterable[int], lm: MoshiLm, config: GenerateConfig, seconds: Callable[[int], float]
) -> None:
    for word in words(tokens, config):
        if text := lm.decode_text(word.tokens).strip():
            with tqdm.external_write_mode():
                times = f"{seconds(word.start):8.2f} {seconds(word.stop):8.2f}"
                print(f"{times}  {printable(text)}", flush=True)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MOST_SILENCE:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be from 0 to {_MOST_SILENCE} seconds, got {text!r}")
