"""NVIDIA's own code for the math functions, interpreted, against NumPy.

It leans on directed rounding, bit tricks, tables and local arrays, and owes nothing to our kernels.
"""

import numpy as np
import pytest

from . import Machine

SOURCE = """extern "C" __global__ void apply({0}* p) {{
    {0} x = p[threadIdx.x]; p[threadIdx.x] = {1}; }}"""


def compiled(source):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"apply.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_80"])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    text = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    return text.rstrip(b"\0").decode()


@pytest.mark.parametrize(
    ("kind", "expression", "oracle"),
    [
        ("float", "expf(x)", np.exp),
        ("float", "log1pf(x)", np.log1p),
        ("float", "sinf(x * 1048576)", lambda x: np.sin(x * 2**20)),
        ("float", "powf(1.5f, x)", lambda x: 1.5**x),
        ("float", "fmodf(x, 0.375f)", lambda x: np.fmod(x, 0.375)),
        ("double", "exp(x)", np.exp),
        ("double", "log(x)", np.log),
        ("double", "tanh(x)", np.tanh),
    ],
)
def test_math(kind, expression, oracle, rng):
    x = (rng.normal(size=256) * 10).astype("f4" if kind == "float" else "f8")
    x[:5] = 0, -1, np.inf, -np.inf, np.nan
    machine = Machine()
    address = machine.allocate(x.nbytes)
    machine.write(address, x)
    machine.load(compiled(SOURCE.format(kind, expression))).launch(1, x.size, 0, [address])
    with np.errstate(all="ignore"):
        expected = oracle(x.astype("f8"))
    got = machine.read(address, x.nbytes).view(x.dtype)
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(x.dtype).eps)
