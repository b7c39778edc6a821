"""What GPU kernels are written in: Python that runs at compile time, on one thread's values."""

from ...codegen.control import Var, cases, when
from ...codegen.values import Value, constant, maximum, minimum, where
from .arithmetic import (
    LOG2_E,
    dp4a,
    fast_exp2,
    fast_reciprocal,
    fast_rsqrt,
    fma,
    fmax,
    fmax_nan,
    half2,
    lop3,
    pack_halves,
    popcount,
    prmt,
    round_to_int,
    vector,
    widen,
)
from .assembly import as_value, ptx, ptx_effect
from .control import either, loop, loop_while, return_if
from .matrices import load_matrices, mma
from .memory import (
    Bytes,
    Elements,
    Float32,
    Floats,
    Int32,
    Int32s,
    Int64,
    Int64s,
    Pointer,
    WideElements,
    WideNumber,
    Words,
    commit_copies,
    copy_async,
    pointer_at,
    register_dtype,
    shared,
    table,
    wait_copies,
)
from .threads import (
    WARP,
    ballot,
    barrier,
    block_count,
    block_index,
    block_reduce,
    lane_index,
    shuffle_from,
    shuffle_up,
    shuffle_xor,
    thread_index,
    warp_barrier,
    warp_index,
    warp_reduce,
)
