"""`compress_gradients` beside DDP's own hooks, on two gloo processes that learn digits."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import numbamm as nmm
from numbamm.torch import compress_gradients

from .timing import print_table

RANKS, STEPS, BATCH, WIDTH, HELD_OUT = 2, 200, 32, 1024, 400


def _ours(fraction: float, **options: Any) -> Callable[[Any], Any]:
    config = nmm.GradientCompressionConfig(True, fraction)
    return lambda model: compress_gradients(model, config, **options)


def _power_sgd(rank: int) -> Callable[[Any], None]:
    return lambda model: model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )


HOOKS = {
    "DDP's all-reduce": lambda model: model.register_comm_hook(None, default_hooks.allreduce_hook),
    "fp16 hook": lambda model: model.register_comm_hook(None, default_hooks.fp16_compress_hook),
    "PowerSGD, rank 4": _power_sgd(4),
    "PowerSGD, rank 1": _power_sgd(1),
    "numbamm, 1%": _ours(0.01),
    "numbamm, 1% in int8": _ours(0.01, value_dtype="int8"),
    "numbamm, 0.1%": _ours(0.001),
}


def _train(name: str, pixels: torch.Tensor, labels: torch.Tensor) -> tuple[str, ...]:
    torch.manual_seed(0)
    hidden = nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    network = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    # In one bucket, so that every rank starts PowerSGD's chained sums in the same order.
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=100)
    state, optimizer = HOOKS[name](model), torch.optim.SGD(model.parameters(), 0.3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    torch.manual_seed(dist.get_rank())
    all_reduce, summed, times = dist.all_reduce, [], []

    def counted(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        summed.append(tensor.nbytes)
        return all_reduce(tensor, *arguments, **options)

    with mock.patch.object(dist, "all_reduce", counted):
        for step, batch in enumerate(torch.randint(HELD_OUT, len(labels), (STEPS, BATCH))):
            if step == 2:  # PowerSGD's first steps are dense
                summed.clear()
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
            schedule.step()
    sent = state.bytes_sent / STEPS if state else sum(summed) / (STEPS - 2)
    with torch.no_grad():
        logits = model.module(pixels)
    loss = nn.functional.cross_entropy(logits[HELD_OUT:], labels[HELD_OUT:])
    right = (logits.argmax(1) == labels)[:HELD_OUT].float().mean()
    step_time = statistics.median(times)
    return name, f"{sent / 1e3:.1f}", f"{step_time * 1e3:.1f}", f"{loss:.4f}", f"{right:.1%}"


def _rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    nmm.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = (_train(name, pixels[order].float() / 16, labels[order]) for name in HOOKS)
    if rank == 0:
        print_table(["hook", "kB a step", "ms a step", "final loss", "test accuracy"], rows)
    else:
        list(rows)
    dist.destroy_process_group()


def report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder, "store").as_uri(),), RANKS)
