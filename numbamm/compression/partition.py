"""Sorting a list's items into groups, and putting the groups' results back in the list's order."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


class Partition:
    """The places that have each key. Groups are in order of first appearance."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        # For each run of neighbours with one key: its group, and where it starts and stops there.
        self.runs: list[tuple[int, int, int]] = []
        groups: dict[Any, tuple[int, int]] = {}
        for key, alike in itertools.groupby(keys):
            group, first = groups.get(key, (len(groups), 0))
            groups[key] = group, (stop := first + len([*alike]))
            self.runs.append((group, first, stop))
        self.keys = list(groups)

    def split(self, items: Sequence[_Item]) -> list[list[_Item]]:
        groups: list[list[_Item]] = [[] for _ in self.keys]
        start = 0
        for group, first, stop in self.runs:
            groups[group] += items[start : (start := start + stop - first)]
        return groups

    def merge(self, groups: Sequence[Sequence[_Item]]) -> list[_Item]:
        """The reverse of `split`."""
        items: list[_Item] = []
        for group, first, stop in self.runs:
            items += groups[group][first:stop]
        return items
