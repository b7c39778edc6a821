"""The same tests run on a real GPU where there is one, and otherwise in the PTX interpreter."""

import contextlib
import functools
import os
import shutil
import sys
from unittest import mock

import pytest

import numbamm as nmm
from numbamm.gpu import compiler, device
from numbamm.gpu.context import Context
from numbamm.ops import placement

from . import stand_in


@functools.cache
def has_hardware():
    if os.environ.get("NUMBAMM_TEST_GPU") == "hardware":
        return True
    return shutil.which("nvidia-smi") is not None and nmm.gpu_available()  # CuPy is slow to load


@contextlib.contextmanager
def interpreted():
    """Put the stand-in in CuPy's place."""

    def leave_as_ptx(kernel, capability):
        return compiler.to_ptx(kernel, capability).text.encode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy_stand_in", stand_in.cupy)
        patch.setattr(device, "_CUPY", "cupy_stand_in")
        patch.setattr(compiler, "to_cubin", leave_as_ptx)
        fresh = functools.cache(placement._default_context.__wrapped__)
        patch.setattr(placement, "_default_context", fresh)
        stand_in.world.log.clear()
        try:
            yield stand_in.world
        finally:
            stand_in.finish()


def some_gpu():
    return contextlib.nullcontext() if has_hardware() else interpreted()


def on_cpu():
    """Suspend the open `with Gpu` blocks."""
    return mock.patch.dict(placement.blocks, clear=True)


@pytest.fixture
def world():
    """The interpreter even beside a real GPU, for tests that read its log or change its limits."""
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
    return gpu._context


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched or recorded."""
    names, launch = [], Context.launch

    def spy(self, kernel, *arguments):
        names.append(kernel.name)
        launch(self, kernel, *arguments)

    monkeypatch.setattr(Context, "launch", spy)
    return names
