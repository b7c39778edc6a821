"""Steps of Kyutai's language models at full size, on random weights, beside memory and PyTorch.

The peer is `pip install torch einops sentencepiece` and `pip install --no-deps moshi`. It all takes
about 8 GB. To run a part: `python -m asv_benchmarks.peers.moshi steps|pytorch|stt|loading`.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile

import numbamm as nmm
from numbamm._integers import ceildiv
from numbamm.cpu.plan import Plan
from numbamm.moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState

from ..suites.moshi_models import (
    CONFIGS,
    conversation,
    conversations,
    fill_cache,
    random_lm,
    random_model,
    step_bytes,
)
from .timing import memory_readers, print_table, race

_FORMAT = "q4_k"
_SPEECH = Path(__file__).parents[2] / "tests/mimi/fixtures/speech.flac"
_LOAD = """
import re, sys, time
from asv_benchmarks.suites.moshi_models import MoshiLm, conversation
start = time.perf_counter()
lm = MoshiLm.load(sys.argv[1], *sys.argv[3:], cache=sys.argv[2])
print(time.perf_counter() - start)
conversation(lm, full=True)()
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def _python_share(step: Callable[[], object]) -> float:
    """All that happens outside the kernels."""
    replay, inside, shares = Plan.__call__, [], []

    def timed(program: Plan, *arrays: object) -> None:
        start = time.perf_counter()
        replay(program, *arrays)
        inside.append(time.perf_counter() - start)

    with mock.patch.object(Plan, "__call__", timed):
        for _ in range(9):
            start = time.perf_counter()
            step()
            shares.append(1 - sum(inside) / (time.perf_counter() - start))
            inside.clear()
    return float(np.median(shares))


def _step_rows(name: str) -> Iterator[list[str]]:
    lm, (readers, read_bytes) = random_lm(name, _FORMAT), memory_readers()
    for cache, dtype in ("nearly empty", "float16"), ("full", "float16"), ("full, int8", "int8"):
        full = cache.startswith("full")
        step = conversation(lm, full, cache_dtype=dtype)
        size = step_bytes(name, _FORMAT, CONFIGS[name]["context"] * full, np.dtype(dtype).itemsize)
        # Readers take as long as a step, or they alone would catch a shared host's quiet moments.
        laps = range(round(size / read_bytes))
        long = {key: lambda r=read, n=laps: [r() for _ in n] for key, read in readers.items()}
        times = race({"step": step, **long}, rounds=7)
        seconds = times.pop("step")
        rate = len(laps) * read_bytes / min(times.values())
        figures = f"{1e3 * seconds:.1f}", f"{size / 1e9:.2f}", f"{rate / 1e9:.1f}"
        yield [name, cache, *figures, f"{seconds * rate / size:.2f}", f"{_python_share(step):.1%}"]
        del step


def steps(*names: str) -> None:
    header = "model", "cache", "ms", "GB read", "memory, GB/s", "over bytes / rate", "Python"
    print_table(header, (row for name in names or CONFIGS for row in _step_rows(name)))


def _batch_rows() -> Iterator[list[str]]:
    lm, mimi, counts = random_lm("stt-1b", _FORMAT), Mimi.load("kyutai/mimi", 32), (1, 8)
    frame = soundfile.read(_SPEECH)[0][: mimi.frame_size]

    def encoding(count: int) -> Callable[[], object]:
        streams = [mimi.stream() for _ in range(count)]
        mimi.encode_many(streams, [frame] * count)
        return lambda: mimi.encode_many(streams, [frame] * count)

    for name, make in (
        ("STT 1B, nearly empty cache", lambda count: conversations(lm, count)),
        ("STT 1B, full cache", lambda count: conversations(lm, count, full=True)),
        ("Mimi, encoding a frame", encoding),
    ):
        one, many = race({str(count): make(count) for count in counts}, rounds=5).values()
        yield [name, f"{1e3 * one:.1f}", f"{1e3 * many:.1f}", f"{many / one:.2f}"]


def batches() -> None:
    print_table(("a step", "one stream, ms", "8 streams, ms", "ratio"), _batch_rows())


def _pytorch_step() -> Callable[[], object]:
    """Four layers' weights, 1.6 GB, stand for all 32, which spares 12 GB and is no slower."""
    os.environ["NO_TORCH_COMPILE"] = "1"  # Kyutai's setting for the CPU
    import torch
    from moshi.models import LMGen, loaders

    torch.set_num_threads(nmm.get_num_threads())
    model = loaders.get_moshi_lm(None, device="meta", dtype=torch.bfloat16)
    noise, made = (torch.randn(1 << 20) / 64).bfloat16(), dict[Any, Any]()

    def weights(name: str, like: Any) -> Any:
        parts = name.split(".")
        key = (int(parts[2]) % 4, *parts[3:]) if name.startswith("transformer.") else name
        if key not in made:
            count = like.numel()
            made[key] = noise.repeat(ceildiv(count, len(noise)))[:count].reshape(like.shape)
        return torch.ones_like(made[key]) if name.endswith("alpha") else made[key]

    model.load_state_dict({n: weights(n, w) for n, w in model.state_dict().items()}, assign=True)
    generator = LMGen(model)
    generator.streaming_forever(1)
    return functools.partial(generator.step, torch.zeros((1, 8, 1), dtype=torch.long))


def pytorch() -> None:
    contenders = {"numbamm": conversation(random_lm("7b", _FORMAT)), "PyTorch": _pytorch_step()}
    ours, theirs = race(contenders, rounds=3).values()
    header = "7B, nearly empty cache", "numbamm q4_k, ms", "PyTorch bfloat16, ms", "ratio"
    print_table(
        header, [("a step", f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{theirs / ours:.1f}")]
    )


def stt() -> None:
    lm, mimi = random_lm("stt-1b", _FORMAT), Mimi.load("kyutai/mimi", 32)
    config, greedy, stream = GenerateConfig.for_model(lm), LogitsProcessor(0), mimi.stream()
    state, pcm = MoshiGenState(None, greedy, greedy, config), soundfile.read(_SPEECH)[0]
    state.step(lm, config.text_start_token, stream.encode_step(pcm)[:, 0])  # fills Mimi's window
    fill_cache(state)

    def transcribe(frames: int) -> None:
        for codes in stream.encode_step(pcm[: frames * mimi.frame_size]).T:
            state.step(lm, config.text_pad_token, codes)

    counts = {"live, a frame at a time": 1, "from a file, 16 at a time": 16}
    times = race({case: functools.partial(transcribe, n) for case, n in counts.items()}, rounds=5)
    rates = {case: counts[case] / seconds for case, seconds in times.items()}
    rows = [(case, f"{rate:.1f}", f"{rate / 12.5:.1f}") for case, rate in rates.items()]
    print_table(("STT 1B with Mimi, full caches", "frames a second", "times real time"), rows)


def _loading_rows(folder: Path) -> Iterator[list[str]]:
    def load(*quantize: str) -> list[str]:
        command = [sys.executable, "-c", _LOAD, str(file), str(folder), *quantize]
        seconds, peak = map(float, subprocess.check_output(command).split())
        return [f"{file.stat().st_size / 1e9:.2f}", f"{seconds:.1f}", f"{peak / 1e9:.2f}"]

    file = folder / "model.safetensors"
    random_model("stt-1b", "bfloat16").save(file)
    yield ["STT 1B, bfloat16 to q4_k", *load(_FORMAT)]
    yield ["the same again", *load(_FORMAT)]
    random_model("7b", _FORMAT).save(file)
    yield ["7B, saved in q4_k", *load()]


def loading() -> None:
    """Each in a new process, on Linux."""
    with tempfile.TemporaryDirectory() as folder:
        header = "loading", "file, GB", "seconds", "peak memory with a full cache, GB"
        print_table(header, _loading_rows(Path(folder)))


def report() -> None:
    for table in steps, batches, pytorch, stt, loading:
        table()


if __name__ == "__main__":
    {f.__name__: f for f in (steps, batches, pytorch, stt, loading)}[sys.argv[1]](*sys.argv[2:])
