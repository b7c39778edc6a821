"""llama.cpp's KL divergence for `numbamm quantize --calibrate`, and for `llama-quantize`.

Both start from one float16 GGUF file, and give every tensor the same type. The imatrix is the one
that calibration saves, so both sides see the same text. llama.cpp's programs must be on the PATH.

    python -m asv_benchmarks.peers.perplexity FOLDER MODEL [MIXTURE ...]

`FOLDER` keeps a model's text and its float16 predictions between runs.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import numbamm as nmm
from numbamm.io.importance import write_imatrix
from numbamm.llm.calibration.layers import Calibration
from numbamm.llm.calibration.text import DEFAULT_TOKENS, write_windows
from numbamm.llm.conversion.plan import Conversion
from numbamm.llm.conversion.recipe import Recipe
from numbamm.llm.stored import StoredModel

from .timing import print_table

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURES = "q4_0", "iq4_nl", "q4_k_m", "q3_k_m"
_TOPICS = "objects", "execmodel", "types"  # prose from Python's language reference
_CHUNKS, _CONTEXT = 8, 512  # llama.cpp scores the second half of each


def _run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, check=True, text=True)
    return done.stdout + done.stderr


def _score(folder: Path, model: Path, *options: str) -> str:
    sizes = "-c", _CONTEXT, "-b", _CONTEXT, "--chunks", _CHUNKS, "-t", nmm.get_num_threads()
    files = "-m", model, "-f", folder / "test.txt", "--kl-divergence-base", folder / "float16.kld"
    return _run("llama-perplexity", *files, *sizes, *options)


def _cells(folder: Path, model: Path) -> tuple[float, float]:
    found = re.search(r"Mean\s+KLD:\s+([\d.]+)", _score(folder, model, "--kl-divergence"))
    assert found
    return model.stat().st_size / 1e6, float(found[1])


def _conversion(given: str | Path, target: Path, format: str) -> tuple[Conversion, StoredModel]:
    recipe = Recipe(format, None, (), {}, to_gguf=True)
    conversion = Conversion(given, target, recipe, calibrate=True)
    assert conversion.model
    return conversion, conversion.model


def _prepare(folder: Path, model: str) -> None:
    conversion, stored = _conversion(model, folder / "float16.gguf", "float16")
    conversion.write(lambda *_: None)
    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in _TOPICS))
    (folder / "test.txt").write_text(text, "utf-8")
    _score(folder, conversion.target)
    np.save(folder / "text.npy", write_windows(stored, DEFAULT_TOKENS, lambda _: None))


def _rows(folder: Path, model: str, mixtures: Sequence[str]) -> Iterator[list[str]]:
    if not (folder / "text.npy").exists():
        _prepare(folder, model)
    source, made, imatrix = (folder / f"{name}.gguf" for name in ("float16", "made", "imatrix"))
    windows = np.load(folder / "text.npy")
    for mixture in mixtures:
        start, (conversion, stored) = time.process_time(), _conversion(source, made, mixture)
        calibration = Calibration(stored, conversion.steps, windows)
        conversion.write(lambda *_: None, calibration.apply)
        print(f"{mixture}: {time.process_time() - start:.0f} s of CPU time", file=sys.stderr)
        write_imatrix(imatrix, calibration.finish(), "self-written", *windows.shape)
        size, ours = _cells(folder, made)
        cells, ratios = [], []
        for options in (), ("--imatrix", imatrix):
            _run("llama-quantize", *options, source, made, mixture, nmm.get_num_threads())
            their_size, theirs = _cells(folder, made)
            cells.append(f"{theirs:.4f} at {their_size:.1f}")
            ratios.append(f"{ours / theirs:.2f}")
        name = model.removesuffix("-Instruct").rpartition("-")[2]
        yield [name, mixture.upper(), *cells, f"{ours:.4f} at {size:.1f}", ", ".join(ratios)]


_HEADER = "model", "mixture", "llama-quantize", "with an imatrix", "numbamm --calibrate", "ratios"


def report() -> None:
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print_table(_HEADER, _rows(Path(folder), model, MIXTURES))


if __name__ == "__main__":
    print_table(_HEADER, _rows(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or MIXTURES))
