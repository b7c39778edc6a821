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
from ...moshi import LogitsProcessor, Mimi, MoshiGenState, MoshiLm
from ...moshi.architecture import Sampling
from ...moshi.audio import AudioReader, check_output, writing_audio
from ...moshi.mimi.network import MOST_FRAMES
from ...moshi.recording import MOST_TRAILING_FRAMES, blocks_for, converse
from ...moshi.state import END_OF_TEXT
from ...moshi.words import Word, WordFinder
from .model import add_model, load_codec, load_model, warm_up

_MOST_SILENCE = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="audio or video of any kind, or - for a pipe")
    add("output", metavar="OUT", nargs="?", help="a .wav, .flac, .ogg, .opus or .mp3 file")
    add_model(parser)
    add("--silence", type=_seconds, default=0.0, help="seconds to add to IN, for an answer")
    add("--temperature", type=float, help="of text and audio; 0 is greedy (default: the model's)")
    add("--seed", type=int, help="makes a run repeatable")


def run(arguments: argparse.Namespace) -> None:
    if arguments.output is not None:
        check_output(arguments.output, arguments.input)  # before any download
    with AudioReader(arguments.input) as audio, contextlib.ExitStack() as stack:
        lm, state, mimi = _load(arguments)
        model = lm._stored.architecture
        tokens = converse(lm, state, mimi, blocks_for(mimi, audio), arguments.silence)
        if arguments.output is not None:
            write = stack.enter_context(writing_audio(arguments.output, mimi.sample_rate))
            tokens = _speaking(tokens, state, mimi, write)
        frame_rate, start = mimi.sample_rate / mimi.frame_size, time.perf_counter()
        # A bar can't share a terminal's line with running text.
        hidden = True if model.model_type != "stt" and sys.stdout.isatty() else None
        rate = f"{{n}} frames, {{rate_noinv_fmt}}; real time is {frame_rate:g}"
        with tqdm(tokens, unit=" frames", bar_format=rate, leave=False, disable=hidden) as progress:
            if model.model_type == "stt":
                _print_words(progress, WordFinder(lm, frame_rate, model.prefix_seconds))
            else:
                _print_text(progress, lm)
    has_ended = END_OF_TEXT in state.text_tokens()[-MOST_TRAILING_FRAMES:]
    if model.model_type == "hibiki" and not has_ended:
        print("the translation did not end by itself, and was cut off", file=sys.stderr)
    frames, taken = state.step_idx(), time.perf_counter() - start
    print(
        f"{frames} frames in {taken:.1f} s: {frames / taken:.1f} frames per second,"
        f" {frames / taken / frame_rate:.2f} times real time",
        file=sys.stderr,
    )


def _load(arguments: argparse.Namespace) -> tuple[MoshiLm, MoshiGenState, Mimi]:
    LogitsProcessor(arguments.temperature or 0, seed=arguments.seed)  # a bad option shows now
    lm, config = load_model(arguments)
    model = lm._stored.architecture
    if arguments.output is not None and not model.slices:
        raise ValueError("this model only transcribes: leave OUT out, and redirect the text")
    mimi = load_codec(arguments, lm)
    warm_up(lm, config, mimi)

    def sampler(usual: Sampling, number: int) -> LogitsProcessor:
        seed = None if arguments.seed is None else arguments.seed + number
        temperature = usual.temperature if arguments.temperature is None else arguments.temperature
        return LogitsProcessor(temperature, usual.top_k, seed)

    text, audio = sampler(model.text_sampling, 0), sampler(model.audio_sampling, 1)
    return lm, MoshiGenState(None, text, audio, config), mimi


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


def _print_words(tokens: Iterable[int], finder: WordFinder) -> None:
    def show(found: Iterable[object]) -> None:
        for word in found:
            if isinstance(word, Word):
                with tqdm.external_write_mode():
                    print(f"{word.start:8.2f} {word.stop:8.2f}  {printable(word.text)}", flush=True)

    try:
        for token in tokens:
            show(finder.add(token))
    finally:
        show(finder.finish())


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MOST_SILENCE:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be from 0 to {_MOST_SILENCE} seconds, got {text!r}")
