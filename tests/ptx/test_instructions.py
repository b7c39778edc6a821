"""Instructions against the PTX manual's definitions, in Python's exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from . import Unsupported
from .harness import evaluate, run
from .instruction import TYPES

N = 256


def integers(rng, kind):
    """Random bits, small numbers, and the extremes."""
    dtype = TYPES[kind]
    values = np.frombuffer(rng.bytes(N * dtype.itemsize), dtype).copy()
    values[: N // 2] = rng.integers(-3, 70, N // 2).astype(dtype)
    values[:8], values[8:16] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.permutation(values)


def field(value, at, bits, signed=False):
    value = value >> at & (1 << bits) - 1
    return value - (value >> bits - 1 << bits) if signed else value


def bfe(a, at, length, msb, signed):
    at, length = at & 255, length & 255
    sign = a >> min(at + length - 1, msb) & 1 if signed and length else 0
    return sum((a >> at + i & 1 if i < length and at + i <= msb else sign) << i for i in range(64))


def bfi(a, b, at, length):
    for i in range(length & 255):
        b = b & ~(1 << (at & 255) + i) | (a >> i & 1) << (at & 255) + i
    return b


def prmt(a, b, c):
    picked = [field(b << 32 | a, 8 * field(c, 4 * i, 3), 8, True) for i in range(4)]
    return sum((v >> 7 * field(c, 4 * i + 3, 1) & 255) << 8 * i for i, v in enumerate(picked))


def dp4a(a, b, c):
    return c + sum(field(a, i, 8) * field(b, i, 8, True) for i in range(0, 32, 8))


INTEGER_CASES = [
    ("add.sat.s32", "s32 s32 s32", lambda a, b: max(-(2**31), min(a + b, 2**31 - 1))),
    ("mul.hi.s32", "s32 s32 s32", lambda a, b: a * b >> 32),
    ("mul.hi.s64", "s64 s64 s64", lambda a, b: a * b >> 64),
    ("mul.hi.u64", "u64 u64 u64", lambda a, b: a * b >> 64),
    ("mad.wide.s32", "s64 s32 s32 s64", lambda a, b, c: a * b + c),
    ("mul.wide.u16", "u32 u16 u16", lambda a, b: a * b),
    ("min.u32", "u32 u32 u32", min),
    ("shl.b64", "u64 u64 u32", lambda a, n: a << min(n, 64)),
    ("shr.s32", "s32 s32 u32", lambda a, n: a >> n),
    ("shr.s32 {0},{1},40", "s32 s32", lambda a: a >> 40),
    ("shr.u16", "u16 u16 u32", lambda a, n: a >> n),
    ("shf.l.wrap.b32", "u32 u32 u32 u32", lambda a, b, n: b << n % 32 | a >> 32 - n % 32),
    ("shf.r.clamp.b32", "u32 u32 u32 u32", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("bfe.u32", "u32 u32 u32 u32", lambda *a: bfe(*a, 31, False)),
    ("bfe.s32", "s32 s32 u32 u32", lambda *a: bfe(*a, 31, True)),
    ("bfe.s64", "s64 s64 u32 u32", lambda *a: bfe(*a, 63, True)),
    ("bfi.b32", "u32 u32 u32 u32 u32", bfi),
    ("bfi.b64", "u64 u64 u64 u32 u32", bfi),
    ("popc.b64", "u32 u64", int.bit_count),
    ("clz.b32", "u32 u32", lambda a: 32 - a.bit_length()),
    ("bfind.s32", "u32 s32", lambda a: max(a, ~a).bit_length() - 1),
    ("bfind.shiftamt.u32", "u32 u32", lambda a: 32 - a.bit_length() if a else -1),
    ("brev.b32", "u32 u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("prmt.b32", "u32 u32 u32 u32", prmt),
    ("dp4a.u32.s32", "s32 u32 s32 s32", dp4a),
    ("cvt.s64.s32", "s64 s32", lambda a: a),
    ("cvt.u64.u32", "u64 u32", lambda a: a),
    ("cvt.s32.s8", "s32 u32", lambda a: field(a, 0, 8, True)),
    ("cvt.sat.s8.s32", "s32 s32", lambda a: max(-128, min(a, 127))),
    ("set.lt.u32.s32", "u32 s32 s32", lambda a, b: -(a < b)),
    ("lop3.b32 {0},{1},{2},{3},0xEA", "u32 u32 u32 u32", lambda a, b, c: a & b | c),
    ("lop3.b32 {0},{1},{2},{3},0x1A", "u32 u32 u32 u32", lambda a, b, c: (a & b | c) ^ a),
    ("mov.b64 {0},{{{1},{2}}}", "u64 u32 u32", lambda a, b: b << 32 | a),
    ("{{.reg .b16 x; mov.b32 {{x,{0}}},{1};}}", "u16 u32", lambda a: a >> 16),
    ("or.b32 r9,{2},1; div.s32 {0},{1},r9", "s32 s32 s32", lambda a, b: int(Fraction(a, b | 1))),
    ("or.b32 r9,{2},1; rem.s32 {0},{1},r9", "s32 s32 s32", lambda a, b: int(math.fmod(a, b | 1))),
]


def apply(text, result, *operands):
    if " " not in text:
        text += " " + ",".join(f"{{{i}}}" for i in range(len(operands) + 1))
    return evaluate(text, [TYPES[result]], *operands)[0]


@pytest.mark.parametrize(
    ("text", "kinds", "define"), INTEGER_CASES, ids=[c[0] for c in INTEGER_CASES]
)
def test_integers(rng, text, kinds, define):
    result, *kinds = kinds.split()
    operands = [integers(rng, kind) for kind in kinds]
    expected = [value % 2**64 for value in map(define, *(a.tolist() for a in operands))]
    assert (
        apply(text, result, *operands).tolist()
        == np.array(expected, "u8").astype(TYPES[result]).tolist()
    )


def rounded(exact, kind, direction):
    info = ml_dtypes.finfo(TYPES[kind])
    unit = Fraction(2) ** (max(math.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[direction]
    return float(whole(exact / unit) * unit)


def floats(rng, kind):
    return (rng.normal(size=N) * 2.0 ** rng.integers(-14, 5, N)).astype(TYPES[kind])


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{op}.{way}.f32"
            for op in ("add", "mul", "fma", "div")
            for way in ("rn", "rz", "rm", "rp")
        ),
        *("fma.rn.f16", "fma.rn.bf16", "mul.rn.f16", "fma.rn.f64"),
        *("cvt.rn.bf16.f64", "cvt.rz.f16.f32", "cvt.rn.f32.s64", "cvt.rp.f32.u32"),
    ],
)
def test_rounding(rng, text):
    op, direction, result, *source = text.split(".")
    define = {
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "div": lambda a, b: a / b,
        "fma": lambda a, b, c: a * b + c,
        "cvt": lambda a: a,
    }[op]
    kind = (source or [result])[0]
    make = integers if kind[0] in "su" else floats
    operands = [make(rng, kind) for _ in range(define.__code__.co_argcount)]
    exact = map(define, *(map(Fraction, a.tolist()) for a in operands))
    assert apply(text, result, *operands).tolist() == [rounded(v, result, direction) for v in exact]


@pytest.mark.parametrize(
    ("text", "result", "operands", "expected"),
    [
        ("fma.rn.f32", "f32", (1 + 2**-12, 1 + 2**-12, 2**-80), 1 + 2**-11 + 2**-23),
        ("cvt.rni.s32.f32", "s32", (2.5,), 2),
        ("cvt.rzi.s32.f32", "s32", (3e9,), 2**31 - 1),
        ("cvt.rmi.u32.f32", "u32", (-0.5,), 0),
        ("cvt.rzi.s32.f32", "s32", (np.nan,), 0),
        ("cvt.rzi.s64.f32", "s64", (np.nan,), -(2**63)),
        ("cvt.rni.sat.s8.f32", "s32", (-300,), -128),
        ("cvt.sat.f32.f32", "f32", (np.nan,), 0),
        ("cvt.rz.f16.f32", "f16", (1e9,), 65504),
        ("cvt.rn.f16x2.f32", "u32", (1, -2), 0x3C00_C000),
        ("cvt.rn.bf16x2.f32", "u32", (np.nan, 1), 0x7FFF_3F80),
        ("cvt.rna.tf32.f32", "f32", (1 + 2**-11,), 1 + 2**-10),
        ("sub.f32", "u32", (np.inf, np.inf), 0x7FFF_FFFF),
        ("mul.ftz.f32", "f32", (2**-130, 2**20), 0),
        ("max.f32", "f32", (np.nan, -1), -1),
        ("max.NaN.f32", "u32", (np.nan, -1), 0x7FFF_FFFF),
        ("min.f32", "u32", (0.0, -0.0), 1 << 31),
        ("copysign.f32", "f32", (-1, 3), -3),
        ("ex2.approx.ftz.f32", "f32", (-130,), 0),
        ("rsqrt.approx.f32", "f32", (0.25,), 2),
        ("set.ne.u32.f32", "s32", (np.nan, 1), 0),
        ("set.geu.u32.f32", "s32", (np.nan, 1), -1),
    ],
)
def test_special_floats(text, result, operands, expected):
    assert apply(text, result, *(np.full(32, a, "f4") for a in operands))[0] == expected


def test_pairs_of_halves(rng):
    a, b, c = rng.integers(-20, 20, (3, 2 * N)).astype("f2")
    got = apply("fma.rn.f16x2", "u32", a.view("u4"), b.view("u4"), c.view("u4"))
    assert np.array_equal(got.view("f2"), a * b + c)


@pytest.mark.parametrize(
    ("text", "define"),
    [
        ("shfl.sync.bfly.b32 {0},{1},5,31,-1", lambda w, i: w[i ^ 5]),
        ("shfl.sync.up.b32 {0},{1},3,0x1800,-1", lambda w, i: w[i - 3 * (i % 8 >= 3)]),
        ("shfl.sync.down.b32 {0}|p0,{1},3,0x181f,-1", lambda w, i: w[i + 3 * (i % 8 < 5)]),
        ("shfl.sync.idx.b32 {0},{1},9,0x181f,-1", lambda w, i: w[i // 8 * 8 + 1]),
        ("shfl.sync.idx.b32 {0},{1},{1},31,-1", lambda w, i: w[w[i]]),
        ("redux.sync.add.u32 {0},{1},-1", lambda w, i: sum(w)),
        (
            "setp.lt.u32 p0,t,9; @p0 redux.sync.add.u32 {0},{1},511",
            lambda w, i: sum(w[:9]) * (i < 9),
        ),
        (
            "match.any.sync.b32 {0},{1},-1",
            lambda w, i: sum(1 << j for j in range(32) if w[j] == w[i]),
        ),
        (
            "setp.eq.u32 p0,{1},0; vote.sync.ballot.b32 {0},!p0,-1",
            lambda w, i: sum(1 << j for j in range(32) if w[j]),
        ),
    ],
)
def test_warps(rng, text, define):
    warps = rng.integers(0, 9, (2, 32), np.uint32)
    expected = [define(warp, lane) for warp in warps.tolist() for lane in range(32)]
    assert apply(text, "u32", warps.ravel()).tolist() == expected


def test_lanes_meet_again_after_loops_of_unlike_length():
    body = """mov.u32 r1, 0; mov.u32 r2, 0; bra test;
        after: shfl.sync.bfly.b32 r3, r1, 1, 31, -1; st.global.u32 [mine], r3; ret;
        again: add.u32 r1, r1, r2; add.u32 r2, r2, 1;
        test: setp.le.u32 p0, r2, t; @p0 bra again; bra after;"""
    t = np.arange(40) ^ 1
    assert np.array_equal(run(body, grid=3, block=40), np.tile(t * (t + 1) // 2, 3))


def test_a_barrier_counts_votes():
    body = "setp.le.u32 p0, t, block; bar.red.popc.u32 r1, 0, p0; st.global.u32 [mine], r1;"
    assert np.array_equal(run(body, grid=3), np.repeat([1, 2, 3], 64))


@pytest.mark.parametrize("update", ["add.u32 r1, [tile], 1", "inc.u32 r1, [tile], 99"])
def test_atomics_take_turns_in_no_fixed_order(update):
    body = f"st.shared.u32 [cell], 0; bar.sync 0; atom.shared.{update}; st.global.u32 [mine], r1;"
    first, second = run(body, grid=2).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(64)) != first


def test_tables_and_local_memory_through_generic_addresses():
    body = """.local .align 4 .b8 stack[8];
        and.b32 r1, t, 1; mov.u64 d0, table; cvta.const.u64 d0, d0; mad.wide.u32 d0, r1, 1, d0;
        ld.s8 r2, [d0+1]; mov.u64 d1, stack; cvta.local.u64 d1, d1; st.u32 [d1+4], r2;
        ld.local.u32 r3, [stack+4]; st.u32 [mine], r3;"""
    got = run(body, module=".const .align 1 .b8 table[3] = {1, 254};")
    assert got.view("i4").tolist() == [-2, 0] * 32


def test_a_short_copy_is_filled_with_zeros():
    body = """and.b32 r1, t, 7; min.u32 r1, r1, 4; cp.async.ca.shared.global [cell], [mine], 4, r1;
        cp.async.wait_all; ld.shared.u32 r2, [cell]; st.global.u32 [mine], r2;"""
    got = run(body, np.full(64, 0x04030201, np.uint32))
    assert got[:6].tolist() == [0, 1, 0x0201, 0x030201, 0x04030201, 0x04030201]


@pytest.mark.parametrize(
    "text", ["wgmma.fence.sync.aligned", "add.cc.u32 r1, r1, r1", "mov.u32 r1, %clock"]
)
def test_what_is_unknown_is_refused(text):
    with pytest.raises(Unsupported, match=text.split()[0]):
        run(text + ";")
