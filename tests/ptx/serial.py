"""Many lanes' atomic updates, as if made one after another."""

import numpy as np


def apply_in_turn(update, cells, at, operands, random, associative):
    """Update `cells[at]` in a random order, and return the value that each lane found."""
    turn = random.permutation(len(at))
    turn = turn[np.argsort(at[turn], kind="stable")]
    at, operands = at[turn], [operand[turn] for operand in operands]
    place = np.arange(len(at))
    leads = np.r_[True, at[1:] != at[:-1]]
    rank = place - np.maximum.accumulate(np.where(leads, place, 0))
    found = cells[at]
    if associative:
        (sums,) = operands
        for reach in 1 << np.arange(int(rank.max()).bit_length()):
            joined = update(sums[:-reach], sums[reach:])
            sums[reach:] = np.where(rank[reach:] >= reach, joined, sums[reach:])
        cells[at] = new = update(found, sums)
        found[1:] = np.where(leads[1:], found[1:], new[:-1])
    else:
        now = place[leads]
        while now.size:
            found[now] = cells[at[now]]
            cells[at[now]] = update(found[now], *(operand[now] for operand in operands))
            now = now[now + 1 < len(at)] + 1
            now = now[~leads[now]]
    result = np.empty_like(found)
    result[turn] = found
    return result
