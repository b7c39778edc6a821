"""Bugs planted in a compiled kernel."""

import numpy as np
import pytest

from numbamm.gpu import compiler
from numbamm.gpu.selection.keys import key_rule
from numbamm.gpu.selection.medium_rows import select_row

from . import Fault, Machine

BARRIER = "bar.sync 0;"


def test_any_missing_barrier_is_a_race(rng):
    a, k, kernel = rng.standard_normal(5000, np.float32), 100, select_row(4)
    ptx = compiler.to_ptx(kernel, (8, 0))

    def top_k(text):
        machine = Machine()
        data, values, indices = map(machine.allocate, (a.nbytes, 4 * k, 8 * k))
        machine.write(data, a)
        arguments = data, 0, values, indices, a.size, k, 1, key_rule(a.dtype, "largest")
        machine.load(text).launch(1, kernel.program.threads, ptx.shared_bytes, arguments)
        return machine.read(indices, 8 * k).view(np.int64)

    assert np.array_equal(top_k(ptx.text), np.argsort(-a)[:k])
    parts = ptx.text.split(BARRIER)
    assert len(parts) > 4
    for gap in range(1, len(parts)):
        with pytest.raises(Fault, match="race"):
            top_k(BARRIER.join(parts[:gap]) + BARRIER.join(parts[gap:]))
