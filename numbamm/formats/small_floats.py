"""The floats of 4 and 8 bits, in the terms that descriptions use."""

from typing import Any

import numpy as np

from .blocks import Block

DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def half_e8m0(block: Block, byte: Any) -> Any:
    """`2 ** (byte - 128)`, of which the two smallest are subnormal."""
    return block.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).view(np.float32)


def e4m3_magnitude(block: Block, byte: Any) -> Any:
    """The value of a byte's low seven bits. The code for NaN comes out as 480."""
    as_normal = (((byte & 127) << 20) + (120 << 23)).view(np.float32)
    as_subnormal = as_normal + (as_normal - 2.0**-6)
    return block.where(as_subnormal < as_normal, as_subnormal, as_normal)
