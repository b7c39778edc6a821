import ctypes
import gc
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.ops.arguments import as_array

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class WithArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class WithDlpack:
    device = 1

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class Bfloat16Tensor(WithDlpack):
    """Like torch's: `__array__` refuses, and the capsule's type code is 4."""

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def __dlpack__(self, **options):
        capsule = self.array.view(np.uint16).__dlpack__(**options)
        versioned = "versioned" in repr(capsule)
        start = capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
        ctypes.c_uint8.from_address(start + 32 * versioned + 20).value = 4
        return capsule


class OldBfloat16Tensor(Bfloat16Tensor):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        (WithArray, np.float32),
        (memoryview, np.float32),
        (WithDlpack, np.float32),
        (Bfloat16Tensor, bfloat16),
        (OldBfloat16Tensor, bfloat16),
    ],
)
def test_foreign_arrays_are_shared(rng, wrap, dtype):
    array = rng.standard_normal((6, 10)).astype(dtype)[:, ::2]
    seen = as_array("call", "x", wrap(array))
    assert np.shares_memory(seen, array)
    assert_array_equal(seen, array, strict=True)
    assert_array_equal(nmm.matmul(wrap(array), wrap(array.T)), nmm.matmul(array, array.T))


def test_a_tensor_lives_as_long_as_its_view():
    array = np.ones(4, bfloat16)
    owner, seen = weakref.ref(array), as_array("call", "x", Bfloat16Tensor(array))
    del array
    gc.collect()
    assert owner() is not None
    del seen
    gc.collect()
    assert owner() is None


def test_a_device_tensor_is_refused():
    tensor = WithDlpack(np.ones(2))
    tensor.device = 2
    with pytest.raises(TypeError, match=r"call: x .* move it to the CPU"):
        as_array("call", "x", tensor)


def test_a_refused_export_is_explained():
    with pytest.raises(TypeError, match=r"call: x can't be read through DLPack: .*byte"):
        as_array("call", "x", WithDlpack(np.ones(2, np.dtype(float).newbyteorder())))


def test_dlpack_does_not_overrule_a_refusal():
    class LazilyNegated(WithDlpack):
        """Like torch's `z.conj().imag`, whose export holds the values before negation."""

        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("use resolve_neg() first")

    with pytest.raises(TypeError, match=r"call: x .* use resolve_neg"):
        as_array("call", "x", LazilyNegated(np.ones(2)))


def test_a_tensor_without_memory_is_refused():
    class Meta(WithDlpack):
        def __dlpack_device__(self):
            raise ValueError("Unknown device type meta")

    with pytest.raises(TypeError, match=r"call: x .* meta"):
        as_array("call", "x", Meta(None))


@pytest.mark.slow
def test_equal_dtypes_keep_their_own_scalar_types():
    for a, b in "ll", "qq", "lq", "ql", "LL", "QQ", "ll":
        x, y = np.ones(3, a), np.ones(3, b)
        assert type(nmm.matmul(x, y)) is type(x @ y)
        assert type(nmm.matmul(x, y, dtype=b)) is np.dtype(b).type


@pytest.mark.parametrize("dtype", [None, "float33", ("f4", -1), np.int32])
def test_whatever_is_no_float_dtype_is_refused_by_name(dtype):
    with pytest.raises(TypeError, match="dequantize: dtype must be float16"):
        nmm.dequantize(nmm.quantize(np.ones((1, 32)), "q8_0"), dtype)
