"""The portable primitives, through whole kernels, compiled for a processor with no extensions."""

import pytest

from tests.oracle import MAIN_FORMATS
from tests.processes import run_python


@pytest.mark.parametrize("name", [*MAIN_FORMATS, "nvfp4"])
def test_a_generic_processor_gets_the_same_answers(name):
    code = f"""
        import numpy as np, numbamm as nmm
        from numbamm.cpu.simd import isa
        from tests.oracle import decode, nmse, sample_weights

        weights = sample_weights()[0][:37, :1000]
        q = nmm.quantize(weights, {name!r})
        values = decode(q.to_blocks(), {name!r})[:, :1000]
        assert np.array_equal(nmm.dequantize(q), values)
        assert nmse(values, weights) < 0.01
        x = np.random.default_rng(0).standard_normal((19, 1000), np.float32)
        for exact, bound in (False, 1e-4), (True, 1e-10):
            whole = nmm.qmatmul(x, q, exact=exact)
            assert nmse(whole, x.astype(float) @ values.T) < bound
            for rows in range(1, 9):
                assert np.array_equal(nmm.qmatmul(x[:rows], q, exact=exact), whole[:rows])
        print(isa.name)
    """
    assert run_python(code, NUMBA_CPU_NAME="generic") == "portable\n"
