"""Bugs planted in a compiled kernel, and met through the public API."""

import numpy as np
import pytest

import numbamm as nmm
from numbamm.gpu import compiler
from numbamm.gpu.selection.medium_rows import select_row

from ..gpu.conftest import interpreted
from . import Fault

BARRIER = "bar.sync 0;"


def test_any_missing_barrier_is_a_race(rng):
    parts = compiler.to_ptx(select_row(4), (8, 0)).text.split(BARRIER)
    assert len(parts) > 4
    for gap in range(1, len(parts)):
        planted = BARRIER.join(parts[:gap]) + BARRIER.join(parts[gap:])
        with interpreted(), pytest.MonkeyPatch.context() as patch, nmm.Gpu() as gpu:
            patch.setattr(compiler, "to_cubin", lambda *_, text=planted: text.encode())
            nmm.top_k(gpu.asarray(rng.standard_normal(5000, np.float32)), 100, sorted=False)
            with pytest.raises(Fault, match="race"):
                gpu.synchronize()
