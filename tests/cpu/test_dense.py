"""The dense plans that `nmm.matmul` alone doesn't reach, beside NumPy in float64."""

import json
import pickle
import platform
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view

from numbamm.cpu import dense
from tests.processes import run_python

WEIGHT_DTYPES = [np.float32, np.float16, bfloat16]


def among_nans(values):
    """A copy with NaN on either side, and the whole buffer."""
    whole = np.full(values.size + 256, np.nan, np.float32)
    whole[128:-128] = values.ravel()
    return whole[128:-128].reshape(values.shape), whole


def times_packed(x, matrix, threads=2):
    out = np.empty((len(x), matrix.shape[0]), np.float32)
    dense.plan_packed(matrix, len(x), matrix.shape[1], False, threads)(x, None, out)
    return out


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_the_product_with_packed_weights(rng, dtype):
    for _ in range(80):
        rows = int(rng.choice([1, 2, 3, 4, 7, 13, 96, 97, 200]))
        outputs, depth = map(int, rng.choice([1, 7, 32, 33, 64, 128, 129, 300, 600], 2))
        hop, add = int(rng.choice([depth, 1, 5])), rng.random() < 0.5
        weight = rng.standard_normal((outputs, depth)).astype(dtype, order=rng.choice(["C", "F"]))
        bias = rng.random(outputs) if rng.random() < 0.5 else None
        x, _ = among_nans(rng.standard_normal((rows - 1) * hop + depth))
        out, whole = among_nans(rng.random((rows, outputs)) + (0 if add else np.nan))
        want = sliding_window_view(x.astype(float), depth)[::hop] @ weight.astype(float).T
        want += (out if add else 0) + (0 if bias is None else bias)
        dense.plan_packed(dense.pack(weight), rows, hop, add, 2)(x, bias, out)
        np.testing.assert_allclose(out, want, atol=1e-4)
        assert np.isnan(whole).sum() == 256


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_a_row_has_the_same_bits_in_any_company(rng, dtype):
    matrix = dense.pack(rng.standard_normal((200, 1100)).astype(dtype))
    x = rng.standard_normal((300, 1100), np.float32)
    whole = times_packed(x, matrix, 1)
    for threads, rows in (3, 300), (7, 40), *((2, rows) for rows in range(1, 9)):
        assert np.array_equal(times_packed(x[-rows:], matrix, threads), whole[-rows:])


@pytest.mark.parametrize("shape", [(70, 33), (0, 5), (5, 0)])
def test_packed_weights_survive_pickling(rng, shape):
    weight = rng.integers(-9, 9, shape).astype(np.float32)
    x = rng.integers(-9, 9, (3, shape[1])).astype(np.float32)
    assert np.array_equal(
        times_packed(x, pickle.loads(pickle.dumps(dense.pack(weight)))), x @ weight.T
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "shape", [(1, 300, 70), (300, 300, 3), (70, 600, 200), (1, 2100, 1030), (1030, 2100, 1)]
)
def test_a_bias_is_added_before_rounding(rng, dtype, shape):
    m, k, n = shape
    a, b = (rng.integers(-3, 4, size).astype(dtype) for size in ((m, k), (k, n)))
    bias = rng.integers(-4000, 4000, n) / 4
    want = (0.5 * (a.astype(float) @ b.astype(float)) + bias).astype(dtype)
    for order in "CF":
        arrays = (
            np.asarray(a, order=order),
            np.asarray(b, order=order),
            np.empty((m, n), dtype, order),
        )
        layouts = [(array.dtype, array.shape, array.strides) for array in arrays]
        dense.plan_matmul(*layouts, np.dtype(dtype), 0.5, True, 2)(*arrays, bias)
        assert np.array_equal(arrays[2], want)


@pytest.mark.slow
def test_amx_by_emulation():
    chosen = "subnormal or test_dense and (i1 or bfloat16) or than_one and bfloat16 and shape3"
    files = ["tests/ops/test_matmul.py", "tests/cpu/test_short_form.py"]
    arguments = ["-qx", "-p", "no:cacheprovider", *files, "-k", chosen]
    code = f"""
        import sys, pytest
        from numbamm.cpu import compiler
        pytest.main({arguments}) and sys.exit("failed")
        assert sum("multiply_matrices" in name for name in compiler._engines) == 2
    """
    run_python(code, NUMBAMM_ISA="amx-emulated")


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
@pytest.mark.parametrize(
    ("chosen", "cpu", "features", "instructions"),
    [
        ("amx", "sapphirerapids", "+amx-tile,+amx-int8,+amx-bf16", ["tdpbssd", "tdpbf16ps"]),
        ("avx512-zen", "znver4", "+sse4a", ["vpdpbusd", "vdpbf16ps"]),
    ],
    ids=["amx", "zen"],
)
def test_the_real_target_gets_its_instructions(chosen, cpu, features, instructions):
    extensions = "f", "bw", "dq", "vl", "vnni", "vbmi", "bf16"
    features += ",+avx2,+fma,+f16c" + "".join(f",+avx512{name}" for name in extensions)
    code = f"""
        import ctypes, json, unittest.mock, llvmlite.binding as llvm, numpy as np
        from ml_dtypes import bfloat16
        with unittest.mock.patch.object(ctypes.CDLL, "syscall", lambda *_: 0, create=True):
            from numbamm.cpu import compiler  # as if Linux had let it use AMX
        from numbamm.cpu.dense import matmul

        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple("x86_64-unknown-linux-gnu")
        llvm.initialize_native_asmparser()
        compiler.target_machine = lambda: target.create_target_machine({cpu!r}, {features!r}, 3)
        compiler.entry_address = lambda entry: entry
        dtypes = [np.dtype(each) for each in (np.int8, np.int32, bfloat16, np.float32)]
        found = (matmul._routines(a, a, sum, sum) for a, sum in (dtypes[:2], dtypes[2:]))
        print(json.dumps([compiler.assembly(each[matmul.Path.PACKED].multiply) for each in found]))
    """
    output = run_python(code, NUMBA_CPU_FEATURES=features, NUMBAMM_ISA=chosen)
    for assembly, instruction in zip(json.loads(output), instructions, strict=True):
        assert assembly.count(instruction) >= 4
