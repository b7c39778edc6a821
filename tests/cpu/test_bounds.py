"""No kernel touches memory outside its arrays: each lies against a page that kills on contact."""

import pytest

from tests.processes import run_python
from tests.selection.fences import needs_mprotect


@pytest.mark.slow
@needs_mprotect
def test_arrays_between_guard_pages():
    code = """
        import itertools, mmap
        import numpy as np, numbamm as nmm
        from numbamm.formats import panels
        from tests.oracle import MAIN_FORMATS
        from tests.selection.fences import fenced

        def guarded(count, at_end):
            room = fenced(np.uint8, -(-(count + 1) // mmap.PAGESIZE) * mmap.PAGESIZE)
            return room[len(room) - count :] if at_end else room[:count]

        def empty(shape, dtype=float):
            count = int(np.prod(shape)) * np.dtype(dtype).itemsize
            return guarded(count, at_end).view(dtype).reshape(shape)

        def ones(*shape):
            array = empty(shape, np.float32)
            array[:] = 1
            return array

        nmm.qmatmul(np.ones((9, 999), np.float32), nmm.quantize(np.ones((999, 999)), "q4_0"))
        panels.aligned_bytes = lambda count: guarded(count, at_end)
        np.empty = np.zeros = empty  # for the library's own buffers too; a new map is zeroed
        cases = 0
        shapes = itertools.product([0, 1], MAIN_FORMATS, [1, 17, 83], [1, 33, 300])
        for at_end, name, width, columns in shapes:
            q = nmm.quantize(ones(width + 3, columns), name, importance=ones(columns))
            calls = itertools.product([q[3:], q[:width]], [1, 2, 5, 13], [False, True])
            for view, rows, exact in calls:
                result = nmm.qmatmul(ones(rows, columns), view, bias=ones(width), exact=exact)
                assert np.allclose(result, 1 + nmm.dequantize(view).sum(axis=1), rtol=1e-3)
                cases += 1
        print(cases)
    """
    assert run_python(code) == "1152\n"
