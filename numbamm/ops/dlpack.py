"""Other libraries' CPU tensors as NumPy arrays, including the bfloat16 ones that NumPy refuses."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# The numbers and layouts are those of dlpack.h, major version 1 and the unversioned form.
_HOST_DEVICES = {1, 3, 11, 13}  # the CPU; pinned by CUDA; pinned by ROCm; managed by CUDA
_UINT, _BFLOAT = 1, 4

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Relabelling:
    """Passes an export on to NumPy, which keeps it alive, with bfloat16 described as uint16."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.relabelled: _Tensor | None = None

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if tensor is not None and (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.relabelled = _UINT, tensor
        return capsule


def from_dlpack(call: str, name: str, value: Any) -> NDArray[Any]:
    """A view of the tensor's memory."""
    export = _Relabelling(value)
    try:
        device = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else 1
        if device not in _HOST_DEVICES:
            raise BufferError(f"it is on device type {int(device)}; move it to the CPU")
        array: NDArray[Any] = np.from_dlpack(export)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{call}: {name} can't be read through DLPack: {error}") from None
    if export.relabelled is not None:
        export.relabelled.code = _BFLOAT  # `array` keeps it alive; its producer may use it again
        array = array.view(ml_dtypes.bfloat16)
    return array


def _tensor_in(capsule: Any) -> _Tensor | None:
    if _is_capsule(capsule, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if _is_capsule(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        return managed.tensor if managed.major == 1 else None
    return None
