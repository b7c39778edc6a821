"""Winograd's inner product, which trades one of two multiplications for two additions.

`x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2`, and the last two terms belong to one side
each, so they are worked out beforehand. It pays where adders stand idle beside the multipliers.

The sums must fit in bytes, one unsigned and one signed. So activations stay within `Scheme.peak`,
`peak` is added to w2, and `peak - 128` to w1. The first steps of each group are taken in pairs.
"""

import numpy as np

from ..simd import Value, constant, isa
from .scheme import Scheme


def pair_weights(scheme: Scheme, operands: list[Value]) -> tuple[list[Value], Value]:
    """A group's operands with their biases, and the sum of their products, which is in excess."""
    operands, excess = list(operands), constant(0, np.uint32, operands[0].lanes)
    for step in range(0, 2 * scheme.pairs, 2):
        operands[step] = _add_bytes(operands[step], scheme.peak + 128)
        operands[step + 1] = _add_bytes(operands[step + 1], scheme.peak)
        excess = scheme.dot.add(excess, operands[step + 1], operands[step])
    return operands, excess


def start_terms(scheme: Scheme, x: Value) -> Value:
    """For each rounded activation, its term of the number from which its group's sum starts."""
    places = [lane % scheme.dot.span for lane in range(x.lanes)]
    biases = [
        (place < 8 * scheme.pairs) * (scheme.peak - 128 * (place % 8 < 4)) for place in places
    ]
    is_first = [-(place < 8 * scheme.pairs and place % 8 < 4) for place in places]
    partners = x[[lane | 4 for lane in range(x.lanes)]] & constant(is_first, np.int32)
    return x * (-scheme.dot.offset - constant(biases, np.int32) - partners)


def add_pair(scheme: Scheme, total: Value, weights: list[Value], x: list[Value]) -> Value:
    """Add two steps' products with one multiplication."""
    unsigned, signed = _add_bytes(weights[1], x[0]), _add_bytes(weights[0], x[1])
    return isa.pin(scheme.dot.add(total, unsigned, signed))


def _add_bytes(words: Value, more: Value | int) -> Value:
    addend = more.view(np.uint8) if isinstance(more, Value) else more
    return (words.view(np.uint8) + addend).view(np.uint32)
