"""The stand-in offers nothing that the installed CuPy doesn't, and shows faults of ordering."""

import inspect
import re
from types import ModuleType

import numpy as np
import pytest

import numbamm as nmm
from tests.ptx import Fault

from . import stand_in

ONLY_OURS = {"enqueue", "run_until"}
# CuPy makes the first two itself, and Cython keeps no signature for the third.
UNCHECKED = {"Function.__init__", "Graph.__init__", "Function.__call__"}


def members(ours, theirs):
    for name, member in vars(ours).items():
        if isinstance(member, ModuleType | type) and member is not RuntimeError:
            yield from members(member, getattr(theirs, name))
        elif name not in ONLY_OURS and (name == "__init__" or not name.startswith("_")):
            yield member, theirs, name


def real_parameters(owner, name):
    """Cython writes a signature as a docstring's first line; a class's is its constructor's."""
    member = getattr(owner, "_init" if (owner.__name__, name) == ("ndarray", "__init__") else name)
    for text in owner.__doc__ if name == "__init__" else None, member.__doc__:
        if found := re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", text or "", re.MULTILINE):
            parts = (re.findall(r"\w+", part.partition("=")[0]) for part in found[1].split(","))
            return [words[-1] for words in parts if words]
    return [*inspect.signature(member).parameters]


def test_names_parameters_and_constants_are_cupys():
    import cupy

    checked = 0
    for ours, owner, name in members(stand_in.cupy, cupy):
        theirs = getattr(owner, name)
        if isinstance(ours, int):
            assert ours == theirs, name
        elif inspect.isfunction(ours) and ours.__qualname__ not in UNCHECKED:
            real = [n for n in real_parameters(owner, name) if n != "self"]
            mine = [n for n in inspect.signature(ours).parameters if n != "self"]
            assert mine == real[: len(mine)], ours.__qualname__
            checked += 1
    assert checked > 30


def test_a_missing_wait_between_streams_is_a_fault(world, monkeypatch):
    monkeypatch.setattr(stand_in.Stream, "wait_event", lambda *_: None)
    x = np.ones((40, 24), np.float16)
    with nmm.Gpu(nmm.GpuConfig(batch_size=20)), pytest.raises(Fault, match="uninitialised"):
        nmm.matmul(x, x.T.copy())
    world.streams.clear()
