"""ggml's matmul and quantizers, through ctypes, from the libraries in `llama-cpp-python`."""

import ctypes
import functools
import importlib.util
import itertools
import platform
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_Q8_0, _Q8_1, _Q8_K = 8, 9, 15
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)(lambda *_: None)
_SIGNATURES = {
    "ggml_log_set": (None, _P, _P),
    "ggml_init": (_P, _InitParams),
    "ggml_free": (None, _P),
    "ggml_new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "ggml_mul_mat": (_P, _P, _P, _P),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_type_size": (c_size_t, c_int),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "ggml_quantize_requires_imatrix": (c_bool, c_int),
    "ggml_backend_cpu_init": (_P,),
    "ggml_backend_free": (None, _P),
    "ggml_backend_cpu_set_n_threads": (None, _P, c_int),
    "ggml_backend_cpu_buffer_type": (_P,),
    "ggml_backend_get_device": (_P, _P),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_supports_op": (c_bool, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, _P, _P),
}


@functools.cache
def _library() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise SystemExit('ggml is missing: pip install ".[ggml]"')
    folder = Path(package.origin).parent / "lib"
    for name in "base", "cpu":
        library = ctypes.CDLL(str(min(folder.glob(f"*ggml-{name}.*"))), ctypes.RTLD_GLOBAL)
    if platform.machine() == "x86_64" and not library.ggml_cpu_has_avx2():
        raise SystemExit("this ggml was built without AVX2, so it is no fair peer")
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    library.ggml_log_set(_SILENCE, None)
    return library


def quantize(
    weights: NDArray[np.float32], ggml_type: int, importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """GGUF blocks of a contiguous matrix, on one thread."""
    ggml, (rows, columns) = _library(), weights.shape
    out = np.empty((rows, ggml.ggml_row_size(ggml_type, columns)), np.uint8)
    if ggml_type in (_Q8_1, _Q8_K):  # ggml makes these only from activations
        _convert("quantize_row_{}_ref", ggml_type, weights, out, weights.size)
        return out
    if importance is None and ggml.ggml_quantize_requires_imatrix(ggml_type):
        importance = np.ones(columns, np.float32)
    weighting = None if importance is None else importance.ctypes.data
    ggml.ggml_quantize_chunk(
        ggml_type, weights.ctypes.data, out.ctypes.data, 0, rows, columns, weighting
    )
    return out


def dequantize(blocks: NDArray[np.uint8], ggml_type: int) -> NDArray[np.float32]:
    if ggml_type == _Q8_1:  # it has no decoder, but is q8_0 once its sums are cut out
        without_sums = np.delete(blocks.reshape(-1, 36), [2, 3], axis=1)
        return dequantize(np.ascontiguousarray(without_sums.reshape(len(blocks), -1)), _Q8_0)
    ggml = _library()
    columns = blocks.shape[1] // ggml.ggml_type_size(ggml_type) * ggml.ggml_blck_size(ggml_type)
    out = np.empty((len(blocks), columns), np.float32)
    _convert("dequantize_row_{}", ggml_type, blocks, out, out.size)
    return out


def round_trip(
    weights: NDArray[np.float32], ggml_type: int, importance: NDArray[np.float32] | None = None
) -> NDArray[np.float32]:
    return dequantize(quantize(weights, ggml_type, importance), ggml_type)


def _convert(
    pattern: str, ggml_type: int, source: NDArray[Any], out: NDArray[Any], count: int
) -> None:
    function = getattr(_library(), pattern.format(_library().ggml_type_name(ggml_type).decode()))
    function(_P(source.ctypes.data), _P(out.ctypes.data), c_int64(count))


def layouts() -> list[int]:
    """ggml's kinds of buffer: the plain one, then AMX's where there is AMX, and the interleaved."""
    ggml = _library()
    backend = ggml.ggml_backend_cpu_init()
    device = ggml.ggml_backend_get_device(backend)
    ggml.ggml_backend_free(backend)
    registry = ggml.ggml_backend_dev_backend_reg(device)
    lister = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(lister)(device)
    return [ggml.ggml_backend_cpu_buffer_type(), *itertools.takewhile(bool, extras)]


class Matmul:
    """`x @ w.T` for several copies of the weights, as one graph.

    The weights take one of `layouts()`. That is a LookupError where ggml has no kernel for it.
    """

    def __init__(
        self,
        weights: Sequence[NDArray[np.uint8]],
        ggml_type: int,
        x: NDArray[np.float32],
        threads: int,
        layout: int,
    ) -> None:
        ggml = _library()
        self._backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        (rows, columns), width = x.shape, len(weights[0])
        self._shape = rows, width
        self._contexts = held, work = [
            ggml.ggml_init(_InitParams(4 << 20, None, True)) for _ in "hw"
        ]
        tensors = [ggml.ggml_new_tensor_2d(held, ggml_type, columns, width) for _ in weights]
        plain = ggml.ggml_backend_cpu_buffer_type()
        self._buffers = [ggml.ggml_backend_alloc_ctx_tensors_from_buft(held, layout)]
        source = ggml.ggml_new_tensor_2d(work, 0, columns, rows)
        self._results = [ggml.ggml_mul_mat(work, tensor, source) for tensor in tensors]
        self._buffers.append(ggml.ggml_backend_alloc_ctx_tensors_from_buft(work, plain))
        if not ggml.ggml_backend_supports_op(self._backend, self._results[0]):
            self.close()
            raise LookupError("ggml has no such kernel")
        for tensor, data in zip([source, *tensors], [x, *weights], strict=True):
            ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        self._graph = ggml.ggml_new_graph(work)
        for result in self._results:
            ggml.ggml_build_forward_expand(self._graph, result)

    def __call__(self) -> None:
        _library().ggml_backend_graph_compute(self._backend, self._graph)

    def result(self) -> NDArray[np.float32]:
        out = np.empty(self._shape, np.float32)
        _library().ggml_backend_tensor_get(self._results[0], out.ctypes.data, 0, out.nbytes)
        return out

    def close(self) -> None:
        ggml = _library()
        for buffer in self._buffers:
            ggml.ggml_backend_buffer_free(buffer)
        for context in self._contexts:
            ggml.ggml_free(context)
        ggml.ggml_backend_free(self._backend)
