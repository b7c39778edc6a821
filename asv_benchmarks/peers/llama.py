"""A whole language model beside llama.cpp: prompts, single tokens, batches, start-up and memory.

    python -m asv_benchmarks.peers.llama make FOLDER [--tokenizer GGUF]
    python -m asv_benchmarks.peers.llama time GGUF ... [--work NAME ...] [--programs FOLDER]
    python -m asv_benchmarks.peers.llama chart docs/llm.md docs/llm-speed.svg

llama.cpp is timed by its own programs, with flash attention and without, and the better counts.
"""

import argparse
import functools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import numbamm as nmm
from numbamm.cli import main
from numbamm.llm import LanguageModel

from ..suites.llm_models import write_random_model
from .timing import memory_read_rate, print_table

TRAINED, RANDOM = "HuggingFaceTB/SmolLM2-360M-Instruct", "llama3-8b-4-layers"
MIXTURES = "q4_0", "q4_k_m", "q8_0"
_STEPS, _LONG, _BATCH = 32, 4096, 8
_PROMPT = "The sky is blue because"
_SETTINGS = "-fa 1", "-fa 0"
_SPARE_BYTES = 500 << 20


class Work(NamedTuple):
    depth: int  # the tokens before it, which are not timed
    prompt: int
    steps: int
    sequences: int = 1


WORK = {
    "prompt-512": Work(0, 512, 0),
    "prompt-4096": Work(0, _LONG, 0),
    "tokens": Work(0, 0, _STEPS),
    "tokens-after-4096": Work(_LONG, 0, _STEPS),
    "8-sequences": Work(0, 0, _STEPS, _BATCH),
}


def make(folder: Path, tokenizer: Path | None = None) -> list[Path]:
    """`tokenizer` is a GGUF file with Llama 3's. Without it, the random model can't be started."""
    given = nmm.load(tokenizer).metadata if tokenizer else {}
    keys, paths = {k: v for k, v in given.items() if k.startswith("tokenizer.")}, []
    for mixture in MIXTURES:
        trained, random = (folder / f"{name}-{mixture}.gguf" for name in ("smollm2-360m", RANDOM))
        if not trained.exists() and main(["quantize", TRAINED, str(trained), "--format", mixture]):
            raise SystemExit(1)
        if not random.exists():
            write_random_model(random, RANDOM, mixture, keys)
        paths += trained, random
    return sorted(paths)


def _ours(model: LanguageModel, work: Work, rounds: int) -> float:
    """Tokens a second, in the best round."""
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=_LONG + _STEPS * _BATCH)
    context = work.depth + work.prompt + work.steps
    sequences = [model.start(context) for _ in range(work.sequences)]
    for sequence in sequences if work.depth else ():
        sequence.feed(tokens[: work.depth])

    def once(prompt: int, steps: int) -> float:
        for sequence in sequences:
            sequence.rewind(work.depth)
        start = time.perf_counter()
        if prompt:
            sequences[0].feed(tokens[:prompt])
        for row in tokens[_LONG:].reshape(_STEPS, _BATCH)[:steps, : len(sequences)]:
            model.step(sequences, row)
        return (prompt + steps * len(sequences)) / (time.perf_counter() - start)

    once(min(work.prompt, 512), min(work.steps, 1))  # loads the kernels
    return max(once(work.prompt, work.steps) for _ in range(rounds))


def _theirs(programs: Path, path: Path, work: Work, rounds: int, setting: str) -> float:
    shared = "-m", path, "-t", nmm.get_num_threads(), *setting.split()
    if _LONG in (work.prompt, work.depth):  # one run gives both figures
        return _batched(programs, shared, _LONG, "1")["S_PP t/s" if work.prompt else "S_TG t/s"]
    if work.sequences > 1:
        return _batched(programs, shared, 1, f"{_BATCH}," * rounds)["S_TG t/s"]
    sizes = "-p", work.prompt, "-n", work.steps, "-r", rounds, "-o", "json"
    (result,) = json.loads(_output(programs / "llama-bench", *shared, *sizes))
    return float(max(result["samples_ts"]))


@functools.cache
def _batched(
    programs: Path, shared: tuple[object, ...], prompt: int, sequences: str
) -> dict[str, float]:
    """The largest figure in each column of `llama-batched-bench`'s table."""
    sizes = "-c", prompt + 512, "-npp", prompt, "-ntg", _STEPS, "-npl", sequences
    lines = _output(programs / "llama-batched-bench", *shared, *sizes).splitlines()
    header, _, *rows = [line.split("|")[1:-1] for line in lines if line.startswith("|")]
    return {name.strip(): max(float(row[n]) for row in rows) for n, name in enumerate(header)}


def _output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def _first_token(path: Path, *command: object) -> tuple[float, float]:
    """Seconds from the command to its first output, and its peak memory in MB."""
    # A virtual machine may give free memory back to its host, and then takes seconds a gigabyte
    # to get it again. That would be timed, so another process has just used as much.
    touch = f"import numpy; numpy.ones({path.stat().st_size + _SPARE_BYTES}, numpy.uint8)"
    _output(sys.executable, "-c", touch)
    start = time.perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **quiet) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{shlex.join(map(str, command))} failed")
    return seconds, usage.ru_maxrss / 1e3


def _start_rows(programs: Path, path: Path, rounds: int) -> Iterator[list[str]]:
    ours = [sys.executable, "-m", "numbamm", "run", path, _PROMPT, "--raw", "--max-tokens", 4]
    theirs = [programs / "llama-completion", "-m", path, "-p", _PROMPT, "-n", 4, "-no-cnv"]
    theirs += ["-c", 4096, "-t", nmm.get_num_threads(), "--no-warmup", "--no-display-prompt"]
    runs = np.array([[_first_token(path, *side) for side in (ours, theirs)] for _ in range(rounds)])
    (seconds, memory), (peer_seconds, peer_memory) = runs.min(axis=0)
    yield _row(path, "start, s", seconds, peer_seconds, peer_seconds / seconds, ".2f")
    size = f"peak MB, for a file of {path.stat().st_size / 1e6:.0f}"
    yield _row(path, size, memory, peer_memory, peer_memory / memory, ".0f")


def _row(path: Path, work: str, ours: float, theirs: float, gain: float, form: str) -> list[str]:
    return [path.stem, work, f"{ours:{form}}", f"{theirs:{form}}", f"{gain:.2f}"]


def _rows(
    paths: Sequence[Path],
    names: Sequence[str],
    programs: Path,
    settings: Sequence[str],
    rounds: int,
) -> Iterator[list[str]]:
    if "start" in names:  # first, as a child's peak memory is at least its parent's
        for path in paths:
            yield from _start_rows(programs, path, rounds)
    for path in paths if set(names) - {"start"} else ():
        model, tensors = LanguageModel.load(path), nmm.load(path)
        unread = {"token_embd.weight"} if "output.weight" in tensors else set()
        read = sum(tensors[name].nbytes for name in tensors.keys() - unread)
        for name in filter(WORK.__contains__, names):
            work, is_by_memory, turns = WORK[name], name == "tokens", []
            count = 1 if work.prompt == _LONG else rounds
            # A shared host's read rate wanders most, so there the sides take turns.
            for _ in range(rounds if is_by_memory else 1):
                ours = _ours(model, work, count)
                rate = memory_read_rate.__wrapped__() if is_by_memory else 0
                turns.append(
                    (ours, rate, max(_theirs(programs, path, work, count, s) for s in settings))
                )
            ours, rate, theirs = np.median(turns, axis=0)
            if is_by_memory:
                name += f", at {ours * read / rate:.0%} of the read rate"
            yield _row(path, name, ours, theirs, ours / theirs, ".1f")


def compare(
    paths: Sequence[Path],
    names: Sequence[str] = (*WORK, "start"),
    programs: Path = Path(),
    settings: Sequence[str] = _SETTINGS,
    rounds: int = 3,
) -> None:
    """By default llama.cpp's programs are looked for on the PATH."""
    header = "Model", "Work", "numbamm", "llama.cpp", "Times better"
    print_table(header, _rows(paths, names, programs, settings, rounds))


def chart(page: Path, picture: Path) -> None:
    """Draw the page's table of tokens a second, whose cells begin with ours / llama.cpp's."""
    import matplotlib.pyplot as plt

    lines = (
        page.read_text("utf-8").partition("\n| Tokens a second |")[2].split("\n\n")[0].split("\n")
    )
    titles, rows = lines[0].split("|")[:-1], [line.split("|")[1:-1] for line in lines[2:]]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "numbamm"}
    figure, axes = plt.subplots(
        1, len(titles), figsize=(11, 3.2), sharey=True, layout="constrained"
    )
    for column, (axis, title) in enumerate(zip(axes, titles, strict=True), 1):
        ours, theirs = np.array([re.findall(r"[\d.]+", row[column])[:2] for row in rows], float).T
        places = np.arange(len(rows))
        bars = axis.barh(places - 0.2, ours, 0.4, color="#1f6fb2", label="numbamm")
        axis.barh(places + 0.2, theirs, 0.4, color="#9aa3ab", label="llama.cpp")
        axis.bar_label(bars, [f" {ratio:.1f}\u00d7" for ratio in ours / theirs], fontsize=8)
        axis.set(title=title.strip(), xlabel="tokens a second", xlim=(0, 1.3 * ours.max()))
        axis.set_yticks(places, [row[0].strip() for row in rows])
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=2, frameon=False
    )
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def report() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        compare(make(Path(folder)), list(WORK))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["make", "time", "chart"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument(
        "--tokenizer", type=Path, help="llama.cpp's models/ggml-vocab-llama-bpe.gguf"
    )
    parser.add_argument("--work", nargs="+", choices=[*WORK, "start"], default=[*WORK, "start"])
    parser.add_argument("--programs", type=Path, default=Path(), help="default: on the PATH")
    parser.add_argument("--settings", action="append", help="the peer's, such as '-fa 1 -rtr 1'")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.command == "make":
        make(given.paths[0], given.tokenizer)
    elif given.command == "chart":
        chart(*given.paths)
    else:
        compare(given.paths, given.work, given.programs, given.settings or _SETTINGS, given.rounds)
