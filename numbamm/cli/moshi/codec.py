"""Encode an audio file with Mimi and decode it again, to hear what the codec keeps."""

import argparse
import math
import time

import numpy as np
from tqdm import tqdm

from ...io.files import printable
from ...moshi.audio import AudioReader, check_output, writing_audio
from ...moshi.mimi import Mimi
from ...moshi.mimi.network import MOST_FRAMES
from ..shared import add_selectors, selectors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="audio or video of any kind, or - for a pipe")
    parser.add_argument("output", metavar="OUT", help="a .wav, .flac, .ogg, .opus or .mp3 file")
    parser.add_argument(
        "--model", default="kyutai/mimi", help="a file, a folder or a hub id (default: %(default)s)"
    )
    add_selectors(parser)
    parser.add_argument(
        "--codebooks", type=int, default=8, help="codes in a frame, 1 to 32 (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.input)  # before any download
    with AudioReader(arguments.input) as audio:
        mimi = Mimi.load(arguments.model, arguments.codebooks, **selectors(arguments))
        mimi.decode(mimi.encode(np.zeros(1)))  # compiles the kernels, off the clock
        stream, rate, size = mimi.stream(), mimi.sample_rate, mimi.frame_size
        total = audio.seconds and math.ceil(audio.seconds * rate / size)
        samples, start = 0, time.perf_counter()
        with (
            writing_audio(arguments.output, rate) as write,
            tqdm(total=total, unit=" frames", leave=False, disable=None) as progress,
        ):
            for pcm in audio.blocks(rate, MOST_FRAMES * size):
                codes = stream.encode_step(np.pad(pcm, (0, -len(pcm) % size)))
                write(stream.decode_step(codes)[: len(pcm)])
                samples += len(pcm)
                progress.update(codes.shape[1])
    seconds, taken = samples / rate, time.perf_counter() - start
    bit_rate = mimi.codebooks * math.log2(mimi.codebook_size) * rate / size
    print(
        f"{printable(arguments.output)}: {seconds:.2f} s at {bit_rate / 1000:.2f} kbit/s"
        f" ({mimi.codebooks} codebooks), {seconds / taken:.1f} times real time"
    )
