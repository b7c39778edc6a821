"""Compression beside the same steps in NumPy, and the link speed at which it pays."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import numbamm as nmm

from ..suites.selection_inputs import GRADIENTS, Floats, gaussian
from .timing import print_table, race

SIZE = 1 << 25
Rows = Iterator[tuple[object, ...]]


def _compressor(fraction: float, value_dtype: str | None = None) -> nmm.GradientCompressor:
    config = nmm.GradientCompressionConfig(enabled=True, top_k_fraction=fraction)
    return nmm.GradientCompressor(config, value_dtype=value_dtype)


def _send(compressor: nmm.GradientCompressor, gradients: Iterator[Floats]) -> bytes:
    return compressor.compress(next(gradients), "w").to_bytes()


def _send_with_numpy(state: dict[str, Floats], k: int, gradients: Iterator[Floats]) -> bytes:
    """The same steps: the residual changes only once the packet is known to be finite."""
    total = state["residual"] + next(gradients)
    indices = np.sort(np.argpartition(np.abs(total), -k)[-k:])
    packet = nmm.CompressedGradient(indices, total[indices], total.shape)
    total[indices] = 0
    state["residual"] = total
    return packet.to_bytes()


def _send_unchecked(residual: Floats, k: int, gradients: Iterator[Floats]) -> bytes:
    """The least that NumPy can do: in place, with no check, no coding and no checksum."""
    residual += next(gradients)
    indices = np.sort(np.argpartition(np.abs(residual), -k)[-k:])
    values = residual[indices]
    residual[indices] = 0
    return indices.astype(np.uint32).tobytes() + values.tobytes()


def _receive(messages: list[bytes]) -> object:
    return nmm.average_gradients([nmm.CompressedGradient.from_bytes(data) for data in messages])


def _average_with_numpy(packets: list[nmm.CompressedGradient]) -> Floats:
    total = np.zeros(packets[0].shape, np.float32)
    for packet in packets:
        np.add.at(total, packet.indices, packet.values)
    total /= len(packets)
    return total


def beside_numpy() -> Rows:
    def row(name: str, ours: float, theirs: float) -> tuple[str, ...]:
        return name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}"

    for name, make in GRADIENTS.items():
        gradients = itertools.cycle([make(SIZE, seed) for seed in range(2)])
        residual, k = np.zeros(SIZE, np.float32), math.ceil(SIZE * 0.01)
        contenders = {
            "us": partial(_send, _compressor(0.01), gradients),
            "same": partial(_send_with_numpy, {"residual": residual.copy()}, k, gradients),
            "least": partial(_send_unchecked, residual, k, gradients),
        }
        ours, same, least = race(contenders).values()
        yield row(f"`compress` and `to_bytes`, {name}", ours, same)
        yield row("... against NumPy in place and unchecked", ours, least)
    compressor, gradient = _compressor(0.01), gaussian(SIZE)
    packets = [compressor.compress(gradient, "w") for _ in range(16)]
    averages = {
        "us": partial(nmm.average_gradients, packets),
        "np": partial(_average_with_numpy, packets),
    }
    yield row("`average_gradients`, 16 packets", *race(averages).values())


def sizes() -> Rows:
    gradient = gaussian(1 << 22)
    for fraction in 0.1, 0.01, 0.001:
        packets = [
            _compressor(fraction, v).compress(gradient, "w") for v in (None, "bfloat16", "int8")
        ]
        lengths, k = [len(packet.to_bytes()) for packet in packets], packets[0].values.size
        bound = -math.log2(fraction) - (1 / fraction - 1) * math.log2(1 - fraction)
        ratios = (f"{gradient.nbytes / length:.0f}" for length in lengths)
        yield f"{fraction:.1%}", f"{8 * lengths[0] / k - 32:.1f}", f"{bound:.1f}", *ratios


def many_tensors() -> Rows:
    """1,000 tensors in a dict, over one tensor of their whole size."""

    def round_trip(compressor: nmm.GradientCompressor, named: dict[str, Floats]) -> object:
        data = nmm.gradients_to_bytes(compressor.compress(named))
        return nmm.average_gradients([nmm.gradients_from_bytes(data)])

    def send(compressor: nmm.GradientCompressor, named: dict[str, Floats]) -> bytes:
        return nmm.gradients_to_bytes(compressor.compress(named))

    for shape in (100,), (32, 32), (64, 64):
        flat = gaussian(1000 * math.prod(shape))
        tensors = enumerate(flat.reshape(1000, *shape))
        many = {f"layers.{number}.weight": tensor.copy() for number, tensor in tensors}
        cells = []
        for work in send, round_trip:
            runs = {"one": {"w": flat}, "many": many}
            one, ours = race(
                {k: partial(work, _compressor(0.01), v) for k, v in runs.items()}
            ).values()
            cells += f"{ours * 1e3:.1f}", f"{ours / one:.1f}"
        size = len(send(_compressor(0.01), many)) / len(_send(_compressor(0.01), iter([flat])))
        yield " x ".join(map(str, shape)), *cells, f"{size:.2f}"


def break_even() -> Rows:
    """The link speed at which the bytes saved, against a ring all-reduce, pay for the work."""
    gradients = itertools.cycle([gaussian(SIZE, seed) for seed in range(2)])
    for fraction in 0.1, 0.01, 0.001:
        send = partial(_send, _compressor(fraction), gradients)
        for ranks in 4, 16:
            messages = [send() for _ in range(ranks)]
            work = sum(race({"out": send, "in": partial(_receive, messages)}, rounds=1).values())
            gathered = (ranks - 1) * len(messages[0])
            saved = (2 * (ranks - 1) / ranks * width * SIZE - gathered for width in (4, 2))
            speeds = (f"{8e-9 * size / work:.1f}" if size > 0 else "never" for size in saved)
            yield f"{fraction:.1%}", ranks, f"{work * 1e3:.0f}", *speeds


def report() -> None:
    print_table(["step", "numbamm, ms", "NumPy, ms", "ratio"], beside_numpy())
    header = ["each tensor", "send, ms", "over one", "round trip, ms", "over one", "bytes over one"]
    print_table(header, many_tensors())
    print_table(["kept", "bits an index", "bound", "float32", "bfloat16", "int8"], sizes())
    header = ["kept", "ranks", "work, ms", "Gbit/s against float32", "Gbit/s against 16 bits"]
    print_table(header, break_even())
