"""Winograd's inner product, which trades one of two multiplications for two additions.

`x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2`, and the last two terms belong to one side
each, so they are worked out beforehand. It pays where adders stand idle beside the multipliers.

The sums must fit in bytes, one unsigned and one signed. So activations stay within `Scheme.peak`,
`peak` is added to w2, and `peak - 128` to w1.
"""

import numpy as np

from ..simd import Value, constant
from .scheme import Scheme


def pair_weights(scheme: Scheme, operands: list[Value]) -> tuple[list[Value], Value]:
    """A group's operands with their biases, and the sum of their products, which is in excess."""
    operands, excess = list(operands), constant(0, np.uint32, operands[0].lanes)
    for step in scheme.pairs:
        operands[step] = _add_bytes(operands[step], scheme.peak + 128)
        operands[step + 1] = _add_bytes(operands[step + 1], scheme.peak)
        excess = scheme.dot.add(excess, operands[step + 1], operands[step])
    return operands, excess


def start_terms(scheme: Scheme, x: Value) -> Value:
    """For each rounded activation, its term of the number from which its group's sum starts."""
    steps = np.arange(x.lanes) % scheme.dot.span // 4
    is_first, is_second = np.isin(steps, scheme.pairs), np.isin(steps - 1, scheme.pairs)
    biases = scheme.dot.offset + scheme.peak * (is_first | is_second) - 128 * is_first
    partners = x[(np.arange(x.lanes) + 4 * is_first).tolist()]
    partners &= constant((-1 * is_first).tolist(), np.int32)
    return x * (constant((-biases).tolist(), np.int32) - partners)


def pair_factors(weights: list[Value], x: list[Value]) -> tuple[Value, Value]:
    """The unsigned and the signed bytes whose product stands for two steps'."""
    return _add_bytes(weights[1], x[0]), _add_bytes(weights[0], x[1])


def _add_bytes(words: Value, more: Value | int) -> Value:
    addend = more.view(np.uint8) if isinstance(more, Value) else more
    return (words.view(np.uint8) + addend).view(np.uint32)
