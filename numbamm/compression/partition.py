"""Sorting a list's items into groups, and putting the groups' results back in the list's order."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


class Partition:
    """The places that have each key. Groups are in order of first appearance."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        runs: dict[Any, list[slice]] = {}
        start = 0
        for key, alike in itertools.groupby(keys):
            runs.setdefault(key, []).append(slice(start, start := start + len([*alike])))
        self.keys, self._runs, self._length = list(runs), list(runs.values()), start

    def split(self, items: Sequence[_Item]) -> list[list[_Item]]:
        groups: list[list[_Item]] = [[] for _ in self._runs]
        for group, runs in zip(groups, self._runs, strict=True):
            for run in runs:
                group += items[run]
        return groups

    def merge(self, groups: Iterable[Sequence[_Item]]) -> list[_Item]:
        """The reverse of `split`."""
        items: list[Any] = [None] * self._length
        for group, runs in zip(groups, self._runs, strict=True):
            start = 0
            for run in runs:
                items[run] = group[start : (start := start + run.stop - run.start)]
        return items
