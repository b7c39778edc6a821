import itertools

import numpy as np
import pytest

from numbamm.cpu.repack import pack_rows
from numbamm.formats.families import FAMILIES, variant
from numbamm.formats.panels import empty_panels, pack
from numbamm.formats.table import LAYOUTS
from tests.selection.fences import fenced, needs_mprotect


def assert_packs_as_numpy_does(layout, data, panels=None):
    shape = len(data), data.shape[1] // layout.block_bytes
    expected = empty_panels(layout, *shape)
    panels = empty_panels(layout, *shape) if panels is None else panels
    panels.view(np.uint8).fill(0xA5)
    pack(layout, data, expected)
    pack_rows(layout, data, panels)
    assert panels.tobytes() == expected.tobytes()


def variants(name, rng):
    choices = FAMILIES[name].choices
    every = [*itertools.product(*choices.values())]
    for number in rng.permutation(len(every))[:8]:
        yield variant(name, **dict(zip(choices, every[number], strict=True)))


@pytest.mark.parametrize("name", dict.fromkeys([*LAYOUTS, *FAMILIES]))
def test_every_format(name, rng):
    for layout in variants(name, rng) if name in FAMILIES else [LAYOUTS[name]]:
        for rows, blocks in (1, 1), (37, 3):
            data = rng.integers(256, size=(rows, blocks * layout.block_bytes), dtype=np.uint8)
            assert_packs_as_numpy_does(layout, data)


def test_many_tasks_and_any_strides(rng, set_threads, monkeypatch):
    monkeypatch.setattr("numbamm.cpu.repack._TASK_BYTES", 50_000)
    set_threads(3)
    data = rng.integers(256, size=(2001, 2 * 840), dtype=np.uint8)
    for rows in data, data[::-2], data[:, 840:], data[:, ::2]:
        assert_packs_as_numpy_does(LAYOUTS["q6_k"], rows)


@needs_mprotect
@pytest.mark.parametrize("rows", [1, 16, 17, 48])
def test_nothing_is_touched_past_the_ends(rows, rng):
    for layout in LAYOUTS["mxfp4"], LAYOUTS["q8_0"], variant("int", bits=1, span=32):
        data = fenced(np.uint8)[-rows * layout.block_bytes :].reshape(rows, -1)
        data[:] = rng.integers(256, size=data.shape)
        like = empty_panels(layout, rows, 1)
        panels = fenced(np.uint8)[-like.nbytes :].view(like.dtype).reshape(like.shape)
        assert_packs_as_numpy_does(layout, data, panels)
