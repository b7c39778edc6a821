"""The options that choose and load a speech model."""

import argparse

import numpy as np

from ...moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState, MoshiLm
from ...ops.gpu import Gpu
from ..shared import add_selectors, add_threads, selectors, set_threads


def add_model(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = parser.add_argument
    example = f"default: {default}" if default else "such as kyutai/stt-1b-en_fr"
    described = f"a file, a folder or a hub id ({example})"
    add("--model", default=default, required=not default, help=described)
    add_selectors(parser)
    add("--quantize", metavar="FORMAT", help="such as q4_k; the result is kept for next time")
    add("--gpu", action="store_true", help="run the language model on the first NVIDIA GPU")
    add("--mimi", help="the codec (default: the model's own, or else kyutai/mimi)")
    add("--guidance", type=float, default=1.0, help="Hibiki's; 3 keeps closer to the voice")
    add("--context", type=int, help="frames that the KV cache keeps (default: the model's)")
    add("--cache-dtype", choices=("float16", "bfloat16", "int8", "float32"), help="of the KV cache")
    add_threads(parser)


def load_model(arguments: argparse.Namespace) -> tuple[MoshiLm, GenerateConfig]:
    changes = {name: getattr(arguments, name) for name in ("guidance", "context", "cache_dtype")}
    GenerateConfig(**changes)  # bad options show before the minutes that loading may take
    set_threads(arguments)
    gpu = Gpu() if arguments.gpu else None
    lm = MoshiLm.load(arguments.model, arguments.quantize, gpu, **selectors(arguments))
    lm.encode_text("")  # a missing tokenizer shows now
    return lm, GenerateConfig.for_model(lm, **changes)


def load_codec(arguments: argparse.Namespace, lm: MoshiLm) -> Mimi:
    codebooks = lm._stored.architecture.codebooks
    return lm._codec("--mimi", arguments.mimi and Mimi.load(arguments.mimi, codebooks))


def warm_up(lm: MoshiLm, config: GenerateConfig, mimi: Mimi, streams: int = 1) -> None:
    """Take a step, so that the kernels compile before any clock or client waits for them."""
    silence, sampler = np.zeros((streams, mimi.frame_size)), LogitsProcessor()
    mimi.decode(mimi.encode_many([mimi.stream() for _ in silence], silence)[0])
    state = MoshiGenState(None, sampler, sampler, config)
    state.step(lm, config.text_start_token, [0] * config.input_audio_codebooks)
