"""quantize beside ggml's encoders, on trained weights and one core."""

import numpy as np
from numpy.typing import NDArray

import numbamm as nmm
from numbamm.cli.bench import DEFAULT_MODEL
from numbamm.formats.table import LAYOUTS

from . import ggml
from .timing import print_table, race


def _row(name: str, weights: NDArray[np.float32], importance: NDArray[np.float32]) -> list[str]:
    kind = LAYOUTS[name].ggml_type
    assert kind is not None

    def errors(given: NDArray[np.float32] | None) -> tuple[float, float]:
        counts = np.ones(weights.shape[1]) if given is None else given.astype(np.float64)
        ours = ggml.dequantize(nmm.quantize(weights, name, importance=given).to_blocks(), kind)
        a, b, whole = (
            np.square(d - weights).sum(axis=0, dtype=np.float64) @ counts
            for d in (ours, ggml.round_trip(weights, kind, given), 0)
        )
        return np.sqrt(a / whole), np.sqrt(b / whole)

    (ours, theirs), (ours_weighted, theirs_weighted) = errors(None), errors(importance)
    sample = weights[:96]
    times = race(
        {
            "ours": lambda: nmm.quantize(sample, name, importance=importance),
            "ggml": lambda: ggml.quantize(sample, kind, importance),
            "plain": lambda: ggml.quantize(sample, kind),
        },
        rounds=3,
        seconds=0.01,
    )
    return [
        name,
        f"{ours:.4f}",
        f"{theirs:.4f}",
        f"{ours / theirs - 1:+.1%}",
        f"{ours_weighted / theirs_weighted - 1:+.1%}",
        f"{sample.size / times['ours'] / 1e6:.0f}",
        *(f"{times[theirs] / times['ours']:.2f}" for theirs in ("ggml", "plain")),
    ]


def report() -> None:
    tensors = nmm.load(DEFAULT_MODEL)
    # Rows from every layer's one matrix whose K is whole blocks in every format.
    weights = np.concatenate(
        [np.asarray(tensors[n], np.float32)[::96] for n in tensors if "down_proj" in n]
    )
    importance = np.random.default_rng(0).lognormal(0, 1.5, weights.shape[1]).astype(np.float32)
    names = [name for name, format in nmm.FORMATS.items() if format.in_gguf and format.can_quantize]
    threads = nmm.get_num_threads()
    nmm.set_num_threads(1)
    header: tuple[str, ...] = (
        "format",
        "error",
        "ggml's",
        "change",
        "with importance",
        "M weights/s",
    )
    header += "times ggml with importance", "without"
    print_table(header, (_row(name, weights, importance) for name in names))
    nmm.set_num_threads(threads)
