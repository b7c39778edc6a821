"""The Llama example on SmolLM2: its speed beside llama.cpp, and its perplexity in each format.

To run a part: `python -m asv_benchmarks.peers.llama speed|perplexity [FORMAT ...]`.
"""

import ctypes
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
from tokenizers import Tokenizer

import numbamm as nmm
from examples.llama import MODEL, Llama, model_file

from . import perplexity as theirs
from .timing import print_table, race

_SPEED_FORMATS = "q4_0", "q8_0"  # SmolLM2's rows don't fit llama.cpp's K formats
_PROMPT, _GENERATED = 512, 64


def _text() -> list[int]:
    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in theirs._TOPICS))
    return list(Tokenizer.from_file(str(model_file(MODEL, "tokenizer.json"))).encode(text).ids)


def _ours(format: str) -> Callable[[list[list[int]]], None]:
    llama = Llama(format=format)
    caches = llama.caches(_PROMPT)

    def feed(batches: list[list[int]]) -> None:
        for cache in caches:
            cache.reset()
        for tokens in batches:
            llama.logits(tokens, caches)

    return feed


def _llama_cpp(source: Path, format: str, flash: bool) -> Callable[[list[list[int]]], None]:
    path, threads = source.with_name(f"{format}.gguf"), nmm.get_num_threads()
    if not path.exists():
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format.upper()}")
        parameters.pure = True
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(parameters)):
            raise SystemExit(f"llama.cpp could not quantize to {format}")
    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
    model = llama_cpp.Llama(str(path), n_ctx=_PROMPT, verbose=False, **options)

    def feed(batches: list[list[int]]) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)
        for tokens in batches:
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            if llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(array, len(array))):
                raise SystemExit("llama.cpp could not decode")

    return feed


def _speeds(folder: Path, formats: Sequence[str]) -> Iterator[list[str]]:
    if not (source := folder / "float16.gguf").exists():
        theirs._write_float_model(source)
    text = _text()
    cases = {
        f"a prompt of {_PROMPT}": [text[:_PROMPT]],
        f"{_GENERATED}, one at a time": [[token] for token in text[:_GENERATED]],
    }
    for format in formats:
        feeds = {"ours": _ours(format)}
        feeds |= {f"flash={flash}": _llama_cpp(source, format, flash) for flash in (False, True)}
        for case, batches in cases.items():
            times = race({name: partial(feed, batches) for name, feed in feeds.items()}, rounds=3)
            ours, count = times.pop("ours"), sum(map(len, batches))
            peer = min(times.values())
            yield [format, case, f"{count / ours:.0f}", f"{count / peer:.0f}", f"{peer / ours:.2f}"]


def speed(formats: Sequence[str] = (), folder: Path | None = None) -> None:
    llama_cpp.llama_log_set(theirs._SILENCE, ctypes.c_void_p())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        header = "format", "tokens", "numbamm, a second", "llama.cpp, a second", "ratio"
        print_table(header, _speeds(folder or Path(scratch), formats or _SPEED_FORMATS))


def _perplexities(formats: Sequence[str]) -> Iterator[list[str]]:
    text, size = _text(), theirs._CONTEXT
    for format in formats:
        llama, losses = Llama(format=format if format in nmm.FORMATS else None), []
        for start in range(0, theirs._CHUNKS * size, size):
            logits = llama.logits(text[start : start + size], llama.caches(size), slice(None))
            logits -= logits.max(axis=1, keepdims=True)
            right = logits[np.arange(size), text[start + 1 : start + size + 1]]
            losses.append(np.log(np.exp(logits, out=logits).sum(axis=1)) - right)
        bits = nmm.FORMATS[format].bits_per_weight if format in nmm.FORMATS else 16
        yield [format, f"{bits:.2f}", f"{np.exp(np.mean(losses, dtype=np.float64)):.2f}"]


def perplexity(formats: Sequence[str] = ()) -> None:
    made = [format for format in nmm.FORMATS.values() if format.can_quantize]
    every = ["bfloat16", *(f.name for f in sorted(made, key=lambda f: -f.bits_per_weight))]
    print_table(("format", "bits a weight", "perplexity"), _perplexities(formats or every))


def report() -> None:
    speed()
    perplexity()


if __name__ == "__main__":
    {"speed": speed, "perplexity": perplexity}[sys.argv[1]](sys.argv[2:])
