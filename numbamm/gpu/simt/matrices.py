"""The tensor cores. A warp holds a matrix as a vector of words in each lane.

With `g = lane // 4` and `t = lane % 4`, and counting K in words of two halves or four bytes:

    a, 16 rows by 8 words    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
    b, 8 columns by 8 words  (g, t), (g, t + 4)
    sums, 16 by 8            (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
"""

import numpy as np
from numpy.typing import DTypeLike

from ...codegen.values import Value
from .arithmetic import HALF_NAMES, vector
from .assembly import ptx_many, registers
from .memory import Pointer

_NAMES = HALF_NAMES | {np.dtype(np.int8): "s8", np.dtype(np.uint8): "u8"}


def mma(
    a: Value, b: Value, sums: Value, dtype: DTypeLike, b_dtype: DTypeLike | None = None
) -> Value:
    """`sums + a @ b.T`: float32 from float16 or bfloat16, or int32 from int8 and uint8."""
    kinds = ".".join(_NAMES[np.dtype(kind)] for kind in (dtype, b_dtype or dtype))
    depth, total = 32 // np.dtype(dtype).itemsize, "f32" if sums.dtype.kind == "f" else "s32"
    operands = ", ".join(registers(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kinds}.{total} {operands};"
    return vector(ptx_many(text, [sums.dtype] * 4, [*a, *b, *sums], pure=False))


def load_matrices(row: Pointer, *, transposed: bool = False) -> Value:
    """Load 4 matrices of 8 rows of 16 bytes from shared memory, as a word from each.

    Lane `8 * i + r` points to row `r` of matrix `i`, and each lane gets word `t` of row `g`.
    `transposed` first transposes each as 8 by 8 halves.
    """
    shape = "m8n8.x4" + ".trans" * transposed
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {registers(0, 4)}, [$4];"
    return vector(ptx_many(text, [np.uint32] * 4, [row.address], pure=False))
