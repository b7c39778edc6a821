"""Tensor-core fragments against the strides in CUTLASS, so that the kernels and the interpreter
can't agree on one misreading of the manual.

The figures are from cute/atom/mma_traits_sm80.hpp and copy_traits_sm75.hpp. A layout is the strides
of `lane % 4` and `lane // 4`, then of each bit of a lane's element number, in column-major order.
"""

import numpy as np
import pytest

from .harness import evaluate, run
from .instruction import TYPES

C_16, C_8 = (32, 1, 16, 8), (16, 1, 8)
LAYOUTS = {
    "m16n8k16.f32.f16": ((32, 1, 16, 8, 128), (16, 1, 8, 64), C_16),
    "m16n8k16.f16.f16": ((32, 1, 16, 8, 128), (16, 1, 8, 64), C_16),
    "m16n8k16.f32.bf16": ((32, 1, 16, 8, 128), (16, 1, 8, 64), C_16),
    "m16n8k8.f32.f16": (C_16, C_8, C_16),
    "m16n8k8.f32.tf32": ((16, 1, 8, 64), (8, 1, 32), C_16),
    "m16n8k4.f32.tf32": ((16, 1, 8), (8, 1), C_16),
    "m8n8k4.f64.f64": ((8, 1), (8, 1), C_8),
    "m8n8k16.s32.s8": ((32, 1, 8, 16), (32, 1, 8, 16), C_8),
    "m16n8k16.s32.u8": ((64, 1, 16, 32, 8), (32, 1, 8, 16), C_16),
    "m16n8k32.s32.s8": ((64, 1, 16, 32, 8, 256), (32, 1, 8, 16, 128), C_16),
}


def places(layout):
    lane, element = np.arange(32)[:, None], np.arange(1 << len(layout) - 2)
    within = sum((element >> bit & 1) * stride for bit, stride in enumerate(layout[2:]))
    return lane % 4 * layout[0] + lane // 4 * layout[1] + within


def registers(matrices, layout):
    held = np.concatenate([matrix.ravel("F")[places(layout)] for matrix in matrices])
    return list(held.view("u8" if held.itemsize == 8 else "u4").T)


@pytest.mark.parametrize("form", LAYOUTS)
def test_mma(rng, form):
    shape, total, factor = form.split(".")
    m, k = int(shape[1:].partition("n")[0]), int(shape.partition("k")[2])
    dtype = TYPES[factor.replace("tf", "f")]
    a, b = (rng.integers(-9, 9, (2, rows, k)).astype(dtype) for rows in (m, 8))
    c = rng.integers(-9, 9, (2, m, 8)).astype(TYPES[total])
    expected = (a.astype("f8") @ b.astype("f8").transpose(0, 2, 1) + c).astype(c.dtype)
    fragments = list(map(registers, (a, b, c), LAYOUTS[form]))
    names = (f"{{{i}}}" for i in range(16))
    lists = ["{{" + ",".join(next(names) for _ in f) + "}}" for f in (fragments[2], *fragments)]
    text = f"mma.sync.aligned.{shape}.row.col.{total}.{factor}.{factor}.{total} {','.join(lists)}"
    got = evaluate(text, [r.dtype for r in fragments[2]], *(r for f in fragments for r in f))
    assert np.array_equal(got, registers(expected, LAYOUTS[form][2]))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    ("suffix", "layout"), [("", (2, 8, 1, 64, 128)), (".trans", (16, 1, 8, 64, 128))]
)
def test_ldmatrix(count, suffix, layout):
    """CUTLASS counts in bits; these strides count 16-bit elements."""
    rows = np.arange(64 * 8, dtype=np.uint16).reshape(64, 8)
    body = f"""ld.global.v4.u32 {{r0,r1,r2,r3}}, [mine]; st.shared.v4.u32 [cell], {{r0,r1,r2,r3}};
        bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x{count}{suffix}.shared.b16
            {{{",".join(f"r{i}" for i in range(count))}}}, [cell];
        st.global.v4.u32 [mine], {{r0,r1,r2,r3}};"""
    expected = np.concatenate([places(layout), places(layout) + 256])
    assert np.array_equal(run(body, rows)[:, : 2 * count], expected[:, : 2 * count])
