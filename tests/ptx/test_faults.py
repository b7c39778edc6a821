"""Each program runs cleanly, and faults once its bug is planted."""

import numpy as np
import pytest

from . import Fault, Machine
from .harness import FRAME, run

EXCHANGE = """st.shared.u32 [cell], t;
    xor.b32 r1, t, {}; mov.u32 r2, tile; mad.lo.u32 r1, r1, 4, r2;
    {} ld.shared.u32 r3, [r1]; {} st.shared.u32 [cell], r3;"""
ACROSS_WARPS = EXCHANGE.format(32, "bar.sync 0;", "barrier.sync 0;")
WITHIN_A_WARP = EXCHANGE.format(1, "bar.warp.sync -1;", "bar.warp.sync 0xffffffff;")
PIPELINE = """cp.async.ca.shared.global [cell], [mine], 4; cp.async.commit_group;
    cp.async.ca.shared.global [cell+256], [mine], 4; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0; ld.shared.u32 r1, [tile];"""
LAST_BLOCK = """st.global.u32 [mine], t; membar.gl; bar.sync 0; setp.ne.u32 p0, t, 0; @p0 ret;
    atom.global.add.u32 r1, [count], 1; setp.ne.u32 p0, r1, 99; @p0 ret;
    ld.global.u32 r2, [base+260]; ld.global.u32 r2, [base+4];"""
CHAIN = """setp.ne.u32 p0, t, 0; @p0 ret;
    spin: ld.acquire.gpu.global.u32 r1, [count]; setp.ne.u32 p0, r1, block; @p0 bra spin;
    st.global.u32 [base], block; red.release.gpu.global.add.u32 [count], 1;"""
HISTOGRAM = """st.shared.u32 [cell], 0; bar.sync 0; red.shared.add.u32 [tile], 1;
    barrier.sync 0; ld.shared.u32 r1, [tile];"""
ONE_REWRITES = """ld.shared.u32 r1, [tile]; setp.eq.u32 p0, t, {}; @p0 ld.shared.u32 r1, [tile];
    bar.sync 0; @p0 st.shared.u32 [tile], 1;"""
MATRIX = (
    """setp.lt.u32 p0, t, 32; @p0 ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r1}, [tile];"""
)
SHUFFLE = """setp.lt.u32 p0, t, 16; @!p0 bra on; shfl.sync.bfly.b32 r1, t, 1, 31, 0xffff;
    on: bar.sync 0;"""

BUGS = {
    "read before the barrier": (ACROSS_WARPS, "bar.sync 0;", "", "race with the write"),
    "write before the barrier": (ACROSS_WARPS, "barrier.sync 0;", "", "race with the read"),
    "too narrow a barrier": (ACROSS_WARPS, "bar.sync 0", "bar.warp.sync -1", "race"),
    "no warp barrier": (WITHIN_A_WARP, "bar.warp.sync -1;", "", "race with the write"),
    "the first reader writes": (ONE_REWRITES.format(0), "bar.sync 0;", "", "race with the read"),
    "the last reader writes": (ONE_REWRITES.format(63), "bar.sync 0;", "", "race with the read"),
    "lax wait": (PIPELINE, "wait_group 1", "wait_group 2", "in flight"),
    "no commit": (PIPELINE, "cp.async.commit_group;", "", "in flight"),
    "wait after the barrier": (
        PIPELINE,
        "cp.async.wait_group 1; bar.sync 0;",
        "bar.sync 0; cp.async.wait_group 1;",
        "race",
    ),
    "atomics before the clearing": (HISTOGRAM, "bar.sync 0;", "", "race with the write"),
    "read before the atomics": (HISTOGRAM, "barrier.sync 0;", "", "race with the atomic"),
    "blocks write one place": ("st.global.u32 [mine], block;", "mine", "base", "race"),
    "blocks far apart": (
        "st.global.u32 [mine], t; setp.eq.u32 p0, block, 99; @p0 ld.global.u8 r1, [mine];",
        "u8 r1, [mine]",
        "u8 r1, [base+1]",
        "race",
    ),
    "bytes of one word": ("st.shared.u8 [cell], t; ld.shared.u8 r1, [tile+1];", "+1", "", "race"),
    "no fence": (LAST_BLOCK, "membar.gl;", "", "race with the write"),
    "no release": (CHAIN, "red.release", "red.relaxed", "race with the write"),
    "a flag that never comes": (CHAIN, "[count], 1", "[count], 0", "hang"),
    "stale read-only load": (
        "st.global.u32 [mine], t; ld.global.u32 r1, [mine];",
        "ld.global",
        "ld.global.nc",
        "read-only",
    ),
    "past the end": (
        "ld.global.u8 r1, [mine+3];",
        "+3",
        "+4",
        "out of bounds.*block 99, thread 63",
    ),
    "before the start": ("st.global.u32 [mine+0], t;", "+0", "+-4", "out of bounds"),
    "past shared memory": ("ld.shared.u32 r1, [cell+768];", "768", "772", "out of bounds"),
    "a cut address": (
        "and.b64 d0, mine, -1; ld.u32 r1, [d0];",
        "-1",
        "0xffffffff",
        "out of bounds",
    ),
    "misaligned": ("ld.global.v2.u32 {r1, r2}, [base];", "base", "base+4", "misaligned"),
    "part of a warp": (MATRIX, "t, 32", "t, 33", "part of the warp"),
    "members that never come": (SHUFFLE, "0xffff", "-1", "deadlock"),
    "not a member": (SHUFFLE, "0xffff", "0xff", "member mask"),
    "division by zero": ("setp.ne.u32 p0, t, 0; @p0 div.u32 r1, 1, t;", "@p0", "", "by zero"),
}


@pytest.mark.parametrize("name", BUGS)
def test_planted_bugs(name, monkeypatch):
    monkeypatch.setattr("tests.ptx.batch.MAX_POLLS", 200)
    body, right, wrong, complaint = BUGS[name]
    launch = {"grid": 100, "module": ".global .align 4 .u32 count;"}
    run(body, **launch)
    with pytest.raises(Fault, match=complaint):
        run(body.replace(right, wrong), **launch)


@pytest.mark.parametrize("body", ["", "ld.shared.u32 r1, [cell];"])
def test_registers_and_shared_memory_start_as_nan(body):
    assert np.isnan(run(body + "st.global.u32 [mine], r1;").view("f4")).all()


def test_uninitialised_and_freed_memory():
    machine = Machine()
    kernel = machine.load(FRAME.format(body="ld.global.u32 r1, [mine];", pitch=4, module=""))
    address = machine.allocate(128)
    machine.fill(address, 0, 127)
    for use in lambda: kernel.launch(1, 32, 0, [address]), lambda: machine.read(address, 128):
        with pytest.raises(Fault, match="uninitialised"):
            use()
    kernel.launch(1, 31, 0, [address])
    machine.unmap(address, 128)
    with pytest.raises(Fault, match="freed"):
        kernel.launch(1, 31, 0, [address])


@pytest.mark.parametrize(
    ("launch", "complaint"),
    [
        ((0, 32, 0, [0]), "grid"),
        (((1, 65536), 32, 0, [0]), "grid"),
        ((1, (64, 32), 0, [0]), "block"),
        ((1, 32, 228 << 10, [0]), "shared memory"),
        ((1, 32, 0, []), "0 arguments"),
        ((1, 32, 0, [np.int32(0)]), "u64"),
        ((1, 32, 0, [np.float64(0)]), "u64"),
    ],
)
def test_bad_launches(launch, complaint):
    with pytest.raises(Fault, match=complaint):
        Machine().load(FRAME.format(body="", pitch=4, module="")).launch(*launch)
