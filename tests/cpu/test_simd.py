"""The vector layer. A kernel's cache key covers only the package, so these are never saved."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

from numbamm.cpu.kernel import kernel
from numbamm.cpu.simd import Bytes, Pointer, isa, loop, tile
from numbamm.cpu.simd.portable import Portable

both_forms = pytest.mark.parametrize("form", [isa, Portable()], ids=["host", "portable"])


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAMM_CACHE_DIR", str(tmp_path))


def apply(function, values, dtype):
    """Map a function of a vector over an array."""

    @kernel
    def mapping(_function):
        @tile
        def each(source, out, count) -> None:
            for i in loop(count, step=8):
                (out + i).store(function((source + i).load(8)))

        def task(
            _: int,
            __: Bytes,
            source: Annotated[Pointer, values.dtype],
            out: Annotated[Pointer, dtype],
            count: int,
        ):
            each(source, out, count)

        return task

    out = np.empty(len(values), dtype)
    mapping(np.random.default_rng().bytes(8).hex()).run(1, values, out, len(values))
    return out


def assert_same_floats(a, b):
    np.testing.assert_array_equal(a.astype(np.float32), b.astype(np.float32))
    assert (np.signbit(a) == np.signbit(b)).all()


def around_every_rounding_point(narrow):
    values = np.arange(1 << 16, dtype=np.uint16).view(narrow).astype(np.float32)
    middles = (values / 2 + np.roll(values, 1) / 2).view(np.int32)
    special = np.float32([65519.99, 65520, 1e30, -1e30, 1e-30, 3.4e38, np.inf, np.nan])
    return np.concatenate(
        [values, *((middles + step).view(np.float32) for step in (-1, 0, 1)), special]
    )


@both_forms
def test_every_float16_widens_as_in_numpy(form):
    bits = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        assert_same_floats(apply(form.half_to_float, bits, np.float32), bits.view(np.float16))


@both_forms
def test_float32_rounds_to_float16_as_in_numpy(form):
    with np.errstate(all="ignore"):
        values = around_every_rounding_point(np.float16)
        rounded = apply(form.float_to_half, values, np.uint16).view(np.float16)
        assert_same_floats(rounded, values.astype(np.float16))


def test_float32_rounds_to_bfloat16_as_in_ml_dtypes():
    with np.errstate(all="ignore"):
        values = around_every_rounding_point(ml_dtypes.bfloat16)
        rounded = apply(lambda vector: vector, values, ml_dtypes.bfloat16)
        assert_same_floats(rounded, values.astype(ml_dtypes.bfloat16))


def test_mixed_dtypes_and_python_branches_are_refused():
    with pytest.raises(TypeError, match="can't combine"):
        apply(lambda v: v + v.to(np.int32), np.zeros(8, np.float32), np.float32)
    with pytest.raises(TypeError, match="unknown until it runs"):
        apply(lambda v: v if v[0] > 0 else -v, np.zeros(8, np.float32), np.float32)


def test_a_kernel_that_can_raise_is_refused():
    @kernel
    def raising():
        def task(index: int, _scratch: Bytes):
            if index:
                raise ValueError("lost, with no Python to catch it")

        return task

    with pytest.raises(RuntimeError, match="must not allocate, raise"):
        raising()
