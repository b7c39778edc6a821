import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from numbamm.cpu.cores import usable_cores


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({"Performance": 8, "Efficiency": 4}, 8),
        ({"Super": 4, "Performance": 8}, 12),
        ({}, 12),  # before macOS 12
    ],
)
def test_apples_efficiency_cores_are_not_counted(levels, expected, monkeypatch, tmp_path):
    settings = {"hw.nperflevels": len(levels).to_bytes(4, "little")} if levels else {}
    for level, (name, count) in enumerate(levels.items()):
        settings[f"hw.perflevel{level}.name"] = name.encode()
        settings[f"hw.perflevel{level}.logicalcpu"] = count.to_bytes(4, "little")

    def sysctlbyname(name, value, *_):
        value.raw = settings.get(name.decode(), b"")

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    assert usable_cores(tmp_path) == expected
