"""CuPy runs on the simulator, which shows faults of ordering and of addressing."""

import numpy as np
import pytest

import numbamm as nmm
from numbamm.gpu.context import Context
from numbamm.gpu.copying import copy
from tests.ptx import Fault


def test_a_missing_wait_between_streams_is_a_fault(world, monkeypatch):
    monkeypatch.setattr(Context, "follow", lambda *_: None)
    x = np.ones((40, 24), np.float16)
    with nmm.Gpu(nmm.GpuConfig(batch_size=20)), pytest.raises(Fault):
        nmm.matmul(x, x.T.copy())
    world.abandon()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("overrun", "out of bounds"), ("freed", "or freed"), ("reused", "uninitialised")],
)
def test_the_pool_hides_no_fault(world, context, fault, message):
    out, source = context.empty(4, np.float16), context.tensor(np.ones(4, np.float32))
    if fault == "overrun":
        source = source.strided((4,), (4,), 4)
    else:
        source.owner = None
    if fault == "reused":
        source = context.empty(4, np.float32)
    copy(context, source, out)
    with pytest.raises(Fault, match=message):
        context.read(out)
    world.abandon()
