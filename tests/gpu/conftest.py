"""The same tests run on a real GPU where there is one, and otherwise in the PTX interpreter."""

import contextlib
import functools
from unittest import mock

import pytest

import numbamm as nmm
from numbamm.device import choice
from numbamm.gpu import compiler
from numbamm.gpu.context import Context
from numbamm.gpu.tensor import adopt

from . import simulator


@functools.cache
def has_hardware():
    """Asked of CUDA itself, since CuPy must not load before the simulator is in place."""
    try:
        return simulator.runtime.getDeviceProperties(0)["major"] >= 8
    except simulator.runtime.CUDARuntimeError:
        return False


if not has_hardware():
    simulator.install()


@contextlib.contextmanager
def interpreted():
    """Plug in the simulated GPUs."""

    def leave_as_ptx(kernel, capability):
        return compiler.to_ptx(kernel, capability).text.encode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator.world, "is_plugged_in", True)
        patch.setattr("cuda.bindings.driver.cuGraphGetNodes", simulator.cuGraphGetNodes)
        patch.setattr(compiler, "to_cubin", leave_as_ptx)
        simulator.world.log.clear()
        try:
            yield simulator.world
        finally:
            simulator.world.finish()


def some_gpu():
    return contextlib.nullcontext() if has_hardware() else interpreted()


def fetched(gpu, array):
    """`get` of any strides: CuPy's own copying kernel isn't one that the simulator can load."""
    with gpu._device as context:
        return context.read(adopt(array))


def on_cpu():
    """Suspend the open `with Gpu` blocks."""
    return mock.patch.dict(choice.blocks, clear=True)


@pytest.fixture
def world():
    """For tests that read the simulator's log or change its limits."""
    if has_hardware():
        pytest.skip("CuPy is bound to the real CUDA")
    with interpreted() as world:
        yield world


@pytest.fixture
def make_gpu(request):
    with contextlib.nullcontext() if "world" in request.fixturenames else some_gpu():
        yield lambda **fields: nmm.Gpu(nmm.GpuConfig(**fields))


@pytest.fixture
def gpu(make_gpu):
    with make_gpu() as gpu:
        yield gpu


@pytest.fixture
def context(gpu):
    return gpu._device


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched or recorded."""
    names, launch = [], Context.launch

    def spy(self, kernel, *arguments):
        names.append(kernel.name)
        launch(self, kernel, *arguments)

    monkeypatch.setattr(Context, "launch", spy)
    return names
