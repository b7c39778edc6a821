"""The vector layer. A kernel's cache key covers only the package, so these are never saved."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
from numba import njit

from numbamm.cpu.kernel import kernel
from numbamm.cpu.simd import Bytes, Pointer, isa, loop, tile
from numbamm.cpu.simd.matrix_unit import MatrixUnit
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

        @njit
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


@pytest.mark.parametrize("unit", dict.fromkeys([MatrixUnit, isa.matrix_unit or MatrixUnit]))
@pytest.mark.parametrize(("kind", "result"), [("int8", np.int32), ("bfloat16", np.float32)])
def test_the_matrix_unit_multiplies_as_numpy_does(unit, kind, result, rng):
    @kernel
    def product(_kind):
        @tile
        def multiply(a, b, out) -> None:
            with unit.configured([(5, 48), (5, 32), (8, 48)]) as registers:
                registers.zero(0)
                for half in range(2):
                    registers.load(1, a + 32 * half, 64)
                    registers.load(2, b + 8 * 48 * half, 48)
                    registers.multiply(0, 1, 2, kind)
                registers.store(0, out, 48)

        @njit
        def task(_: int, __: Bytes, a: Bytes, b: Bytes, out: Bytes):
            multiply(a, b, out)

        return task

    per_word = 4 // np.dtype(kind).itemsize
    a, b = rng.integers(-128, 128, (5, 16 * per_word)), rng.integers(-128, 128, (16 * per_word, 12))
    by_words = b.reshape(16, per_word, 12).swapaxes(1, 2).astype(kind, "C")
    out = np.empty((5, 12), result)
    product(rng.bytes(8).hex()).run(1, a.astype(kind), by_words, out)
    np.testing.assert_array_equal(out, a @ b)


def test_mixed_dtypes_and_python_branches_are_refused():
    with pytest.raises(TypeError, match="can't combine"):
        apply(lambda v: v + v.to(np.int32), np.zeros(8, np.float32), np.float32)
    with pytest.raises(TypeError, match="unknown until it runs"):
        apply(lambda v: v if v[0] > 0 else -v, np.zeros(8, np.float32), np.float32)


def test_a_kernel_that_can_raise_is_refused():
    @kernel
    def raising():
        @njit
        def task(index: int, _scratch: Bytes):
            if index:
                raise ValueError("lost, with no Python to catch it")

        return task

    with pytest.raises(RuntimeError, match="must not allocate, raise"):
        raising()
