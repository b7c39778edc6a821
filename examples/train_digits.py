"""Data-parallel training on scikit-learn's digits, with dense and with compressed gradients.

    mpiexec -n 4 python -m mpi4py examples/train_digits.py --plot accuracy.svg

Each rank holds the whole network and a share of the images.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numbamm as nmm

Floats = NDArray[np.float32]
Tensors = dict[str, Floats]
PIXELS, HIDDEN, CLASSES = 64, 256, 10
BATCH = 128  # over all ranks
LEARNING_RATE = 0.3


class Images(NamedTuple):
    pixels: Floats
    labels: NDArray[np.int64]


class Run(NamedTuple):
    fraction: float | None  # None is dense
    error_feedback: bool

    def __str__(self) -> str:
        if self.fraction is None:
            return "dense"
        return f"{100 * self.fraction:g}% with{'' if self.error_feedback else 'out'} error feedback"


class Point(NamedTuple):
    megabytes: float
    accuracy: float


def load_images() -> tuple[Images, Images]:
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    train, test = train_test_split(np.arange(len(labels)), stratify=labels, random_state=0)
    return Images(pixels[train], labels[train]), Images(pixels[test], labels[test])


def new_network(rng: np.random.Generator) -> Tensors:
    return {
        "hidden.weight": rng.standard_normal((PIXELS, HIDDEN), np.float32) * (2 / PIXELS) ** 0.5,
        "hidden.bias": np.zeros(HIDDEN, np.float32),
        "output.weight": rng.standard_normal((HIDDEN, CLASSES), np.float32) * HIDDEN**-0.5,
        "output.bias": np.zeros(CLASSES, np.float32),
    }


def forward(network: Tensors, pixels: Floats) -> tuple[Floats, Floats]:
    hidden = np.maximum(nmm.matmul(pixels, network["hidden.weight"]) + network["hidden.bias"], 0)
    return hidden, nmm.matmul(hidden, network["output.weight"]) + network["output.bias"]


def gradients(network: Tensors, batch: Images) -> Tensors:
    """Of the mean cross-entropy."""
    hidden, logits = forward(network, batch.pixels)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits = odds / odds.sum(axis=1, keepdims=True)
    d_logits[np.arange(len(logits)), batch.labels] -= 1
    d_logits /= len(logits)
    d_hidden = nmm.matmul(d_logits, network["output.weight"].T) * (hidden > 0)
    return {
        "hidden.weight": nmm.matmul(batch.pixels.T, d_hidden),
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": nmm.matmul(hidden.T, d_logits),
        "output.bias": d_logits.sum(axis=0),
    }


def train(run: Run, steps: int, seed: int, comm: MPI.Intracomm) -> list[Point]:
    """Test accuracy against this rank's bytes, as training goes on."""
    config = nmm.GradientCompressionConfig()
    if run.fraction is not None:
        config = nmm.GradientCompressionConfig(enabled=True, top_k_fraction=run.fraction)
    compressor = nmm.GradientCompressor(config, error_feedback=run.error_feedback)
    training, test = load_images()
    network = new_network(np.random.default_rng(seed))
    own = np.arange(comm.rank, len(training.labels), comm.size)
    rng, curve = np.random.default_rng([seed, comm.rank]), []
    for step in range(1, steps + 1):
        chosen = rng.choice(own, max(1, BATCH // comm.size), replace=False)
        local = gradients(network, Images(training.pixels[chosen], training.labels[chosen]))
        rate = LEARNING_RATE * (1 - (step - 1) / steps)
        for name, mean in compressor.allreduce(local, comm).items():
            network[name] -= rate * mean
        if step % 10 == 0 or step == steps:
            right = forward(network, test.pixels)[1].argmax(axis=1) == test.labels
            curve.append(Point(compressor.bytes_sent / 1e6, 100 * right.mean()))
    return curve


def plot(curves: dict[Run, list[Point]], ranks: int, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    fractions = list(dict.fromkeys(run.fraction for run in curves))
    for run, curve in curves.items():
        style = f"C{fractions.index(run.fraction)}{'-' if run.error_feedback else '--'}"
        axes.semilogx(*zip(*curve, strict=True), style, label=str(run))
    axes.set(xlabel="megabytes in one rank's messages", ylabel="test accuracy, %", ylim=(50, 100))
    axes.set_title(f"Digits on {ranks} ranks: every run takes the same number of steps")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with dense and compressed gradients.")
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 0.01, 0.001])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="where to save accuracy against bytes sent")
    options, comm = parser.parse_args(), MPI.COMM_WORLD
    if options.steps < 1 or options.seed < 0 or not all(0 <= f <= 1 for f in options.fractions):
        parser.error("steps must be at least 1, the seed at least 0, and fractions 0 to 1")
    nmm.set_num_threads(1)  # the ranks share the cores
    runs = [Run(None, True), *(Run(f, kept) for f in options.fractions for kept in (True, False))]
    curves = {run: train(run, options.steps, options.seed, comm) for run in runs}
    if comm.rank == 0:
        print("| gradients | test accuracy | MB sent |\n|---|---|---|")
        for run, curve in curves.items():
            print(f"| {run} | {curve[-1].accuracy:.1f}% | {curve[-1].megabytes:.2f} |")
        if options.plot:
            plot(curves, comm.size, options.plot)


if __name__ == "__main__":
    main()
