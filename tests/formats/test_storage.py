import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats import storage
from numbamm.formats.matrix import Arena
from tests.oracle import GGUF_FORMATS, decode, nmse, random_array, random_blocks

from_blocks = nmm.QuantizedArray.from_blocks


def mapped(path, blocks, offset=0):
    path.write_bytes(bytes(offset) + blocks.tobytes())
    return np.memmap(path, np.uint8, "r", offset, blocks.shape)


def resident_bytes(path):
    after = Path("/proc/self/smaps").read_text().split(str(path))[1]
    return 1024 * int(re.search(r"Rss:\s+(\d+)", after)[1])


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_one_copy_of_about_the_gguf_size(name, rng):
    blocks = random_blocks(name, 257, 4096, rng)
    from_blocks(blocks[:1], name)
    tracemalloc.start()
    q = from_blocks(blocks, name)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert q.nbytes == blocks.nbytes <= held < 1.15 * blocks.nbytes
    np.testing.assert_array_equal(q.to_blocks(), blocks)


@pytest.mark.parametrize("exact", [False, True])
def test_a_product_makes_no_copy_of_the_weights(exact, rng):
    q, _ = random_array("q4_0", 2048, 2048, rng)
    x = np.ones((20, 2048), np.float32)
    nmm.qmatmul(x, q, exact=exact)
    tracemalloc.start()
    nmm.qmatmul(x, q, exact=exact)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q.nbytes / 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_map_is_repacked_on_first_use_and_its_pages_released(tmp_path, rng):
    original, weights = random_array("q4_0", 4096, 2048, rng)
    blocks = mapped(tmp_path / "w", original.to_blocks(), offset=3)
    q = from_blocks(blocks, "q4_0")
    assert resident_bytes(tmp_path / "w") == 0
    assert blocks.sum() > 0
    assert resident_bytes(tmp_path / "w") >= q.nbytes
    x = rng.standard_normal((3, 2048), np.float32)
    assert nmse(nmm.qmatmul(x, q), x @ weights.T) < 1e-4
    assert resident_bytes(tmp_path / "w") == 0
    nmm.qmatmul(x, q[5:])
    assert resident_bytes(tmp_path / "w") == 0


def test_an_arena_repacks_straight_from_the_file(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(storage, "_STEP_BYTES", 30_000)
    blocks = random_blocks("q4_0", 2005, 1024, rng)
    parts = [
        from_blocks(mapped(tmp_path / "w", blocks), "q4_0")[5:1984],
        from_blocks(blocks, "q4_0")[1984:],
    ]
    arena = Arena()
    arena.join([parts[1]._matrix])
    tracemalloc.start()
    joined = arena.join([part._matrix for part in parts])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blocks.nbytes / 4
    rows = joined.first_row + np.arange(joined.rows)
    np.testing.assert_array_equal(joined.storage.blocks(rows), blocks[5:])


def test_threads_may_be_first_to_use_parts_of_one_map(tmp_path, rng):
    original, weights = random_array("q4_0", 3000, 1024, rng)
    q = from_blocks(mapped(tmp_path / "w", original.to_blocks()), "q4_0")
    parts = [slice(start, start + 900) for start in range(0, 3000, 333)]
    with ThreadPoolExecutor(4) as threads:
        for part, values in zip(
            parts, threads.map(lambda p: nmm.dequantize(q[p]), parts), strict=True
        ):
            np.testing.assert_array_equal(values, weights[part])


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_writable_source_is_copied_and_left_alone(tmp_path, mode, rng):
    mapped(tmp_path / "w", np.zeros((600, 18), np.uint8))
    source = np.memmap(tmp_path / "w", np.uint8, mode, shape=(600, 18))
    source[:] = blocks = random_blocks("q4_0", 600, 32, rng)
    view = source.view()
    view.flags.writeable = False
    q = from_blocks(view, "q4_0")
    np.testing.assert_array_equal(source, blocks)
    source[:] = 0
    np.testing.assert_array_equal(q.to_blocks(), blocks)


@pytest.mark.slow
def test_more_than_two_to_the_31_weights(tmp_path, rng):
    rows, columns = (1 << 17) + 5, 1 << 14
    last = random_array("q4_0", 2, columns, rng)[0].to_blocks()
    with (tmp_path / "sparse").open("wb") as file:
        file.seek((rows - 2) * last.shape[1])
        file.write(last.tobytes())
    q = from_blocks(
        np.memmap(tmp_path / "sparse", np.uint8, "r", shape=(rows, last.shape[1])), "q4_0"
    )
    assert q.size > 1 << 31
    np.testing.assert_array_equal(nmm.dequantize(q[-2:]), decode(last, "q4_0"))
    x = rng.standard_normal(columns, np.float32)
    result = nmm.qmatmul(x, q)
    np.testing.assert_array_equal(result[-2:], nmm.qmatmul(x, from_blocks(last, "q4_0")))
    assert result[-2:].all()
    assert not result[:-2].any()
