"""What each gloo process does for test_ddp.py."""

import datetime
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import numbamm as nmm
from numbamm.torch import compress_gradients

CONFIG = nmm.GradientCompressionConfig(True, 0.1)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 2)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def hooked(config=CONFIG, **options):
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    return model, compress_gradients(model, config, **options)


def loss(model, step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    model.zero_grad()
    x = torch.randn(5, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return model(x).square().mean()


def gradients(model):
    return {n.removeprefix("module."): p.grad.clone() for n, p in model.named_parameters()}


def the_mean_is_that_of_the_packets_as_the_buckets_change():
    (model, state), plain = hooked(whole=["*.bias"]), network()
    twins = [nmm.GradientCompressor(CONFIG, whole=["*.bias"]) for _ in range(dist.get_world_size())]
    for step in range(3):
        loss(model, step).backward()
        packets = []
        for rank, twin in enumerate(twins):
            loss(plain, step, rank).backward()
            packets.append(twin.compress(gradients(plain)))
        means = nmm.average_gradients(packets)
        assert_close(gradients(model), {name: torch.from_numpy(m) for name, m in means.items()})
    assert model._has_rebuilt_buckets
    expected = twins[dist.get_rank()].state_dict()
    assert_close(state.state_dict(), {key: torch.from_numpy(a) for key, a in expected.items()})
    assert 0 < state.bytes_sent < 3 * sum(p.nbytes for p in model.parameters()) / 2


def disabled_is_ddps_own_mean():
    (ours, _), theirs = hooked(nmm.GradientCompressionConfig()), DistributedDataParallel(network())
    for model in ours, theirs:
        loss(model, 0).backward()
    assert_close(gradients(ours), gradients(theirs))


def loss_scaling_changes_nothing_but_the_skipped_step(given):
    (plain, plain_state), expected = hooked(scaler=torch.amp.GradScaler("cpu", enabled=False)), []
    for step in 0, 1, 3, 4:
        loss(plain, step).backward()
        expected.append(gradients(plain))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_factor=8.0, growth_interval=1)
    model, state = hooked(scaler=scaler if given else None)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for step in range(5):
        before, scale = state.state_dict(), scaler.get_scale()
        overflow = torch.inf if (step, dist.get_rank()) == (2, 1) else 1
        # In the first layer, whose bucket comes last.
        with model.module[0].weight.register_hook(lambda g, factor=overflow: g * factor):
            scaler.scale(loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 2:
            assert scaler.get_scale() == scale / 2
            assert_close(state.state_dict(), before, rtol=0, atol=0)
        else:
            assert_close(gradients(model), expected.pop(0), rtol=0, atol=0)
    assert_close(state.state_dict(), plain_state.state_dict(), rtol=0, atol=0)


def a_scaler_made_after_the_first_step_is_found():
    class Subclass(torch.amp.GradScaler):
        pass

    for kind in torch.amp.GradScaler, Subclass:
        (model, state), (plain, expected) = hooked(), hooked(scaler=kind("cpu", enabled=False))
        loss(model, 0).backward()
        scaler = kind("cpu", init_scale=64.0)
        scaler.scale(loss(model, 1)).backward()
        del scaler
        loss(model, 2).backward()
        for step in range(3):
            loss(plain, step).backward()
        assert_close(state.state_dict(), expected.state_dict(), rtol=0, atol=0)


def scalers_that_differ_must_be_told_apart():
    scalers = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in (2.0, 4.0)]
    scalers[0].scale(torch.ones(1))
    model, _ = hooked()
    with pytest.raises(ValueError, match="give scaler="):
        scalers[1].scale(loss(model, 0)).backward()


def a_saved_state_resumes():
    (first, saved), (second, loaded) = (hooked(momentum=0.5, global_top_k=True) for _ in range(2))
    for step in range(2):
        loss(first, step).backward()
    torch.save(saved.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for model in first, second:
        loss(model, 2).backward()
    assert_close(gradients(first), gradients(second), rtol=0, atol=0)


class Branches(nn.ModuleList):
    def forward(self, branch):
        return self[branch](torch.arange(20.0, dtype=torch.bfloat16)).sum()


def an_unused_parameter_keeps_its_residual():
    branches = Branches(nn.Linear(20, 1) for _ in range(2)).bfloat16()
    model = DistributedDataParallel(branches, find_unused_parameters=True)
    state = compress_gradients(model, CONFIG)
    for branch in 0, 1:
        model(branch).backward()
    for branch in 0, 1:
        residual = state.state_dict()[f"residual/{branch}.weight"]
        assert (branches[branch].weight.grad + residual).tolist() == [[*range(20)]]


def main(rank, size, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=400)
    dist.init_process_group("gloo", store, timeout, size, rank)
    the_mean_is_that_of_the_packets_as_the_buckets_change()
    disabled_is_ddps_own_mean()
    a_saved_state_resumes()
    an_unused_parameter_keeps_its_residual()
    for given in False, True:
        loss_scaling_changes_nothing_but_the_skipped_step(given)
    a_scaler_made_after_the_first_step_is_found()
    scalers_that_differ_must_be_told_apart()
    dist.destroy_process_group()
    print("passed")
